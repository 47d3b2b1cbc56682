-- A view that gains columns is replaced in place, so that users' own views on it stay. Its function keeps its C
-- symbol: the library fills in as many columns as are declared, so it serves the 0.1.0 declarations too.
--
-- The reverse is not so. A standby that still runs the library of 0.1.0 would return too few columns, so each such
-- view also calls _library_version(), which that library lacks, and fails before it reads anything.

CREATE FUNCTION slotguard._library_version()
RETURNS text
STABLE LANGUAGE c AS 'MODULE_PATHNAME', 'library_version_wrapper';
COMMENT ON FUNCTION slotguard._library_version IS 'serves the views';

-- status

ALTER FUNCTION slotguard._status RENAME TO _old_status;

CREATE FUNCTION slotguard._status()
RETURNS TABLE (
    slot_name text, database oid, plugin text, guarded boolean, ready boolean,
    reason text, detail text, hint text, two_phase boolean, two_phase_at pg_lsn,
    restart_lsn pg_lsn, confirmed_flush_lsn pg_lsn, recorded_lsn pg_lsn, recorded_at timestamptz,
    held boolean, fork_lsn pg_lsn, refused_at timestamptz, retained_bytes bigint, confirmed_at timestamptz,
    consumed_on text)
ROWS 10 LANGUAGE c AS 'MODULE_PATHNAME', 'status_wrapper';
COMMENT ON FUNCTION slotguard._status IS 'serves the view slotguard.status';

CREATE OR REPLACE VIEW slotguard.status AS
SELECT s.slot_name::name, d.datname AS database, s.plugin::name, s.guarded, s.ready,
       s.reason, s.detail, s.hint, s.two_phase, s.two_phase_at,
       s.restart_lsn, s.confirmed_flush_lsn, s.recorded_lsn, s.recorded_at, s.held,
       s.fork_lsn, s.refused_at, s.retained_bytes, s.confirmed_at, s.consumed_on
FROM slotguard._status() s
LEFT JOIN pg_catalog.pg_database d ON d.oid = s.database
WHERE slotguard._library_version() IS NOT NULL;

DROP FUNCTION slotguard._old_status;

CREATE FUNCTION slotguard.accept_position(slot_name text)
RETURNS void
LANGUAGE c AS 'MODULE_PATHNAME', 'accept_position_wrapper';
COMMENT ON FUNCTION slotguard.accept_position IS
    'lets the slot''s consumer in at a position beyond the fork';

-- standbys

ALTER FUNCTION slotguard._standbys RENAME TO _old_standbys;

CREATE FUNCTION slotguard._standbys()
RETURNS TABLE (
    name text, application_name text, slot_name text, pid integer, flush_lsn pg_lsn,
    counts boolean, awaited boolean, detail text, barrier_timed_out boolean,
    ready boolean, not_ready text[])
ROWS 10 LANGUAGE c AS 'MODULE_PATHNAME', 'standbys_wrapper';
COMMENT ON FUNCTION slotguard._standbys IS 'serves the view slotguard.standbys';

CREATE OR REPLACE VIEW slotguard.standbys AS
SELECT * FROM slotguard._standbys() WHERE slotguard._library_version() IS NOT NULL;
COMMENT ON VIEW slotguard.standbys IS
    'on a primary, each standby: how far it has flushed, whether the barrier waits for it, and whether it could take over';

DROP FUNCTION slotguard._old_standbys;

-- stats

ALTER FUNCTION slotguard._stats RENAME TO _old_stats;

CREATE FUNCTION slotguard._stats()
RETURNS TABLE (
    role text, worker_pid integer, records_written bigint, bytes_written bigint, records_read bigint,
    bytes_scanned bigint, bytes_fetched bigint, last_record_at timestamptz, follower_lag_bytes bigint,
    barrier_waits bigint, barrier_wait_ms double precision, barrier_stalled_since timestamptz,
    barrier_timeouts bigint, barrier_timed_out_since timestamptz,
    errors bigint, last_error text, last_error_at timestamptz,
    covered_until timestamptz, in_doubt_since timestamptz, confirmations_held_since timestamptz)
ROWS 1 LANGUAGE c AS 'MODULE_PATHNAME', 'stats_wrapper';
COMMENT ON FUNCTION slotguard._stats IS 'serves the view slotguard.stats';

CREATE OR REPLACE VIEW slotguard.stats AS
SELECT * FROM slotguard._stats() WHERE slotguard._library_version() IS NOT NULL;

DROP FUNCTION slotguard._old_stats;

-- A restored clone's slots reach back before its backup, so the REPLICATION attribute is not enough for this.

CREATE FUNCTION slotguard.accept_failover()
RETURNS void
LANGUAGE c AS 'MODULE_PATHNAME', 'accept_failover_wrapper';
COMMENT ON FUNCTION slotguard.accept_failover IS
    'ends this node''s doubt about its last failover, and lets consumers in';
REVOKE EXECUTE ON FUNCTION slotguard.accept_failover FROM PUBLIC;
