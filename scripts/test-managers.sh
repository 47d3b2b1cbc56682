#!/usr/bin/env bash
# Runs slotguard under Patroni, pg_auto_failover, repmgr and pgBackRest, each configured by its folder
# in contrib/. The programs come from PyPI and apt, for this run alone. NAME picks some of the tests.

# shellcheck source=scripts/programs.sh
. "$(dirname "$0")/programs.sh"

need_server
major=$(major_of "$pg_config")
[[ $pg_config == /usr/lib/postgresql/* ]] ||
    die "this needs a server from apt, as it uses apt's builds of pg_auto_failover and repmgr"
make_scratch
umask 022
staged=$("$root/scripts/stage.sh" --features "" "$pg_config" "$scratch/server")

for package in "postgresql-$major-"{auto-failover,repmgr}; do
    unpack_deb "$scratch/server" "$package" || die "apt offers no $package"
done
need_program pg_autoctl "" pg-auto-failover-cli
need_program pgbackrest "" pgbackrest
need_patroni
# One that lacks a library fails here, and names it.
patroni --version
pg_autoctl --version | sed -n 1p
"${staged%/*}/repmgr" --version
pgbackrest version

# Each test runs several servers and daemons, whose own timeouts an overloaded machine would trip.
RUST_TEST_THREADS=${RUST_TEST_THREADS:-2} test_managers "$staged" ${NAME:+"$NAME"}
