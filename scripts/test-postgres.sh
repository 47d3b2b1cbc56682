#!/usr/bin/env bash
# Runs PostgreSQL's own TAP suites on a private copy of the server, with slotguard preloaded.
# postgres-differences.txt lists the scripts that must fail. Every other one must pass or skip itself.
#
#   NAME=filter      only the scripts whose name, such as recovery/006_logical_decoding, holds the filter
#   PG_SOURCE=DIR    an unpacked source tree, in place of the source package. It is only read
#   PRELOAD=0        without slotguard, to see whether a failure is the server's own
#   JOBS=2           how many scripts run at once

# shellcheck source=scripts/server-source.sh
. "$(dirname "$0")/server-source.sh"

suites=(src/test/recovery src/test/subscription contrib/test_decoding src/bin/pg_basebackup src/bin/pg_rewind src/bin/pg_upgrade)
differences=$root/scripts/postgres-differences.txt
kept_logs=$target_dir/test-postgres
jobs=${JOBS:-2}
preload=slotguard
[[ ${PRELOAD:-1} != 0 ]] || preload=
[[ $jobs =~ ^[1-9][0-9]*$ ]] || die "JOBS must be a positive number, not $jobs"

# Copies the tests to $tree, since they write beside themselves.
copy_tests() {
    local source=${PG_SOURCE:-$scratch/source} version
    if [[ -z ${PG_SOURCE:-} ]]; then
        have apt-get || die "this takes the tests from apt; elsewhere name an unpacked source tree with PG_SOURCE=DIR"
        fetch_source "postgresql-$major"
    fi
    [[ -f $source/configure && -d $source/src/test/perl ]] || die "$source is not a source tree of PostgreSQL"
    version=$(sed -n "s/^PACKAGE_VERSION='\(.*\)'/\1/p" "$source/configure")
    [[ $version == "$major".* ]] || die "the tests are those of PostgreSQL $version, and the server is $server_version"
    [[ $version == "$server_version" ]] ||
        say "the tests are those of $version and the server is $server_version, so some may fail for that reason"
    mkdir "$tree"
    tar -c -C "$source" "${suites[@]}" src/test/perl src/test/regress | tar -x -C "$tree" --no-same-owner
    # A script that sets the list itself would otherwise run without slotguard.
    if [[ $preload ]]; then sed -i "s/shared_preload_libraries = '/&$preload,/" "$tree"/src/test/recovery/t/*.pl; fi
}

# Adds what some scripts need and the copy lacks: the server's headers, and the regression tests' driver and libraries.
complete_server() {
    local name driver headers
    headers=$("$pg_config" --includedir-server)
    mkdir -p "$scratch/server$headers" "$("$staged" --includedir)"
    cp -R "$headers/." "$scratch/server$headers"
    cp "$("$pg_config" --includedir)/pg_config.h" "$("$staged" --includedir)"
    driver=$(realpath -ms "$("$pg_config" --pgxs)/../../test/regress/pg_regress")
    [[ -x $driver ]] || die "missing: $driver"
    pg_regress=$scratch/server$driver
    install -D "$driver" "$pg_regress"
    cc -shared -fPIC -w -D_GNU_SOURCE -I"$headers" -I"$("$pg_config" --includedir)" \
        -idirafter "$root/scripts/include" -o "$regress/regress.so" "$regress/regress.c"
    for name in autoinc refint; do cp "$("$staged" --pkglibdir)/$name.so" "$regress"; done
}

# run_script NAME: leaves prove's output, its exit status and the servers' logs in $runs/NAME.
run_script() {
    local out=$runs/$1 status=0 with_icu=no folder
    folder=$(dirname "$(dirname "${path_of[$1]}")")
    if [[ $("$staged" --configure) == *--with-icu* ]]; then with_icu=yes; fi
    cd "$folder"
    "${as_user[@]}" mkdir -p "$out/tmp_check"
    # 15 goes by TESTDIR, later majors by TESTDATADIR and TESTLOGDIR.
    "${as_user[@]}" env -i PATH="$bindir:$PATH" HOME="$runs" LANG=C.UTF-8 TMPDIR="$runs" \
        TESTDIR="$out" TESTDATADIR="$out/tmp_check" TESTLOGDIR="$out/tmp_check/log" top_builddir="$tree" \
        TEMP_CONFIG="$scratch/preload.conf" INITDB_TEMPLATE="$runs/template" PGPORT=65432 \
        PG_REGRESS="$pg_regress" REGRESS_SHLIB="$regress/regress.so" \
        PG_TEST_TIMEOUT_DEFAULT="${PG_TEST_TIMEOUT_DEFAULT:-180}" with_icu="$with_icu" enable_injection_points=no \
        TAR="$(type -P tar)" GZIP_PROGRAM="$(type -P gzip)" LZ4="$(type -P lz4)" \
        timeout --foreground 30m prove -I "$tree/src/test/perl" -I . "${path_of[$1]}" >"$out/prove.log" 2>&1 || status=$?
    echo "$status" >"$out/status"
}

# Stops the servers that a script has left in a folder. The pid file of one that was killed names nobody, or a stranger.
stop_servers() {
    local file
    while read -r file; do
        if "${as_user[@]}" test "/proc/$(head -n 1 "$file")/cwd" -ef "${file%/*}"; then
            "${as_user[@]}" "$bindir/pg_ctl" stop --silent --mode immediate -D "${file%/*}" || true
        fi
    done < <(find "$1" -name postmaster.pid)
}

# Prints how a script is listed to fail, if it is.
listed_failure() { if [[ $preload ]]; then sed -n "s|^$major  *$1  *||p" "$differences"; fi; }

# fails_as_listed NAME: the counts are compared too, or the listed failure would hide a second one.
fails_as_listed() {
    local ran failed text
    read -r ran failed text <<<"$(listed_failure "$1")"
    grep -qF "Tests: $ran Failed: $failed)" "$runs/$1/prove.log" && grep -qF -- "$text" "$runs/$1"/tmp_check/log/regress_log_*
}

# judge NAME: prints passed, skipped, differs, or else what is wrong.
judge() {
    local out=$runs/$1
    if grep -rqsE 'terminated by signal (4|6|7|11):|TRAP: |panicked at' "$out/tmp_check/log"; then
        echo "FAILED: a process crashed"
    elif [[ $(listed_failure "$1") ]]; then
        if fails_as_listed "$1"; then echo differs; else echo "FAILED: it is listed as a difference, and did not fail in that way"; fi
    elif [[ $(<"$out/status") != 0 ]]; then
        echo FAILED
    elif grep -q '^Result: NOTESTS' "$out/prove.log"; then
        echo skipped
    else
        echo passed
    fi
}

run_and_judge() {
    local out=$runs/$1 verdict started=$SECONDS
    run_script "$1"
    stop_servers "$out"
    verdict=$(judge "$1")
    printf '%-50s %4d s  %s\n' "$1" $((SECONDS - started)) "$verdict" | tee -a "$scratch/verdicts"
    if [[ $verdict != passed ]]; then
        mkdir -p "$kept_logs/$1"
        find "$out/prove.log" "$out/tmp_check/log" -type f -exec cp -t "$kept_logs/$1" {} +
    fi
    rm -rf "$out"
}

# Ends the scripts that still run, each of which has a process group.
stop_all() {
    local pid
    for pid in $(jobs -pr); do kill -- "-$pid" 2>/dev/null || true; done
    wait
    stop_servers "$runs"
}

need_server
major=$(major_of "$pg_config")
server_version=$("$pg_config" --version | cut -d' ' -f2)
{ have prove && perl -MIPC::Run -e1 2>/dev/null; } || apt_install perl libipc-run-perl
umask 022
make_scratch
tree=$scratch/tests runs=$scratch/runs
regress=$tree/src/test/regress
copy_tests

declare -A path_of
names=()
for suite in "${suites[@]}"; do
    for path in "$tree/$suite"/t/*.pl; do
        name=${suite##*/}/$(basename "$path" .pl)
        path_of[$name]=$path
        if [[ $name == *"${NAME:-}"* ]]; then names+=("$name"); fi
    done
done
((${#names[@]})) || die "no script has $NAME in its name"

staged=$("$root/scripts/stage.sh" --release --features '' "$pg_config" "$scratch/server")
bindir=$(dirname "$staged")
complete_server
echo "shared_preload_libraries = '$preload'" >"$scratch/preload.conf"
mkdir "$runs"
as_user=()
if ((EUID == 0)); then
    chown -R nobody "$tree" "$runs"
    as_user=(as_nobody)
fi
(cd "$runs" && "${as_user[@]}" env -i LANG=C.UTF-8 "$bindir/initdb" --auth trust --no-sync --lc-messages=C template >/dev/null)

rm -rf "$kept_logs"
trap 'stop_all; rm -rf "$scratch"' EXIT
set -m
for name in "${names[@]}"; do
    while (($(jobs -pr | wc -l) >= jobs)); do wait -n || true; done
    run_and_judge "$name" </dev/null &
done
wait

count() { grep -c " $1\$" "$scratch/verdicts" || true; }
failed=$((${#names[@]} - $(count passed) - $(count skipped) - $(count differs)))
say "PostgreSQL $server_version, ${#names[@]} scripts: $(count passed) passed, $(count skipped) skipped, $(count differs) differ as listed, $failed failed"
((failed == 0)) || die "the logs are in $kept_logs"
