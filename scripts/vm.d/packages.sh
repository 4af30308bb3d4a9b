# shellcheck shell=bash
# Unpacks Debian packages through a private apt state: no root, and nothing is installed.
# Sourced by scripts/vm, which provides `fail`.

host_suite() {
    sed -n 's/^VERSION_CODENAME=//p' /etc/os-release
}

host_mirror() {
    # shellcheck disable=SC2016 # apt expands these itself.
    apt-get indextargets --no-release-info --format '$(RELEASE) $(REPO_URI)' |
        awk -v suite="$(host_suite)" '$1 == suite && !found++ { print $2 }'
}

# Fetches a suite's package lists into a folder, and points `apt_options` at them.
open_suite() {
    local suite=$1 state=$2 mirror
    mirror=$(host_mirror)
    [[ -n $mirror ]] || fail "found no Debian mirror in this machine's apt sources"
    mkdir -p "$state/lists/partial"
    echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror $suite main" >"$state/sources.list"
    apt_options=(
        -o "Dir::Etc::SourceList=$state/sources.list" -o Dir::Etc::SourceParts=-
        -o "Dir::State::Lists=$state/lists" -o "Dir::Cache=$state"
        -o "APT::Sandbox::User=$(id -un)"
    )
    apt-get -qq "${apt_options[@]}" update --error-on=any || fail "could not fetch the package lists of $suite"
}

# The package itself, and whatever it needs that this machine lacks.
missing_packages_for() {
    echo "$1"
    apt-get "${apt_options[@]}" --simulate --no-install-recommends install "$1" | awk '$1 == "Inst" { print $2 }'
}

dependencies_of() {
    apt-cache "${apt_options[@]}" -o Dir::State::status=/dev/null depends "$1" | awk '$1 == "Depends:" { print $2 }'
}

# unpack_once FOLDER SUITE COMMAND...: fills FOLDER with the packages that COMMAND lists.
unpack_once() {
    local folder=$1 suite=$2 staging=$1.partial packages package
    shift 2
    [[ ! -d $folder ]] || return 0
    echo "vm: fetching $(basename "$folder") from Debian $suite" >&2
    rm -rf "$staging"
    open_suite "$suite" "$staging/apt"
    packages=$("$@" | sort -u) || fail "could not resolve ${*: -1}"
    (cd "$staging" && xargs apt-get -qq "${apt_options[@]}" -o Dir::State::status=/dev/null download <<<"$packages") ||
        fail "could not download ${*: -1}"
    for package in "$staging"/*.deb; do
        dpkg-deb --extract "$package" "$staging/root"
    done
    mv "$staging/root" "$folder"
    rm -rf "$staging"
}
