# sql_exporter -config.file=sql_exporter.yaml
#
# Run one for every node, as a member of pg_monitor, in a database that has the extension.
# This file and the collector have been checked against the source of sql_exporter, but have not run on it.

target:
  # With no sslmode, the driver refuses a server that has ssl off. For another host, use verify-full.
  data_source_name: postgres://exporter@localhost:5432/postgres?sslmode=disable
  collectors: [slotguard]

collector_files: [slotguard.collector.yaml]
