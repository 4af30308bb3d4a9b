//! The paths of the host's system that a sandbox may read with no grant.

use std::path::PathBuf;

pub const SYSTEM_FOLDERS: [&str; 8] = [
    "/usr",
    "/bin",
    "/sbin",
    "/lib",
    "/lib32",
    "/lib64",
    "/libx32",
    "/nix/store",
];
/// The devices in /dev that a sandbox may use.
pub const DEVICES: [&str; 6] = ["null", "zero", "full", "random", "urandom", "tty"];

/// What every sandbox may read outside /etc, where the host has it.
pub fn folder_paths() -> Vec<PathBuf> {
    let folders = SYSTEM_FOLDERS.iter().chain(&["/sys/devices/system/cpu"]);
    folders.map(PathBuf::from).collect()
}
