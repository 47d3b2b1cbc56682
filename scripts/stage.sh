#!/usr/bin/env bash
# Builds slotguard into a private copy of a PostgreSQL installation, and prints
# that copy's pg_config. The original is only read.

# shellcheck source=scripts/common.sh
. "$(dirname "$0")/common.sh"

usage() {
    cat >&2 <<END
usage: $0 [OPTION]... PG_CONFIG DEST
  --release               an optimized build
  --features LIST         cargo features, in place of the default "failpoints"
  --build-with PG_CONFIG  compile against another minor of the same major
  --commit COMMIT         slotguard as it was at a commit, in place of this checkout
  --server-only           the copy alone, with no slotguard in it
END
    exit 2
}

programs=(postgres initdb pg_ctl pg_config psql pgbench createdb dropdb pg_isready
    pg_basebackup pg_combinebackup pg_verifybackup pg_rewind pg_upgrade pg_createsubscriber
    pg_dump pg_dumpall pg_restore pg_receivewal pg_recvlogical pg_waldump pg_controldata
    pg_resetwal pg_checksums pg_archivecleanup vacuumdb)

copy() { cp -RP --preserve=mode --remove-destination --reflink=auto "$@"; }

# Without llvmjit the server does no JIT, and needs neither LLVM nor bitcode.
copy_libraries() {
    local file files=()
    for file in "$1"/*.so "$1"/*.so.*; do
        if [[ -f $file && ! ${file##*/} =~ ^(llvmjit|libLLVM|slotguard) ]]; then files+=("$file"); fi
    done
    mkdir -p "$dest$1"
    if ((${#files[@]})); then copy "${files[@]}" "$dest$1"; fi
}

# The server finds its files relative to its own binary, so each folder keeps
# its whole path, under DEST.
copy_server() {
    local name file
    mkdir -p "$dest$bindir" "$dest$sharedir"
    for name in "${programs[@]}"; do
        if [[ -x $bindir/$name ]]; then copy -L "$bindir/$name" "$dest$bindir"; fi
    done
    copy_libraries "$pkglibdir"
    # A prefix of its own may hold libraries that the binaries reach by a relative rpath.
    if [[ $libdir != "$pkglibdir" && $libdir == "${bindir%/*}/lib" && $libdir != /usr/lib ]]; then
        copy_libraries "$libdir"
    fi
    for file in "$sharedir"/{*.bki,*.sql,*.txt,*.sample,extension,timezone,timezonesets,zoneinfo,tsearch_data}; do
        if [[ -e $file ]]; then copy "$file" "$dest$sharedir"; fi
    done
    rm -f "$dest$sharedir"/extension/slotguard{.control,--*.sql}
}

is_relocated() {
    [[ $("$staged" --pkglibdir) -ef $dest$pkglibdir && $("$staged" --sharedir) -ef $dest$sharedir ]]
}

# conda's builds cannot find their files that way. They are compiled for a long
# dummy prefix, which conda overwrites in each binary and pads with NULs; that
# breaks the relative lookup, but leaves room to write the copy's prefix there.
rewrite_prefix() {
    have perl || die "missing: perl"
    PREFIX=${bindir%/*} DEST=$dest perl -0777 -pi -e '
        my $room = length $ENV{DEST};
        s{(\Q$ENV{PREFIX}\E/[\w/.-]*)\0{$room}(?=\0)}{$ENV{DEST}$1}g' "$dest$bindir"/*
}

# Unpacks a commit, to be built in the same target folder, so that it shares the dependencies.
#
# cargo tells a workspace's crates apart by name, version and path within the workspace, and would take
# the commit's for the checkout's. A version of their own prevents that. The file name of a cdylib has
# no hash, so the commit's library gets a name of its own too.
unpack_commit() {
    git -C "$root" cat-file -e "$commit^{commit}" 2>/dev/null ||
        die "this needs the commit $commit, which $root lacks. In a shallow clone, run: git fetch --unshallow"
    source_tree=$target_dir/commits/$commit
    library_name=slotguard_$commit
    if [[ -d $source_tree ]]; then return; fi
    local draft=$source_tree.$$
    mkdir -p "$draft"
    git -C "$root" archive "$commit" | tar --extract --directory "$draft"
    sed -i -e "s/^\(version = \"[0-9.]*\)\"/\1+$commit\"/" -e "s/^\[lib\]/&\nname = \"$library_name\"/" "$draft/Cargo.toml"
    sed -i "/^name = \"slotguard/{n;s/\"\$/+$commit\"/}" "$draft/Cargo.lock"
    mv -T "$draft" "$source_tree"
}

profile=debug features=failpoints server_only='' build_with='' commit=''
while [[ ${1:-} == --* ]]; do
    case $1 in
    --release) profile=release ;;
    --features) (($# > 1)) || usage; features=$2; shift ;;
    --build-with) (($# > 1)) || usage; build_with=$2; shift ;;
    --commit) (($# > 1)) || usage; commit=$2; shift ;;
    --server-only) server_only=yes ;;
    *) usage ;;
    esac
    shift
done
(($# == 2)) || usage

umask 022
pg_config=$(resolve_pg_config "$1")
build_with=$(resolve_pg_config "${build_with:-$pg_config}")
major=$(major_of "$pg_config")
[[ $(major_of "$build_with") == "$major" ]] || die "$build_with is not PostgreSQL $major"
bindir=$("$pg_config" --bindir)
libdir=$("$pg_config" --libdir)
pkglibdir=$("$pg_config" --pkglibdir)
sharedir=$("$pg_config" --sharedir)
[[ -x $bindir/postgres ]] || die "there is no server in $bindir"
dest=$(realpath -m "$2")
[[ ! $dest$bindir -ef $bindir ]] || die "staging into $dest would change the installation itself"

[[ -z $commit ]] || unpack_commit
[[ $server_only ]] || build_library "$build_with" "$profile" "$features"

staged=$dest$bindir/pg_config
if [[ ! $dest$bindir/.staged -nt $bindir/postgres || $("$staged" --version) != "$("$pg_config" --version)" ]]; then
    copy_server
    is_relocated || rewrite_prefix
    is_relocated || die "a copy of the installation in $bindir does not work from $dest"
    touch "$dest$bindir/.staged"
fi
if [[ -z $server_only ]]; then
    # An earlier staging may have left a script of the #[pg_test]s, which CREATE EXTENSION would prefer.
    rm -f "$dest$sharedir"/extension/slotguard--*.sql
    place_extension "$dest$pkglibdir" "$dest$sharedir"
fi

# The #[pg_test] functions are not in the hand-written SQL: pgrx reads them out of the library.
# Its script holds the hand-written ones too, and CREATE EXTENSION prefers it to a chain of updates.
if [[ $features =~ (^|[, ])pg_test($|[, ]) ]]; then
    version=$(sed -n "s/^default_version *= *'\(.*\)'/\1/p" "$root/slotguard.control")
    (cd "$root" && cargo run --quiet --locked -p slotguard-tests --features schema --bin schema -- \
        "$library" slotguard.control "$dest$sharedir/extension/slotguard--$version.sql" >&2 9>&-)
fi

if ((EUID == 0)) && ! as_nobody "$dest$bindir/postgres" --version >/dev/null; then
    die "the user nobody cannot run the server in $dest; stage where every user can read"
fi
echo "$staged"
