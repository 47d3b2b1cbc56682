#!/usr/bin/env bash
# Installs slotguard from the .deb, the tarball and a git URL, each into its own private copy of a
# server with Debian's layout, and runs a failover on each. The git URL has only what is committed.

# shellcheck source=scripts/prerequisites.sh
. "$(dirname "$0")/prerequisites.sh"

# Sets $tree and $staged to a new copy of the server, without slotguard.
new_server() {
    say "installing from $2"
    tree=$scratch/$1
    staged=$("$root/scripts/stage.sh" --server-only "$pg_config" "$tree")
    is_clean || die "the copy of the server has slotguard in it already"
}

is_clean() { [[ -z $(find "$tree/usr" -name '*slotguard*') ]]; }

fail_over() {
    if grep -q slotguard_failpoints "$("$staged" --pkglibdir)/slotguard.so"; then
        die "the installed library has failpoints"
    fi
    (cd "$scratch" && PG_CONFIG=$staged "$target_dir/debug/demo")
}

private_dpkg() {
    PATH=$PATH:/usr/sbin:/sbin dpkg --root="$tree" --log=/dev/null --force-depends --force-not-root "$@"
}

# The clone builds in this target folder, to reuse the dependencies. cargo would later take what it
# built for this checkout's own.
clean_up() {
    (cd "$root" && cargo clean --quiet --release "${server_crates[@]/#/--package=}" "${pure_crates[@]/#/--package=}")
    rm -rf "$scratch"
}

need_server
have git || apt_install git
have make || apt_install make
export PG_CONFIG=$pg_config
# Before any build, so that the clone's sees the same headers and need not run bindgen again.
use_headers_of "$pg_config"
make_scratch
umask 022
(cd "$root" && cargo build --quiet --locked -p slotguard-tests --bin demo)
packages=$("$root/scripts/package.sh")
{ read -r tarball && read -r deb; } <<<"$packages" || die "this test needs a server with Debian's layout"

new_server deb "$deb"
mkdir -p "$tree/var/lib/dpkg"
private_dpkg --install "$deb"
fail_over
private_dpkg --remove "$(dpkg-deb --field "$deb" Package)"
is_clean || die "removing the package left files behind"

new_server tarball "$tarball"
mkdir "$scratch/unpacked"
tar --extract --file "$tarball" --directory "$scratch/unpacked" --strip-components=1
(cd "$scratch/unpacked" && sed -n 's/^    //p' INSTALL | PATH=${staged%/*}:$PATH sh -e)
fail_over

new_server git "file://$root"
git clone --quiet "file://$root" "$scratch/clone"
trap clean_up EXIT
make -C "$scratch/clone" --no-print-directory install DESTDIR="$tree"
fail_over
make -C "$scratch/clone" --no-print-directory uninstall DESTDIR="$tree"
is_clean || die "make uninstall left files behind"

say "the .deb, the tarball and the git URL each ran a failover"
