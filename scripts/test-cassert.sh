#!/usr/bin/env bash
# Runs the cluster scenarios on a server built with --enable-cassert, from Debian's source
# package. The build is kept in the user's cache folder; remove it there to get a newer one.
#
# Where apt lacks that major's source, build ~/.cache/slotguard/cassert-MAJOR by hand, and put an empty .complete into it.
# That server also serves for torture. JOBS sets the build's parallelism.
#
# --build-only stops after the build. Other arguments go to the test binary.

# shellcheck source=scripts/server-source.sh
. "$(dirname "$0")/server-source.sh"

build_server() {
    cd "$scratch/source" &&
        ./configure --prefix="$prefix" --enable-cassert --with-openssl --without-icu --without-readline --without-zlib CFLAGS=-O1 &&
        make -j "${JOBS:-$(nproc)}" install &&
        make -C contrib/test_decoding install
}

have apt-get || die "this takes the server's source from apt; elsewhere run make test with the PG_CONFIG of your own build"
need_server
major=$(major_of "$pg_config")
prefix=${XDG_CACHE_HOME:-$HOME/.cache}/slotguard/cassert-$major

if [[ ! -f $prefix/.complete ]]; then
    have make || apt_install make
    [[ -f /usr/include/openssl/ssl.h ]] || apt_install libssl-dev
    # From 17 on, a release holds no generated parsers.
    if ((major >= 17)) && ! { have bison && have flex; }; then apt_install bison flex; fi
    make_scratch
    say "building PostgreSQL $major with assertions in $prefix; this takes a few minutes, once"
    fetch_source "postgresql-$major"
    rm -rf "$prefix"
    # The server's makefiles take themselves for a sub-make if they see these, and skip steps.
    if ! (unset MAKELEVEL MAKEFLAGS MFLAGS DESTDIR NAME && build_server) >"$scratch/log" 2>&1; then
        tail -n 30 "$scratch/log" >&2
        die "the server's build failed"
    fi
    touch "$prefix/.complete"
    rm -rf "$scratch"
fi

[[ $("$prefix/bin/pg_config" --configure) == *--enable-cassert* ]] || die "the server in $prefix has no assertions"
if [[ ${1:-} != --build-only ]]; then
    # The fault that src/engine/prepared_files.rs makes up for fails an assertion there, before slotguard is called.
    if ((major == 17 || major == 18)); then
        say "leaving out the scenarios two_phase::a_rewound_node*, at which this major fails an assertion of its own"
        set -- "$@" --skip two_phase::a_rewound_node
    fi
    PG_CONFIG=$prefix/bin/pg_config "$root/scripts/scenarios.sh" "$@"
fi
