//! The files that a sandbox has over its image. They are in a layer of their own, so no lasting layer keeps them.

use std::ffi::OsString;
use std::io::Read;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::{fs, io};

use rustix::fs::{Mode, OFlags, ResolveFlags};
use shutfast_launcher::{HOSTNAME, PRIVATE_BIN, PROXY, Symlink, SystemEntry};
use shutfast_sys::procfs;

use crate::own_files::{git_identity, hosts};

/// apt checks that it has become the user `_apt`, and the sandbox has no such user to become.
const APT_SETTINGS: &str = "APT::Sandbox::User \"root\";\n";
/// sudo would drop the proxy's address and certificates, the secrets' stand-ins, and the package index. The caller
/// is root already, so there is nothing to protect from its variables.
const SUDO_SETTINGS: &str = "Defaults !env_reset\n";
/// An image's /etc/profile replaces the PATH. This puts back what the login shell was started with, which Linux
/// keeps in /proc.
const LOGIN_PATH: &str = r#"started_with=$({ tr '\0' '\n' </proc/$$/environ | sed -n 's/^PATH=//p'; } 2>/dev/null)
if [ -n "$started_with" ] && [ "$started_with" != "$PATH" ]; then
    PATH=$started_with:$PATH
fi
unset started_with
"#;
/// Where Python will be once a package manager has installed it.
const USUAL_PYTHON: &str = "/usr/bin/python3";
const MAX_PASSWD_BYTES: u64 = 1 << 20;
const MAX_PATH: usize = 4096;

/// How a sandbox reaches the network.
#[derive(Clone, Copy, PartialEq)]
pub enum ImageNetwork {
    None,
    Proxy,
    Host,
}

/// `layers` are the root's lower layers, and `search_path` is the image's PATH.
pub fn entries(
    layers: &[PathBuf],
    search_path: &str,
    network: ImageNetwork,
) -> io::Result<Vec<SystemEntry>> {
    let has = |path: &Path| {
        layers
            .iter()
            .any(|layer| open_in_layer(layer, path).is_some())
    };
    let mut resolver = Vec::new();
    if network == ImageNetwork::Host {
        match fs::read("/etc/resolv.conf") {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            text => resolver = text?,
        }
    }
    let mut entries = vec![
        file("/etc/hostname", format!("{HOSTNAME}\n")),
        file("/etc/hosts", hosts()),
        file("/etc/resolv.conf", resolver),
        file("/etc/sudoers.d/shutfast", SUDO_SETTINGS),
        file("/etc/profile.d/00-shutfast-path.sh", LOGIN_PATH),
        link("/etc/mtab", "/proc/self/mounts"),
    ];
    let defaults = [
        ("/etc/gitconfig", git_identity()),
        ("/etc/group", "root:x:0:\n".into()),
        ("/etc/passwd", "root:x:0:0::/root:/bin/sh\n".into()),
    ];
    for (path, text) in defaults {
        if !has(path.as_ref()) {
            entries.push(file(path, text));
        }
    }
    if has("/etc/apt".as_ref()) {
        let mut settings = APT_SETTINGS.to_owned();
        // `su -` and `sudo -i` drop the variables that name the proxy.
        if network == ImageNetwork::Proxy {
            settings += &format!("Acquire::http::Proxy \"http://{PROXY}\";\n");
        }
        entries.push(file("/etc/apt/apt.conf.d/zz-shutfast", settings));
    }
    let mut pythons = std::env::split_paths(search_path).map(|folder| folder.join("python3"));
    let python = pythons
        .find(|path| has(path))
        .unwrap_or(USUAL_PYTHON.into());
    entries.push(link(Path::new(PRIVATE_BIN).join("python"), python));
    Ok(entries)
}

/// The home that the image's /etc/passwd gives `user`, which is a name or a number, and may have a `:group`.
pub fn home_of(layers: &[PathBuf], user: &str) -> Option<String> {
    let user = user.split(':').next()?;
    let open = |layer: &PathBuf| open_in_layer(layer, "/etc/passwd".as_ref());
    let found = fs::File::from(layers.iter().find_map(open)?);
    if !found.metadata().ok()?.is_file() {
        return None;
    }
    let passwd = fs::File::open(procfs::path_of(&found)).ok()?;
    let mut text = Vec::new();
    passwd.take(MAX_PASSWD_BYTES).read_to_end(&mut text).ok()?;
    String::from_utf8_lossy(&text).lines().find_map(|line| {
        let fields: Vec<_> = line.split(':').collect();
        let [name, _, uid, _, _, home, ..] = fields[..] else {
            return None;
        };
        let is_usable = home.starts_with('/') && home.len() < MAX_PATH && !home.contains('\0');
        (is_usable && (name == user || uid == user)).then(|| home.to_owned())
    })
}

/// Opens a path with `O_PATH`. No link is followed, since one in a layer could lead anywhere on the host.
fn open_in_layer(layer: &Path, path: &Path) -> Option<OwnedFd> {
    if path.components().any(|part| part.as_os_str() == "..") {
        return None;
    }
    let place = layer.join(path.strip_prefix("/").unwrap_or(path));
    let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let rules = ResolveFlags::NO_SYMLINKS;
    rustix::fs::openat2(rustix::fs::CWD, place, flags, Mode::empty(), rules).ok()
}

fn file(path: &str, contents: impl Into<Vec<u8>>) -> SystemEntry {
    SystemEntry::File {
        path: path.into(),
        contents: contents.into(),
    }
}

fn link(path: impl Into<OsString>, points_to: impl Into<OsString>) -> SystemEntry {
    SystemEntry::Link(Symlink {
        path: path.into(),
        points_to: points_to.into(),
    })
}
