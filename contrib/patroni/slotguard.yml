# What slotguard needs of Patroni. Merge it into each node's configuration, or put it beside that in
# a configuration directory. A cluster that exists already takes the part under `dcs` through
# `patronictl edit-config`.

bootstrap:
  dcs:
    # Patroni drops every slot that it does not know: yours, their copies, and slotguard's own.
    ignore_slots:
      - type: logical
      - name: slotguard_pin
    postgresql:
      use_pg_rewind: true
      parameters:
        shared_preload_libraries: slotguard
        wal_level: logical
        # Your logical slots, one for each other member, one for slotguard, and some for table copies.
        max_replication_slots: 20
        max_wal_senders: 20
  # Patroni adds the connection string.
  post_bootstrap: psql --no-psqlrc --command "CREATE EXTENSION slotguard" --dbname

postgresql:
  pre_promote: /etc/patroni/pre-promote.sh "host=/var/run/postgresql port=5432 dbname=postgres"
