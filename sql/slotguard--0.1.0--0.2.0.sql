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
    held boolean)
ROWS 10 LANGUAGE c AS 'MODULE_PATHNAME', 'status_wrapper';
COMMENT ON FUNCTION slotguard._status IS 'serves the view slotguard.status';

CREATE OR REPLACE VIEW slotguard.status AS
SELECT s.slot_name::name, d.datname AS database, s.plugin::name, s.guarded, s.ready,
       s.reason, s.detail, s.hint, s.two_phase, s.two_phase_at,
       s.restart_lsn, s.confirmed_flush_lsn, s.recorded_lsn, s.recorded_at, s.held
FROM slotguard._status() s
LEFT JOIN pg_catalog.pg_database d ON d.oid = s.database
WHERE slotguard._library_version() IS NOT NULL;

DROP FUNCTION slotguard._old_status;
