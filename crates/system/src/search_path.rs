//! The folders in which a sandbox looks for the system's programs.

use std::path::Path;
use std::sync::LazyLock;

pub(crate) const NIX_STORE: &str = "/nix/store";
/// NixOS links here to the programs and data of the running system.
pub(crate) const NIXOS_PROGRAMS: &str = "/run/current-system/sw";

pub const STANDARD_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
/// What distributions add to a user's PATH, where they have it: Arch's Perl scripts, and Debian's games.
const ADDED_FOLDERS: [&str; 4] = [
    "/usr/bin/site_perl",
    "/usr/bin/vendor_perl",
    "/usr/bin/core_perl",
    "/usr/games",
];

static SYSTEM_PATH: LazyLock<String> = LazyLock::new(|| {
    let mut folders = vec![STANDARD_PATH.to_owned()];
    for folder in ADDED_FOLDERS {
        if std::fs::read_dir(folder).is_ok_and(|mut entries| entries.next().is_some()) {
            folders.push(folder.into());
        }
    }
    if Path::new(NIX_STORE).exists() {
        folders.extend(nix_profiles());
    }
    folders.join(":")
});

/// The PATH of a sandbox that has the host's programs.
pub fn system_path() -> &'static str {
    &SYSTEM_PATH
}

/// Nix installs nothing in /usr. A profile is a link into its store, and only the store is seen inside.
fn nix_profiles() -> Vec<String> {
    let own_path = std::env::var_os("PATH").unwrap_or_default();
    let mut profiles = Vec::new();
    for folder in std::env::split_paths(&own_path) {
        if folder.is_absolute()
            && let Ok(real) = folder.canonicalize()
            && real.starts_with(NIX_STORE)
            && let Some(real) = real.to_str()
        {
            profiles.push(real.to_owned());
        }
    }
    if Path::new(NIXOS_PROGRAMS).exists() {
        profiles.push(format!("{NIXOS_PROGRAMS}/bin"));
    }
    profiles
}

pub fn system_python() -> Option<&'static str> {
    [
        "/usr/local/bin/python3",
        "/usr/bin/python3",
        "/run/current-system/sw/bin/python3",
    ]
    .into_iter()
    .find(|path| Path::new(path).exists())
}
