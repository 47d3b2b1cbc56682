#!/usr/bin/env bash
# Runs each fuzz target for FUZZ_SECONDS (30), or only the one that NAME gives.
# An input that fails is left in fuzz/artifacts. Longer input than a parser's limit is refused before it is parsed.
#
#   record    a WAL record, up to 128 MB: round trip, and names are safe in a path
#   stored    the node state, a slot's tag and earlier releases' files, up to 128 MB or 64 kB of a tag: round trip
#   lease     a standby's request, up to 59 bytes, the times that carry it, and the reply: round trip
#   claim     a claim's messages, and a record as replay reads it for a served copy: agrees with the whole decoding
#   lost      an old primary's records, pages and up to 1 MB of a history file: no panic, and round trip of a history
#   barrier   slotguard.barrier, up to 64 kB: round trip, and an error names a place
#   patterns  slotguard.slots, up to 64 kB: agrees with a second implementation of LIKE

# shellcheck source=scripts/prerequisites.sh
. "$(dirname "$0")/prerequisites.sh"

export PATH=$target_dir/tools/bin:$PATH
fixtures=$root/src/model/tests/format-

check_rust
have c++ || apt_install g++
if ! have cargo-fuzz; then
    say "installing cargo-fuzz in $target_dir/tools"
    CARGO_PROFILE_DEV_DEBUG=false CARGO_TARGET_DIR=$target_dir/tools/build \
        cargo install cargo-fuzz --version 0.13.2 --debug --locked --force --root "$target_dir/tools"
    rm -rf "$target_dir/tools/build"
fi

# plant_fixtures CORPUS FILE...: the formats' files have the same names, so each gets its format's number.
plant_fixtures() {
    local file
    for file in "${@:2}"; do cp "$file" "$1/$(tr / - <<<"${file#"$fixtures"}")"; done
}

plant() {
    case $1 in
    record | claim) plant_fixtures "$2" "$fixtures"*/*.record ;;
    stored) plant_fixtures "$2" "$fixtures"*/*.{state,tag} "$fixtures"2/*.{lease,times} "$fixtures"3/handover ;;
    lost) printf '1\t0/64\treason\n2\t1/C8\n' >"$2/history" ;;
    barrier)
        printf 'ANY 1 (a, "node-1", *)' >"$2/any"
        printf 'FIRST 2 (a, b)' >"$2/first"
        ;;
    patterns)
        printf 'cdc_1\ncdc_%%, name:orders, plugin:"wal2json"' >"$2/list"
        printf 'a_b_ab\n%%a\\_%%_b' >"$2/like"
        ;;
    esac
}

cd "$root"
for target in ${NAME:-$(cargo fuzz list)}; do
    mkdir -p "fuzz/corpus/$target"
    plant "$target" "fuzz/corpus/$target"
    say "fuzzing $target"
    # The model has no unsafe code, so a sanitizer would add nothing but the need for a nightly Rust.
    cargo fuzz run --sanitizer none --debug-assertions --target-dir "$target_dir/fuzz" "$target" -- \
        -max_total_time="${FUZZ_SECONDS:-30}" -timeout=10 -verbosity=0 -print_funcs=0 -print_final_stats=1
done
