#!/bin/sh
# Patroni's pre_promote check: lets another standby go first if the logical slots are ready there and not here.
#
# usage: pre-promote.sh STATE_FILE CONNINFO [OTHER_CONNINFO]...
#
# CONNINFO reaches this node, and each OTHER_CONNINFO another member, as a superuser or a role with
# REPLICATION, in a database that has the extension. The list may name this node too.
#
# A promotion destroys no slot: one that is not ready is held until the cause is mended. So this script
# never costs a cluster its leader. It fails only if it has found a better standby, and then only once,
# as Patroni may have reasons of its own not to promote that one. STATE_FILE is where it remembers that.
# Whatever else goes wrong, it lets the promotion go ahead.

if [ $# -lt 2 ]; then
    echo "usage: $0 STATE_FILE CONNINFO [OTHER_CONNINFO]..." >&2
    exit 0
fi
state_file=$1 this_node=$2
shift 2

# ask SECONDS CONNINFO QUERY
ask() { timeout "$1" psql --no-psqlrc --no-password --quiet --tuples-only --no-align --dbname "$2" --command "$3"; }

promote() {
    echo "slotguard: promoting this node, as $1" >&2
    exit 0
}

# Patroni compares members by this position, and promotes none that is behind another.
end_of_wal='greatest(pg_last_wal_receive_lsn(), pg_last_wal_replay_lsn())'

# A standby that is slow to replay may still be the best there is, so a timeout here decides nothing.
ask 15 "$this_node" "SELECT slotguard.sync('10 s')" >/dev/null

# These reasons clear by themselves after the promotion. A former leader's own slots are 'unverified'.
problems=$(ask 5 "$this_node" "
    SELECT CASE WHEN count(*) = 0 AND NOT slotguard.failover_ready() THEN 'the set of slots is not known'
                ELSE string_agg(format('%s (%s): %s', slot_name, reason, detail), E'\n')
                     FILTER (WHERE reason NOT IN ('unverified', 'catching_up', 'creating')) END
    FROM slotguard.status WHERE guarded AND NOT ready") || promote "its slots could not be checked"
[ -n "$problems" ] || promote "its slots are ready"
printf 'slotguard: not ready on this node:\n%s\n' "$problems" >&2

position=$(ask 5 "$this_node" "SELECT $end_of_wal") || promote "its position could not be read"
# No WAL is written while there is no leader, so the same position means the same election.
[ "$(cat "$state_file" 2>/dev/null)" != "$position" ] || promote "it has let another go first once already"

# Consumers would rather find one slot held here than a node in doubt, which refuses them all. That can be the other
# one, or this one if its turn comes again too late.
needs_lease=$(ask 5 "$this_node" "SELECT current_setting('slotguard.barrier') = 'auto'")
is_pressed=$(ask 5 "$this_node" "SELECT covered_until BETWEEN now() AND now() + '60 s' FROM slotguard.stats")
[ "$is_pressed" != t ] || promote "its lease would not last until another turn"
for other in "$@"; do
    is_better=$(ask 5 "$other" "
        SELECT slotguard.failover_ready() AND $end_of_wal >= '$position'
               AND ('$needs_lease' = 'f' OR covered_until > now() + '10 s')
        FROM slotguard.stats")
    if [ "$is_better" = t ]; then
        echo "$position" >"$state_file" || promote "it cannot write $state_file"
        echo "slotguard: letting another standby go first, on which every slot is ready" >&2
        exit 1
    fi
done
promote "no other standby is both ready and as far ahead"
