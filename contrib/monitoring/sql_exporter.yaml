# sql_exporter -config.file=sql_exporter.yaml
#
# Run one for every node, as a member of pg_monitor, in a database that has the extension.

target:
  data_source_name: postgres://exporter@localhost:5432/postgres
  collectors: [slotguard]

collector_files: [slotguard.collector.yaml]
