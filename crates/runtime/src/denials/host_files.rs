//! The only way for a note to look at the host, and the paths that no note may advise granting.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::fs::Access;
use shutfast_api::Entrance;
use shutfast_api::text::{is_hidden, quoted};
use shutfast_protect::is_named_as_secret;
use shutfast_toolchain::HostEnvironment;

/// Longer paths would be cut when they are quoted.
const MAX_PATH_BYTES: usize = 300;
/// Words in a name that suggest credentials, beyond the names that are hidden by default.
#[rustfmt::skip]
const SECRET_WORDS: [&str; 22] = [
    "secret", "secrets", "credential", "credentials", "creds", "password", "passwords", "token", "apikey", "key",
    "pem", "p12", "pfx", "jks", "kdbx", "keytab", "keystore", "kubeconfig", "rsa", "ecdsa", "ed25519", "tfstate",
];
/// The folders of a home whose names begin with a dot, and that hold programs and data, not settings.
#[rustfmt::skip]
const TOOL_FOLDERS: [&str; 22] = [
    ".cache", ".local/bin", ".local/lib", ".local/share", ".cargo/bin", ".cargo/registry", ".rustup", ".nvm",
    ".pyenv", ".rbenv", ".sdkman", ".volta", ".asdf", ".bun", ".deno", ".npm-global", ".m2/repository", ".venv",
    ".virtualenvs", ".conda/envs", ".dotnet", ".linuxbrew",
];
const KERNEL_FOLDERS: [&str; 5] = ["/proc", "/sys", "/dev", "/run", "/var/run"];
/// Folders that hold many unrelated things, besides those above a home.
#[rustfmt::skip]
const TOP_FOLDERS: [&str; 12] = [
    "/etc", "/home", "/root", "/tmp", "/var", "/var/lib", "/var/tmp", "/var/home", "/usr", "/opt", "/mnt", "/media",
];

/// The host as the operator sees it.
pub(super) struct HostFiles {
    pub caller: HostEnvironment,
}

impl HostFiles {
    /// `None` for a tenant or a model, who could otherwise test for any file by printing its name.
    pub fn for_reader() -> Option<Self> {
        let entrance = Entrance::current();
        if !entrance.is_operator() {
            return None;
        }
        let mut caller = HostEnvironment::from_process();
        if entrance != Entrance::CommandLine {
            // A private server's caller is its parent. If that has gone, no relative path is explained.
            let parent = std::os::unix::process::parent_id();
            caller.cwd = fs::read_link(format!("/proc/{parent}/cwd")).ok();
        }
        Some(Self { caller })
    }

    /// Whether the operator could read this file or folder.
    pub fn has(&self, path: &Path) -> bool {
        (path.is_file() || path.is_dir()) && rustix::fs::access(path, Access::READ_OK).is_ok()
    }

    /// Like [`may_be_granted`], and also judges where a link leads, and who may read a file of the system's.
    pub fn may_grant(&self, path: &Path) -> bool {
        let Ok(real) = path.canonicalize() else {
            return false;
        };
        let is_public = real.metadata().is_ok_and(|found| found.mode() & 0o004 != 0);
        let is_systems = real.starts_with("/etc") || real.starts_with("/var");
        may_be_granted(path) && may_be_granted(&real) && (is_public || !is_systems)
    }

    /// Whether a TCP socket on the host listens on the port. Nothing is dialled.
    pub fn has_listener(&self, port: u16) -> bool {
        const LISTENING: &str = "0A";
        let port = format!(":{port:04X}");
        let listens = |line: &str| {
            let fields: Vec<_> = line.split_whitespace().take(4).collect();
            matches!(fields[..], [_, local, _, LISTENING] if local.ends_with(&port))
        };
        // A host without IPv6 lacks the second table.
        let tables = ["/proc/net/tcp", "/proc/net/tcp6"].map(fs::read_to_string);
        tables
            .iter()
            .flatten()
            .any(|table| table.lines().any(listens))
    }
}

/// Whether a note may advise granting the path, judging by its name alone.
pub(super) fn may_be_granted(path: &Path) -> bool {
    let can_be_pasted = path.to_str().is_some_and(|text| {
        text.len() <= MAX_PATH_BYTES && !text.contains(|c: char| is_hidden(c) || c.is_control())
    });
    can_be_pasted && !is_too_wide(path) && !may_hold_credentials(path) && !is_kernels(path)
}

pub(super) fn why_not_advised(path: &Path) -> &'static str {
    if is_too_wide(path) {
        "that folder is too wide to grant, so keep the work in a folder of its own"
    } else {
        "it may hold credentials, so do without it"
    }
}

pub(super) fn shown(path: &Path) -> String {
    quoted(&path.to_string_lossy())
}

pub(super) fn is_kernels(path: &Path) -> bool {
    KERNEL_FOLDERS.iter().any(|top| path.starts_with(top))
}

/// Whether the path is the root, a whole home, or a folder like them.
pub(super) fn is_too_wide(path: &Path) -> bool {
    // A folder above an empty home, as some service accounts have, exposes nothing of it.
    let is_empty = |home: &Path| fs::read_dir(home).is_ok_and(|mut names| names.next().is_none());
    let exposes = |home: &PathBuf| home == path || (home.starts_with(path) && !is_empty(home));
    path.parent().is_none()
        || TOP_FOLDERS.iter().any(|top| path == Path::new(top))
        || homes_for(path).iter().any(exposes)
}

pub(super) fn may_hold_credentials(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default();
    let name = name.to_string_lossy().to_ascii_lowercase();
    let mut words = name.split(|c: char| !c.is_ascii_alphanumeric());
    let is_in = |folder: &str| path.iter().any(|part| part == folder);
    is_named_as_secret(path)
        || words.any(|word| SECRET_WORDS.contains(&word))
        || is_in("secrets")
        || is_in("credentials")
        || homes_for(path).iter().any(|home| is_setting_in(home, path))
}

/// Any program may keep a token among its settings, and shells keep them in their history.
fn is_setting_in(home: &Path, path: &Path) -> bool {
    path.strip_prefix(home).is_ok_and(|rest| {
        rest.as_os_str().as_encoded_bytes().starts_with(b".")
            && !TOOL_FOLDERS.iter().any(|tools| rest.starts_with(tools))
    })
}

/// This user's home, and the one that `path` would be in by the usual layout.
fn homes_for(path: &Path) -> Vec<PathBuf> {
    let mut homes = vec![PathBuf::from("/root")];
    if let Some(own) = std::env::home_dir() {
        // A home that does not exist has only the one name.
        if let Ok(real) = own.canonicalize() {
            homes.push(real);
        }
        homes.push(own);
    }
    let is_home = |folder: &&Path| folder.parent() == Some(Path::new("/home"));
    if let Some(home) = path.ancestors().find(is_home) {
        homes.push(home.to_owned());
    }
    homes
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn credentials_and_whole_homes_are_never_advised() {
        for path in [
            "/",
            "/home",
            "/home/ada",
            "/home/ada/.config",
            "/home/ada/.bash_history",
            "/home/ada/.cache/huggingface/token",
            "/srv/app/.env",
            "/srv/.ssh/known_hosts",
            "/srv/server.key",
            "/etc/shadow",
            "/var/run/docker.sock",
            "/srv/a\nb",
        ] {
            assert!(!may_be_granted(Path::new(path)), "{path}");
        }
        for path in [
            "/home/ada/sales.csv",
            "/home/ada/.cargo/bin/rg",
            "/srv/tokenizer.json",
        ] {
            assert!(may_be_granted(Path::new(path)), "{path}");
        }
    }
}
