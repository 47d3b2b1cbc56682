// Runs Debezium's embedded engine. Usage: Connector PROPERTIES_FILE
// Prints "OPERATION ID" for each event of a row, and "failed: WHY" if the engine gives up.

import io.debezium.embedded.Connect;
import io.debezium.engine.DebeziumEngine;
import java.io.FileReader;
import java.util.Properties;
import org.apache.kafka.connect.data.Struct;
import org.apache.kafka.connect.source.SourceRecord;

public class Connector {
    public static void main(String[] arguments) throws Exception {
        var properties = new Properties();
        try (var file = new FileReader(arguments[0])) {
            properties.load(file);
        }
        DebeziumEngine.create(Connect.class)
            .using(properties)
            .using(Connector::end)
            .notifying(event -> print(event.value()))
            .build()
            .run();
    }

    static void print(SourceRecord record) {
        if (record.value() instanceof Struct event && event.schema().field("op") != null) {
            System.out.println(event.getString("op") + " " + ((Struct) record.key()).get("id"));
        }
    }

    static void end(boolean success, String message, Throwable error) {
        for (; error != null; error = error.getCause()) {
            System.out.println("failed: " + error);
        }
        Runtime.getRuntime().halt(success ? 0 : 1);
    }
}
