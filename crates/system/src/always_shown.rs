//! Tells which host paths a sandbox may read with no grant, on one back end or another.

use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use shutfast_launcher::system_paths::SYSTEM_FOLDERS;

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

/// Whether a sandbox on some back end may read this path with no grant, whatever it holds. It must be free of symbolic links.
pub fn is_system_path(real: &Path) -> bool {
    let is_in_etc = real.strip_prefix("/etc").is_ok_and(|rest| {
        let is_javas = rest.as_os_str().as_bytes().starts_with(JAVA.as_bytes());
        is_javas || ETC.iter().any(|shown| rest.starts_with(shown))
    });
    is_in_etc || SYSTEM_FOLDERS.iter().any(|shown| real.starts_with(shown))
}
