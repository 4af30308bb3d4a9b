//! The paths of the host's system that a sandbox may read with no grant.

use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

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
/// What a sandbox sees of /etc even if no package shipped it.
const ETC: [&str; 16] = [
    "alternatives",
    "crypto-policies",
    "fonts",
    "ld.so.cache",
    "matplotlibrc",
    "mime.types",
    "os-release",
    "protocols",
    "services",
    "ca-certificates/extracted",
    "pki/ca-trust",
    "pki/java",
    "pki/tls/cert.pem",
    "pki/tls/certs",
    "ssl/certs",
    "ssl/openssl.cnf",
];
/// Java cannot start without its folder in /etc, whose name ends in a version.
const JAVA: &str = "java";
/// The devices in /dev that a sandbox may use.
pub const DEVICES: [&str; 6] = ["null", "zero", "full", "random", "urandom", "tty"];

/// What every sandbox may read outside /etc, where the host has it.
pub fn folder_paths() -> Vec<PathBuf> {
    let folders = SYSTEM_FOLDERS.iter().chain(&["/sys/devices/system/cpu"]);
    folders.map(PathBuf::from).collect()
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

/// Whether a sandbox on some back end may read this path with no grant, whatever it holds. It must be free of symbolic links.
pub fn is_system_path(real: &Path) -> bool {
    let is_in_etc = real.strip_prefix("/etc").is_ok_and(|rest| {
        let is_javas = rest.as_os_str().as_bytes().starts_with(JAVA.as_bytes());
        is_javas || ETC.iter().any(|shown| rest.starts_with(shown))
    });
    is_in_etc || SYSTEM_FOLDERS.iter().any(|shown| real.starts_with(shown))
}
