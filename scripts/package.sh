#!/usr/bin/env bash
# Makes a tarball for the server that PG_CONFIG names, and a .deb if that server has Debian's layout.
# From 18 on it also makes the folder of a CloudNativePG image volume. All go in dist/, and their paths
# are printed. DEBFULLNAME and DEBEMAIL name the maintainer. PACKAGE_PROFILE=debug is for trying this out.

# shellcheck source=scripts/prerequisites.sh
. "$(dirname "$0")/prerequisites.sh"

place_manual() {
    mkdir -p "$1"
    cp -R --no-preserve=mode "$root"/{README.md,CHANGELOG.md,CONTRIBUTING.md,docs,contrib} "$1"
    chmod 755 "$1"/contrib/*/*.sh
}

make_tarball() {
    local name
    name=slotguard-$version-pg$major-linux-$(uname -m)
    place_extension "$scratch/$name/lib" "$scratch/$name/share"
    place_manual "$scratch/$name"
    place 644 "$root/LICENSE" "$scratch/$name/LICENSE"
    cat >"$scratch/$name/INSTALL" <<END
Built for PostgreSQL $major; needs glibc $glibc or later. As a user who may write there:

    install -m 755 lib/slotguard.so "\$(pg_config --pkglibdir)"
    install -m 644 share/extension/* "\$(pg_config --sharedir)/extension"
END
    tar --create --directory "$scratch" --sort=name --owner=0 --group=0 --numeric-owner \
        --mtime="@$SOURCE_DATE_EPOCH" "$name" | gzip --no-name >"$dist/$name.tar.gz"
    echo "$dist/$name.tar.gz"
}

make_deb() {
    local name=postgresql-$major-slotguard tree=$scratch/deb architecture
    architecture=$(dpkg --print-architecture)
    place_extension "$tree/usr/lib/postgresql/$major/lib" "$tree/usr/share/postgresql/$major"
    chmod 644 "$tree/usr/lib/postgresql/$major/lib/slotguard.so"
    place_manual "$tree/usr/share/doc/$name"
    place 644 "$root/LICENSE" "$tree/usr/share/doc/$name/copyright"
    mkdir "$tree/DEBIAN"
    (cd "$tree" && find usr -type f -print0 | LC_ALL=C sort -z | xargs -0 md5sum) >"$tree/DEBIAN/md5sums"
    cat >"$tree/DEBIAN/control" <<END
Package: $name
Version: $version-1
Architecture: $architecture
Maintainer: ${DEBFULLNAME:-The slotguard developers} <${DEBEMAIL:-root@localhost}>
Installed-Size: $(du -sk --apparent-size "$tree/usr" | cut -f1)
Depends: postgresql-$major, libc6 (>= $glibc), libgcc-s1
Section: database
Priority: optional
Description: logical replication slots that survive a physical failover
 slotguard writes the state of each logical slot into the WAL, and keeps a
 copy of the slot on every standby. Add it to shared_preload_libraries.
END
    dpkg-deb --root-owner-group -Zxz --build "$tree" "$dist/${name}_$version-1_$architecture.deb" >/dev/null
    echo "$dist/${name}_$version-1_$architecture.deb"
}

make_image_folder() {
    local folder
    folder=$dist/slotguard-$version-pg$major-linux-$(uname -m)-image
    rm -rf "$folder"
    place_extension "$folder/lib" "$folder/share"
    place 644 "$root/LICENSE" "$folder/licenses/slotguard/LICENSE"
    place 644 "$root/contrib/cloudnative-pg/Dockerfile" "$folder/Dockerfile"
    echo "$folder"
}

need_server
make_scratch
umask 022
major=$(major_of "$pg_config")
version=$(sed -n "s/^default_version *= *'\(.*\)'/\1/p" "$root/slotguard.control")
dist=$root/dist
mkdir -p "$dist"

build_library "$pg_config" "${PACKAGE_PROFILE:-release}" ""
# The symbols stay, for backtraces.
strip --strip-debug -o "$scratch/slotguard.so" "$library"
library=$scratch/slotguard.so
glibc=$(objdump -T "$library" | grep -o 'GLIBC_[0-9.]*' | cut -d_ -f2 | sort -V | tail -1)

# Only now: a change in it makes cargo build pgrx again.
export SOURCE_DATE_EPOCH=${SOURCE_DATE_EPOCH:-$(git -C "$root" log -1 --format=%ct 2>/dev/null || date +%s)}

make_tarball
if has_debian_layout "$pg_config"; then
    make_deb
else
    say "made no .deb: that takes dpkg-deb, and a server in /usr/lib/postgresql/$major"
fi
if ((major >= 18)); then make_image_folder; fi
