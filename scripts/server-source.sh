# shellcheck shell=bash
# Fetches the server's source package from the archives that apt is set up for.

# shellcheck source=scripts/prerequisites.sh
. "$(dirname "${BASH_SOURCE[0]}")/prerequisites.sh"

# Prints a deb-src line for each archive that offers the package.
archives_of() {
    LC_ALL=C apt-cache madison "$1" | sed -En 's,^[^|]*\|[^|]*\| *([^ ]+) ([^ ]+)/([^ /]+) .*Packages$,deb-src \1 \2 \3,p' | sort -u
}

# Unpacks the source in $scratch/source. apt gets lists of its own, so the machine's stay as they are.
fetch_source() {
    local state=$scratch/apt version fetched=
    have bzip2 || apt_install bzip2
    mkdir -p "$state/lists/partial" "$state/none"
    [[ -n $(archives_of "$1") ]] || apt_update
    archives_of "$1" >"$state/sources.list"
    [[ -s $state/sources.list ]] || die "no archive that apt knows offers $1"
    local options=(-o "Dir::Etc::SourceList=$state/sources.list" -o "Dir::Etc::SourceParts=$state/none"
        -o "Dir::State::Lists=$state/lists" -o "Dir::Cache=$state" -o "APT::Sandbox::User=$(id -un)")
    apt-get -qq "${options[@]}" update
    # A mirror may list a release before it has the files, so an older one will do.
    for version in $(apt-cache "${options[@]}" showsrc "$1" | sed -n 's/^Version: //p' | sort -ruV); do
        rm -f "$scratch"/*.orig.tar.*
        if (cd "$scratch" && apt-get -qq "${options[@]}" source --download-only "$1=$version"); then
            fetched=$version
            break
        fi
    done
    [[ -n $fetched ]] || die "could not fetch the source of $1"
    say "the source is $1 $fetched"
    # Debian's patches move the server's folders and sockets, which is of no use here.
    mkdir "$scratch/source"
    tar -x -f "$scratch"/*.orig.tar.*[2z] -C "$scratch/source" --strip-components=1 --no-same-owner
}
