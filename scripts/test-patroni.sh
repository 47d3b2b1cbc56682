#!/usr/bin/env bash
# Runs three nodes and a subscriber under Patroni and etcd, on loopback, through a switchover, a
# crash and a failover. Patroni comes from PyPI and etcd from apt or conda-forge, for this run alone.

# shellcheck source=scripts/programs.sh
. "$(dirname "$0")/programs.sh"

need_server
make_scratch
umask 022
major=$(major_of "$pg_config")
staged=$("$root/scripts/stage.sh" --features "" "$pg_config" "$scratch/server")
need_program etcd etcd etcd-server

make_venv
say "installing Patroni from PyPI in $scratch/venv"
"$scratch/venv/bin/pip" install --quiet --disable-pip-version-check --use-pep517 \
    "patroni[etcd3]${PATRONI_VERSION:->=4,<5}" 'psycopg[binary]'
say "$("$scratch/venv/bin/patroni" --version), on $("$pg_config" --version)"

cd "$root"
PATH=$scratch/venv/bin:${staged%/*}:$PATH PG_CONFIG=$staged \
    cargo test --locked -p slotguard-tests --features "since-$major,programs" --test managers -- \
    --nocapture patroni:: pre_promote:: --skip synchronous_mode
