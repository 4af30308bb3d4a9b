//! Finds git's repositories as git does, by reading files.

use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use super::config::{self, GitConfig};
use super::index::{self, IndexEntry};
use crate::errors::{DeferredError, unless_unreadable};
use crate::files;
use crate::rules::{self, GIT_HEAD, GIT_POINTER};
use crate::scan::ScanResult;
use crate::scope::Scope;

/// The limit for a file that holds one path. It is the limit that git has for a `.git` file.
const MAX_POINTER_BYTES: u64 = 1 << 20;

/// All paths are real.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Repository {
    pub git_folder: PathBuf,
    /// Where the config and the hooks are. It differs from `git_folder` for a linked worktree.
    pub common_folder: PathBuf,
    pub work_tree: Option<PathBuf>,
}

impl Repository {
    fn at(git_folder: PathBuf, work_tree: Option<&Path>, errors: &mut DeferredError) -> Self {
        let named = errors.or_default(path_in(&git_folder.join("commondir"), b""));
        let common_folder = named
            .and_then(|path| real(&path))
            .unwrap_or_else(|| git_folder.clone());
        Self {
            git_folder,
            common_folder,
            work_tree: work_tree.map(Path::to_owned),
        }
    }

    /// The repository of the `.git` folder, file or link in `work_tree`.
    pub fn of(work_tree: &Path) -> io::Result<Option<Self>> {
        let mut errors = DeferredError::default();
        let repository = Self::of_deferring(work_tree, &mut errors);
        errors.into_result()?;
        Ok(repository)
    }

    fn of_deferring(work_tree: &Path, errors: &mut DeferredError) -> Option<Self> {
        let pointer = work_tree.join(GIT_POINTER);
        let target = errors
            .or_default(gitfile_target(&pointer))
            .unwrap_or(pointer);
        let git_folder = real(&target).filter(|folder| folder.is_dir())?;
        Some(Self::at(git_folder, Some(work_tree), errors))
    }

    /// The repository that git would use in `folder`.
    pub fn around(folder: &Path) -> io::Result<Option<Self>> {
        for ancestor in folder.ancestors() {
            if let Some(repository) = Self::of(ancestor)? {
                return Ok(Some(repository));
            }
        }
        Ok(None)
    }

    pub fn config(&self) -> io::Result<GitConfig> {
        read_config(&self.common_folder.join("config"))
    }

    /// The files that the index lists at or beneath these paths.
    ///
    /// An unreadable index or config lists none. That hides no less, since only a tracked file can be excepted.
    pub fn tracked(&self, paths: &[&Path]) -> io::Result<Vec<(PathBuf, IndexEntry)>> {
        let Some(work_tree) = &self.work_tree else {
            return Ok(Vec::new());
        };
        // A path outside the work tree is not tracked.
        let relative = paths
            .iter()
            .filter_map(|path| path.strip_prefix(work_tree).ok());
        let prefixes: Vec<_> = relative.map(|path| path.as_os_str().as_bytes()).collect();
        let is_wanted = |name: &[u8]| {
            prefixes
                .iter()
                .any(|prefix| matches!(name.strip_prefix(*prefix), Some([] | [b'/', ..])))
        };
        let Some(config) = unless_unreadable(self.config())? else {
            return Ok(Vec::new());
        };
        let object_format = config.last("extensions.objectformat");
        let is_sha256 = object_format.is_some_and(|name| name == "sha256");
        let bytes = files::read_if_readable(&self.git_folder.join("index"), index::MAX_BYTES)?;
        // git cannot use an index that is missing or damaged, so then it tracks nothing.
        let Some(entries) = bytes.and_then(|bytes| index::tracked(&bytes, is_sha256, is_wanted))
        else {
            return Ok(Vec::new());
        };
        Ok(entries
            .into_iter()
            .map(|(name, entry)| (work_tree.join(OsStr::from_bytes(&name)), entry))
            .collect())
    }

    /// The repository that a sandbox's git would use for `path`.
    pub fn visible_at(path: &Path, scope: &Scope) -> io::Result<Option<Self>> {
        Ok(Self::around(parent(path))?
            .filter(|repository| scope.is_visible(&repository.git_folder)))
    }

    /// Whether the repository lists this work tree as its own. A workload can write a `.git` file that names
    /// any repository on the host, but it cannot add itself to that list.
    pub fn points_back(&self) -> io::Result<bool> {
        let Some(work_tree) = &self.work_tree else {
            return Ok(false);
        };
        if self.git_folder != self.common_folder {
            let is_listed = self.git_folder.parent() == Some(&self.common_folder.join("worktrees"));
            let pointer = worktree_pointer(&self.git_folder)?;
            return Ok(
                is_listed && pointer.is_some_and(|pointer| pointer == work_tree.join(GIT_POINTER))
            );
        }
        let config = self.config()?;
        let named = config
            .last("core.worktree")
            .and_then(|path| real(&self.git_folder.join(path)));
        Ok(named.as_ref() == Some(work_tree))
    }
}

/// Every repository in the writable folders, and those around them.
pub(crate) fn repositories(
    scope: &Scope,
    found: &ScanResult,
    errors: &mut DeferredError,
) -> Vec<Repository> {
    let mut all = Vec::new();
    for root in scope.roots().filter(|root| root.writable) {
        let mut above = root.path.ancestors().skip(1);
        if let Some(repository) = above.find_map(|folder| Repository::of_deferring(folder, errors))
        {
            all.push(repository);
        }
    }
    for pointer in entries_named(GIT_POINTER, scope, found) {
        if let Some(repository) = Repository::of_deferring(parent(pointer), errors) {
            all.push(repository);
        }
    }
    for head in entries_named(GIT_HEAD, scope, found) {
        let folder = parent(head);
        if is_git_folder(folder) && !all.iter().any(|known| known.git_folder == folder) {
            all.push(Repository::at(folder.to_owned(), None, errors));
        }
    }
    all.sort();
    all.dedup();
    all
}

pub(crate) fn entries_named<'a>(
    name: &'a str,
    scope: &'a Scope,
    found: &'a ScanResult,
) -> impl Iterator<Item = &'a Path> {
    let paths = found.entries.iter().map(|entry| &*entry.path);
    paths.filter(move |path| {
        rules::name_matches(name, path.file_name().unwrap_or_default())
            && scope.needs_protection(path)
    })
}

/// Whether git would take a folder that has a `HEAD` for a repository, whatever its name.
pub(crate) fn is_git_folder(folder: &Path) -> bool {
    let has = |name| folder.join(name).symlink_metadata().is_ok();
    has("commondir") || (has("objects") && has("refs"))
}

/// The path that a `.git` file names, not yet resolved.
pub(crate) fn gitfile_target(pointer: &Path) -> io::Result<Option<PathBuf>> {
    path_in(pointer, b"gitdir: ")
}

/// The `.git` file of the linked worktree that `git_folder` belongs to, if that worktree exists.
pub(crate) fn worktree_pointer(git_folder: &Path) -> io::Result<Option<PathBuf>> {
    let Some(pointer) = path_in(&git_folder.join("gitdir"), b"")?.and_then(|path| real(&path))
    else {
        return Ok(None);
    };
    let target = gitfile_target(&pointer)?.and_then(|path| real(&path));
    Ok(
        (pointer.ends_with(GIT_POINTER) && target.as_deref() == Some(git_folder))
            .then_some(pointer),
    )
}

/// The path that a file holds after `prefix`. A relative one starts from the file's folder.
fn path_in(file: &Path, prefix: &[u8]) -> io::Result<Option<PathBuf>> {
    let Some(text) = read_through_links(file, MAX_POINTER_BYTES)? else {
        return Ok(None);
    };
    let Some(mut path) = text.strip_prefix(prefix) else {
        return Ok(None);
    };
    while let [rest @ .., b'\n' | b'\r'] = path {
        path = rest;
    }
    let path = path.split(|byte| *byte == 0).next().unwrap_or(path);
    Ok(Some(parent(file).join(OsStr::from_bytes(path))))
}

/// Reads a config file. A missing file reads as an empty one, and an unreadable one is an error.
pub(crate) fn read_config(path: &Path) -> io::Result<GitConfig> {
    Ok(read_through_links(path, config::MAX_BYTES)?
        .map(|bytes| GitConfig::parse(&bytes))
        .unwrap_or_default())
}

fn read_through_links(path: &Path, max_bytes: u64) -> io::Result<Option<Vec<u8>>> {
    if !path.is_file() {
        return Ok(None);
    }
    match real(path) {
        Some(real) => files::read(&real, max_bytes),
        None => Ok(None),
    }
}

/// `None` if the path leads nowhere, in which case git cannot use it either.
fn real(path: &Path) -> Option<PathBuf> {
    path.canonicalize().ok()
}

pub(crate) fn parent(path: &Path) -> &Path {
    path.parent().unwrap_or(path)
}
