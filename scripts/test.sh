#!/usr/bin/env bash
# Runs every test on one server: the model's and the engine's, the #[pg_test]s, the cluster scenarios.
# SERVER_ONLY=1 leaves out the first two, which are the same for every server. scenarios.sh describes
# OLD_PG_CONFIG, UPGRADE, RELEASE and BY_MAJOR.

# shellcheck source=scripts/prerequisites.sh
. "$(dirname "$0")/prerequisites.sh"

need_server
export PG_CONFIG=$pg_config
cd "$root"

if [[ ${SERVER_ONLY:-0} == 0 ]]; then
    say "the model's and the engine's tests"
    cargo test --locked "${pure_crates[@]/#/--package=}"
fi
say "the SQL tests, on $("$pg_config" --version)"
scripts/pg-test.sh
say "the cluster scenarios, on $("$pg_config" --version)"
scripts/scenarios.sh
