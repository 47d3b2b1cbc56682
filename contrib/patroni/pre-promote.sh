#!/bin/sh
# Patroni's pre_promote check: fails if a guarded slot would not work once this standby is promoted.
#
# usage: pre-promote.sh CONNINFO
#
# CONNINFO reaches this node as a superuser or a role with REPLICATION, in a database that has the
# extension.
#
# It asks less than slotguard.failover_ready(), and lets these reasons pass:
#   unverified         Patroni starts a rebooted leader as a standby, and promotes it again. Its
#                      slots are still its own.
#   catching_up        The worker finishes that after the promotion.
#   creating           No consumer has been given the slot.
#   invalidated        The slot was lost on the primary, and no other standby has it either.
#   database_missing   The slot went with its database.
#   disabled, primary_disabled
#                      slotguard has been switched off on purpose.

psql --no-psqlrc --quiet --set ON_ERROR_STOP=1 --dbname "${1:?usage: $0 CONNINFO}" <<'SQL'
DO $$
DECLARE
    problems text;
BEGIN
    BEGIN
        PERFORM slotguard.sync('10 s') WHERE current_setting('slotguard.enabled')::boolean;
    EXCEPTION WHEN query_canceled THEN
        -- A standby that is slow to replay may still be the best there is.
        RAISE NOTICE '%', SQLERRM;
    END;
    SELECT string_agg(format('%s (%s): %s', slot_name, reason, detail), E'\n') INTO problems
    FROM slotguard.status
    WHERE guarded AND NOT ready AND reason NOT IN (
        'unverified', 'catching_up', 'creating', 'invalidated', 'database_missing', 'disabled', 'primary_disabled');
    -- A node that does not know the primary's slots has no rows to show for them. One that was the
    -- primary a moment ago has no record either, but has its own slots.
    IF problems IS NULL AND NOT EXISTS (SELECT FROM slotguard.status WHERE reason = 'unverified') THEN
        SELECT string_agg(message, E'\n') INTO problems
        FROM slotguard.check()
        WHERE name = 'ready' AND message ~ '^this node is not ready \('
          AND message !~ '^this node is not ready \((catching_up|disabled|primary_disabled)\)';
    END IF;
    IF problems IS NOT NULL THEN
        RAISE 'if this node were promoted, logical slots would be held or missing' USING DETAIL = problems;
    END IF;
END
$$;
SQL
