//! The paths of the host's system that a sandbox may read with no grant.

use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::{fs, io};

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
/// What ordinary programs read from /etc, and what holds no secret or fact about the host's users.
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
/// A sandbox that stays on the host's root sees that these exist, and its programs complain if they cannot read them.
pub const HOST_ROOT_PATHS: [&str; 15] = [
    "/etc/bash.bashrc",
    "/etc/debian_version",
    "/etc/group",
    "/etc/inputrc",
    "/etc/localtime",
    "/etc/nsswitch.conf",
    "/etc/passwd",
    "/etc/perl",
    "/etc/profile",
    "/proc/cpuinfo",
    "/proc/filesystems",
    "/proc/loadavg",
    "/proc/meminfo",
    "/proc/stat",
    "/proc/uptime",
];
/// Debian's Python imports its sitecustomize from a folder in /etc whose name ends in a version.
pub const PYTHON: &str = "python3";

/// What every sandbox may read outside /etc, where the host has it.
pub(crate) fn folder_paths() -> Vec<PathBuf> {
    let folders = SYSTEM_FOLDERS.iter().chain(&["/sys/devices/system/cpu"]);
    folders.map(PathBuf::from).collect()
}

/// What a sandbox may read that has no copy of /etc, where the host has it. `prefixes` begin the names of more in /etc.
pub fn system_paths(prefixes: &[&str]) -> io::Result<Vec<PathBuf>> {
    let mut paths = folder_paths();
    paths.extend(ETC.iter().map(|name| Path::new("/etc").join(name)));
    for entry in fs::read_dir("/etc")? {
        let name = entry?.file_name();
        if prefixes
            .iter()
            .chain([&JAVA])
            .any(|prefix| name.as_bytes().starts_with(prefix.as_bytes()))
        {
            paths.push(Path::new("/etc").join(name));
        }
    }
    Ok(paths)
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
        let has_prefix = |prefix: &str| rest.as_os_str().as_bytes().starts_with(prefix.as_bytes());
        has_prefix(JAVA) || has_prefix(PYTHON) || ETC.iter().any(|shown| rest.starts_with(shown))
    });
    let mut others = SYSTEM_FOLDERS.iter().chain(&HOST_ROOT_PATHS);
    is_in_etc || others.any(|shown| real.starts_with(shown))
}
