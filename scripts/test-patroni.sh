#!/usr/bin/env bash
# Runs three nodes and a subscriber under Patroni and etcd, on loopback, through a switchover, a
# crash and a failover. Patroni comes from PyPI and etcd from apt or conda-forge, for this run alone.

# shellcheck source=scripts/programs.sh
. "$(dirname "$0")/programs.sh"

need_server
make_scratch
umask 022
staged=$("$root/scripts/stage.sh" --features "" "$pg_config" "$scratch/server")
need_patroni
say "$(patroni --version), on $("$pg_config" --version)"

test_managers "$staged" --nocapture patroni::switchovers pre_promote::
