#!/usr/bin/env bash
# Runs what needs no server: formatting, shellcheck, and clippy and the tests of the model and the
# engine. The simulator is among those.

# shellcheck source=scripts/prerequisites.sh
. "$(dirname "$0")/prerequisites.sh"

check_rust
cd "$root"

check_text
cargo clippy --locked "${pure_crates[@]/#/--package=}" --all-targets --all-features -- -D warnings
cargo test --locked "${pure_crates[@]/#/--package=}"
