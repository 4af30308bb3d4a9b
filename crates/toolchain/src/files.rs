//! Looks at files that may be links, FIFOs or huge, without following or waiting on them.
//!
//! A file that cannot be read counts as absent. That can only keep an install from being found and shown.

use std::fs::{self, File};
use std::io::Read;
use std::os::unix::fs::PermissionsExt;
use std::path::{Component, Path, PathBuf};

use rustix::fs::{Mode, OFlags};

pub(crate) const SYSTEM_BINS: [&str; 6] = [
    "/usr/local/sbin",
    "/usr/local/bin",
    "/usr/sbin",
    "/usr/bin",
    "/sbin",
    "/bin",
];
/// The folders of an install beneath its prefix.
pub(crate) const COMMON_FOLDERS: [&str; 5] = ["bin", "lib", "lib64", "libexec", "include"];
const SYSTEM_FOLDERS: [&str; 8] = [
    "/usr",
    "/bin",
    "/sbin",
    "/lib",
    "/lib32",
    "/lib64",
    "/libx32",
    "/etc/alternatives",
];
const NIX_STORE: &str = "/nix/store";
/// The kernel's own limit on the links in one path.
pub(crate) const MAX_LINKS: usize = 40;
const MAX_BYTES: u64 = 16 << 10;

/// Whether every sandbox shows this path.
pub(crate) fn is_system(path: &Path) -> bool {
    SYSTEM_FOLDERS.iter().any(|folder| path.starts_with(folder))
}

/// Whether every sandbox shows the file that this path leads to.
pub(crate) fn leads_into_system(path: &Path) -> bool {
    path.canonicalize().is_ok_and(|real| is_system(&real))
}

/// The program's path in Nix's store, which every sandbox shows, if its folder leads there as a profile's does.
/// Its own link is kept, since its name and folder tell many programs what to do.
pub(crate) fn in_nix_store(program: &Path) -> Option<PathBuf> {
    let store = Path::new(NIX_STORE);
    if !store.exists() {
        return None;
    }
    let folder = program.parent()?.canonicalize().ok()?;
    let name = program.file_name()?;
    folder.starts_with(store).then(|| folder.join(name))
}

pub(crate) fn in_system_bin(program: &Path) -> bool {
    SYSTEM_BINS
        .iter()
        .any(|bin| program.parent() == Some(Path::new(bin)))
}

pub(crate) fn is_executable(path: &Path) -> bool {
    fs::metadata(path).is_ok_and(|meta| meta.is_file() && meta.permissions().mode() & 0o111 != 0)
}

/// Whether `relative` exists under `prefix` with no symlink on the way.
pub(crate) fn has_real_entry(prefix: &Path, relative: &str) -> bool {
    let mut path = prefix.to_owned();
    relative.split('/').all(|part| {
        path.push(part);
        fs::symlink_metadata(&path).is_ok_and(|meta| meta.is_dir() || meta.is_file())
    })
}

/// The last component of a path, or an empty string if that is not UTF-8.
pub(crate) fn name(path: &Path) -> &str {
    path.file_name()
        .and_then(|name| name.to_str())
        .unwrap_or_default()
}

/// The names in a folder that can be read and are UTF-8.
pub(crate) fn names_in(folder: &Path) -> Vec<String> {
    let Ok(entries) = fs::read_dir(folder) else {
        return Vec::new();
    };
    entries
        .filter_map(|entry| entry.ok()?.file_name().into_string().ok())
        .collect()
}

/// The start of a regular file.
pub(crate) fn head(path: &Path) -> Option<Vec<u8>> {
    // Opening a device can have effects, so look first; the flags cover a swap in between.
    if !path.is_file() {
        return None;
    }
    let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
    let file = File::from(rustix::fs::open(path, flags, Mode::empty()).ok()?);
    let mut bytes = Vec::with_capacity(MAX_BYTES as usize);
    file.take(MAX_BYTES).read_to_end(&mut bytes).ok()?;
    Some(bytes)
}

pub(crate) fn text(path: &Path) -> Option<String> {
    head(path).map(|bytes| String::from_utf8_lossy(&bytes).into_owned())
}

/// The value of a `key = value` line, without quotes. Enough for pyvenv.cfg and rustup's TOML.
pub(crate) fn setting<'a>(text: &'a str, key: &str) -> Option<&'a str> {
    let unquoted = |word: &'a str| match word.trim() {
        word if word.starts_with(['"', '\'']) => {
            word[1..].split(&word[..1]).next().unwrap_or_default()
        }
        word => word,
    };
    let mut pairs = text.lines().filter_map(|line| line.split_once('='));
    pairs
        .find(|(name, _)| unquoted(name) == key)
        .map(|(_, value)| unquoted(value))
}

/// The same place without `.` or `..`. Links after the last `..` stay as they are.
pub(crate) fn without_dots(path: &Path) -> Option<PathBuf> {
    let parts: Vec<_> = path.components().collect();
    let Some(last) = parts.iter().rposition(|part| *part == Component::ParentDir) else {
        return Some(parts.iter().collect());
    };
    let mut plain = parts[..=last]
        .iter()
        .collect::<PathBuf>()
        .canonicalize()
        .ok()?;
    plain.extend(&parts[last + 1..]);
    Some(plain)
}

/// The path, then each path that its links lead to. Links among the folders are kept, because the
/// program will go through them too.
pub(crate) fn link_chain(path: &Path) -> Vec<PathBuf> {
    let next = |step: &PathBuf| without_dots(&step.parent()?.join(fs::read_link(step).ok()?));
    std::iter::successors(Some(path.to_owned()), next)
        .take(MAX_LINKS)
        .collect()
}

/// The version manager's folder, if this program is in its `shims`.
pub(crate) fn root_of_shim(program: &Path) -> Option<&Path> {
    let shims = program.parent().filter(|shims| shims.ends_with("shims"))?;
    shims.parent()
}

/// Whether the file is a compiled program, and so not a script that could hold someone's password.
pub(crate) fn is_compiled(program: &Path) -> bool {
    head(program).is_some_and(|start| start.starts_with(b"\x7fELF"))
}

/// The folder above the `bin` that holds this program.
pub(crate) fn prefix_of(program: &Path) -> Option<&Path> {
    program
        .parent()
        .filter(|bin| bin.ends_with("bin"))?
        .parent()
        .filter(|prefix| has_real_entry(prefix, "bin"))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixture::FakeHost;

    #[test]
    fn a_fifo_is_not_waited_for() {
        let host = FakeHost::new();
        rustix::fs::mkfifoat(rustix::fs::CWD, host.at("fifo"), Mode::RWXU).unwrap();
        assert_eq!(text(&host.at("fifo")), None);
    }

    #[test]
    fn a_loop_of_links_ends() {
        let host = FakeHost::new();
        assert_eq!(link_chain(&host.link("a", "a")).len(), MAX_LINKS);
    }

    #[test]
    fn settings_lose_their_quotes_and_comments() {
        let text = "home = /a b\nchannel = \"1.80\" # pinned\n\"/p\" = 'beta'";
        assert_eq!(setting(text, "home"), Some("/a b"));
        assert_eq!(setting(text, "channel"), Some("1.80"));
        assert_eq!(setting(text, "/p"), Some("beta"));
    }
}
