//! Decides which files and folders a sandbox must not see.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::fs::OFlags;
use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use shutfast_launcher::ResolvedPath;
use shutfast_sys::procfs;

use crate::errors::{UnreadableFile, unless_unreadable};
use crate::files::{self, InodeKind};
use crate::git::config::{self, GitConfig};
use crate::git::{self, Repository, credentials};
use crate::inventory;
use crate::patterns::Patterns;
use crate::rules::{self, GIT_HEAD, SAMPLE_WORDS, SECRETS};
use crate::scan::{ScanEntry, ScanResult};
use crate::scope::Scope;

const MAX_TEXT_BYTES: u64 = 1 << 20;
const FIXTURE_FOLDERS: [&str; 8] = [
    "test",
    "tests",
    "__tests__",
    "testdata",
    "fixtures",
    "spec",
    "example",
    "examples",
];

/// All paths are real.
#[derive(Default)]
pub(crate) struct SecretPaths {
    /// None lies in another.
    pub hidden: BTreeSet<PathBuf>,
    /// Secrets that a read grant names, and so shows.
    pub shown: BTreeSet<PathBuf>,
    /// Repositories' config files that hold a password, each with the text to show in its place.
    pub cleaned: BTreeMap<PathBuf, Vec<u8>>,
    /// Unix sockets on which a host program listens, such as an engine's or an agent's.
    pub sockets: BTreeSet<PathBuf>,
    /// Links by which a secret was recognised. Without its link, the next run would not hide it.
    pub links: BTreeSet<PathBuf>,
}

pub(crate) fn find(
    scope: &Scope,
    patterns: &Patterns,
    found: &ScanResult,
) -> io::Result<SecretPaths> {
    let mut matched = matched_by_rules(scope, patterns, found)?;
    for entry in &found.entries {
        if patterns.hides(&entry.path, &entry.root, entry.path.is_dir()) == Some(true) {
            matched.push(entry.path.clone());
        }
    }
    matched.extend(unsearched_folders(scope, found)?);
    let mut secrets = SecretPaths::default();
    for path in git_configs(patterns, found) {
        // The config may be a link. One that leads nowhere, or out of the grants, shows nothing.
        let real = match ResolvedPath::follow(&path) {
            Ok(resolved_path) if scope.is_visible(&resolved_path.real) => resolved_path.real,
            _ => continue,
        };
        match unless_unreadable(cleaned_git_config(&real))? {
            Some(Some(cleaned)) => {
                secrets.cleaned.insert(real, cleaned);
                matched.push(path);
            }
            Some(None) => {}
            // An unreadable config may hold a password, so all of it is hidden.
            None if may_hold_secret(&path)? => matched.push(path),
            None => {}
        }
    }
    for path in matched {
        // A path that leads nowhere shows nothing.
        let Ok(resolved_path) = ResolvedPath::follow(&path) else {
            continue;
        };
        if scope.is_named(&resolved_path.real) {
            if !scope.is_named_writable(&resolved_path.real) {
                secrets.shown.insert(resolved_path.real);
            }
        } else if scope.is_visible(&resolved_path.real) {
            secrets
                .links
                .extend(resolved_path.links().map(Path::to_owned));
            secrets.hidden.insert(resolved_path.real);
        }
    }
    let all = secrets.hidden.clone();
    secrets.hidden.retain(|path| !is_covered(path, &all, scope));
    for path in &found.sockets {
        if !scope.is_named(path)
            && !all.contains(path)
            && !is_covered(path, &all, scope)
            && has_listener(path)?
        {
            secrets.sockets.insert(path.clone());
        }
    }
    Ok(secrets)
}

/// The paths that the built-in list names, and the links to files inside them.
fn matched_by_rules(
    scope: &Scope,
    patterns: &Patterns,
    found: &ScanResult,
) -> io::Result<Vec<PathBuf>> {
    let mut matched = Vec::new();
    for (path, root) in inventory::named_by_rules(SECRETS, scope, found) {
        let is_excepted = patterns.hides(&path, root, path.is_dir()) == Some(false);
        if !is_excepted && may_hold_secret(&path)? && !is_committed_fixture(&path, scope)? {
            matched.push(path);
        }
    }
    for folder in matched.clone() {
        let is_granted = folder
            .canonicalize()
            .is_ok_and(|real| scope.is_named(&real));
        if !is_granted {
            let links = found.links_in(&folder)?;
            matched.extend(links.into_iter().filter(|link| link.is_file()));
        }
    }
    Ok(matched)
}

/// The locked folders, which may hold any secret. A workload can enter one that has only the right to search, and
/// in an image it can enter them all.
fn unsearched_folders(scope: &Scope, found: &ScanResult) -> io::Result<Vec<PathBuf>> {
    // A write grant is searched by itself, and unlocked for that.
    let mut folders = found.locked.clone();
    folders.retain(|folder| scope.writable_root(folder).is_none());
    let is_granted = |folder: &&PathBuf| scope.grants.iter().any(|grant| grant.path == **folder);
    let search_only = found.search_only.iter();
    folders.extend(search_only.filter(|folder| !is_granted(folder)).cloned());
    // A read grant would show again what is hidden here.
    let reads = || scope.grants.iter().filter(|grant| !grant.writable);
    let holds_read_grant = |folder: &&PathBuf| reads().any(|grant| grant.path.starts_with(folder));
    match folders.iter().find(holds_read_grant) {
        None => Ok(folders),
        Some(folder) => Err(UnreadableFile::PermissionDenied {
            path: folder.clone(),
        }
        .into()),
    }
}

/// The repositories' config files that no pattern hides or shows.
fn git_configs(patterns: &Patterns, found: &ScanResult) -> Vec<PathBuf> {
    let mut configs = Vec::new();
    for head in found
        .entries
        .iter()
        .filter(|entry| entry.path.ends_with(GIT_HEAD))
    {
        let folder = git::parent(&head.path);
        let path = folder.join("config");
        if git::is_git_folder(folder) && patterns.hides(&path, &head.root, false).is_none() {
            configs.push(path);
        }
    }
    configs
}

/// The text of a git config without its passwords, if it has any.
fn cleaned_git_config(path: &Path) -> io::Result<Option<Vec<u8>>> {
    let Some(text) = files::read(path, config::MAX_BYTES)? else {
        return Ok(None);
    };
    Ok(credentials::without_credentials(&GitConfig::parse(&text)))
}

/// Whether a program listens on the socket. The probe is a datagram socket, which the listener does not notice.
fn has_listener(socket: &Path) -> io::Result<bool> {
    let Some(handle) = files::open(socket, OFlags::PATH)? else {
        return Ok(false);
    };
    // The path itself may be too long for an address.
    let address = SocketAddrUnix::new(procfs::path_of(&handle))?;
    let probe = rustix::net::socket_with(
        AddressFamily::UNIX,
        SocketType::DGRAM,
        SocketFlags::CLOEXEC,
        None,
    )?;
    Ok(rustix::net::connect(probe, &address) != Err(Errno::CONNREFUSED))
}

/// Whether `path` is or holds a secret that would not be recognised under another name.
pub(crate) fn holds_secret(path: &Path) -> io::Result<bool> {
    let has_password = match unless_unreadable(cleaned_git_config(path))? {
        Some(cleaned) => cleaned.is_some(),
        None => path.ends_with("config"),
    };
    let mut by_rule = path
        .ancestors()
        .flat_map(|folder| rules::paths_from(SECRETS, folder));
    Ok(has_password
        || by_rule.any(|secret| {
            (secret.starts_with(path) || path.starts_with(&secret)) && secret.exists()
        }))
}

/// Whether a hidden folder above `path` hides it already. A grant in between shows it again.
fn is_covered(path: &Path, hidden: &BTreeSet<PathBuf>, scope: &Scope) -> bool {
    let mut above = path
        .ancestors()
        .skip(1)
        .take_while(|folder| !scope.is_named(folder));
    above.any(|folder| hidden.contains(folder))
}

/// Whether a scan may leave a folder unread, since a pattern hides all of it.
pub(crate) fn is_hidden_whole(entry: &ScanEntry, scope: &Scope, patterns: &Patterns) -> bool {
    !scope.has_grant_in(&entry.path) && patterns.hides(&entry.path, &entry.root, true) == Some(true)
}

fn may_hold_secret(path: &Path) -> io::Result<bool> {
    let Ok(metadata) = path.metadata() else {
        return Ok(false);
    };
    if metadata.is_file() && metadata.len() == 0 {
        return Ok(false);
    }
    // An ordinary user's workload has no more rights than that user.
    let rights = if metadata.is_dir() {
        rustix::fs::Access::EXEC_OK
    } else {
        rustix::fs::Access::READ_OK
    };
    if metadata.uid() != rustix::process::geteuid().as_raw()
        && rustix::fs::access(path, rights) == Err(Errno::ACCESS)
    {
        return Ok(false);
    }
    let name = path.file_name().unwrap_or_default();
    if rules::name_matches(".env*", name) {
        // A folder of this name is a venv.
        let name = name.to_string_lossy().to_ascii_lowercase();
        return Ok(!metadata.is_dir()
            && !name
                .split(['.', '-', '_'])
                .any(|part| SAMPLE_WORDS.contains(&part)));
    }
    if rules::name_matches(".npmrc", name) && files::kind(path)? == Some(InodeKind::File) {
        // Most hold only a project's settings.
        let text = files::read_if_readable(path, MAX_TEXT_BYTES)?;
        return Ok(text.is_none_or(|text| {
            String::from_utf8_lossy(&text)
                .lines()
                .any(has_npm_credential)
        }));
    }
    Ok(true)
}

fn has_npm_credential(line: &str) -> bool {
    let Some((key, value)) = line.split_once('=') else {
        return false;
    };
    let is_from_environment = value.trim().trim_matches('"').starts_with("${");
    let has_password_in_url = value.contains("://") && value.contains('@');
    !is_from_environment
        && (key.contains("_auth") || key.contains("_password") || has_password_in_url)
}

/// Whether the file is a test fixture that git holds with the same content.
///
/// A project's tests need their fixtures, and git would give the workload the same bytes. A workload can edit
/// the index, but cannot know the hash of a file that it has not seen.
fn is_committed_fixture(path: &Path, scope: &Scope) -> io::Result<bool> {
    let is_fixture_folder = |name: &OsStr| FIXTURE_FOLDERS.iter().any(|folder| name == *folder);
    if !path.iter().any(is_fixture_folder) {
        return Ok(false);
    }
    let Some(repository) = Repository::visible_at(path, scope)? else {
        return Ok(false);
    };
    let relative = repository
        .work_tree
        .as_ref()
        .and_then(|top| path.strip_prefix(top).ok());
    if !relative.is_some_and(|relative| relative.iter().any(is_fixture_folder)) {
        return Ok(false);
    }
    let Some(content) = files::read_if_readable(path, MAX_TEXT_BYTES)? else {
        return Ok(false);
    };
    Ok(repository
        .tracked(&[path])?
        .iter()
        .any(|(file, entry)| file == path && entry.has_content(&content)))
}
