//! Says, from the files as an apply would leave them, what git must never be given on the host.
//!
//! These are the checks that the undo makes of a repository after a run, made before anything is in place.

use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use rustix::fs::FileType;

use crate::git::config::{self, GitConfig, GitSetting};
use crate::git::harmless::{self, ConfigLocation};
use crate::git::parent;
use crate::inventory::{self, COMMON_FOLDER_OF_WORKTREE, PathRole};
use crate::rules::{self, GIT_HEAD, GIT_POINTER};
use crate::screen::ChangeScreen;

const MAX_POINTER_BYTES: u64 = 4096;
/// Making one of these can turn a folder into a repository.
const REPOSITORY_MARKS: [&str; 5] = [GIT_HEAD, "commondir", "objects", "refs", "worktrees"];

/// The folders under review as they would be after an apply. No link is followed.
pub trait AppliedTree {
    fn kind(&self, path: &Path) -> io::Result<Option<FileType>>;
    /// `None` unless it is a readable file of at most `max_bytes`.
    fn read(&self, path: &Path, max_bytes: u64) -> io::Result<Option<Vec<u8>>>;
    /// The paths in a folder.
    fn children(&self, folder: &Path) -> io::Result<Vec<PathBuf>>;
    fn is_changed(&self, path: &Path) -> bool;
    fn is_added(&self, path: &Path) -> bool;
}

/// A change that must not be applied as it is.
pub struct UnsafeChange {
    pub path: PathBuf,
    /// For a config, its harmless settings alone, since a repository needs a config.
    pub substitute: Option<Vec<u8>>,
}

impl UnsafeChange {
    fn whole(path: PathBuf) -> Self {
        Self {
            path,
            substitute: None,
        }
    }
}

pub struct RepositoryScreen<'a, T> {
    pub screen: &'a ChangeScreen,
    pub tree: &'a T,
}

impl<T: AppliedTree> RepositoryScreen<'_, T> {
    /// Call for each path that is changed, or that has a change beneath it.
    pub fn check(&self, path: &Path) -> io::Result<Vec<UnsafeChange>> {
        let kind = self.tree.kind(path)?;
        if kind == Some(FileType::Directory) {
            return self.check_folder(path);
        }
        if kind.is_some() && is_named_git(path) && !self.is_harmless_pointer(path)? {
            return Ok(vec![UnsafeChange::whole(path.into())]);
        }
        Ok(Vec::new())
    }

    fn check_folder(&self, folder: &Path) -> io::Result<Vec<UnsafeChange>> {
        let mut found = self.user_hooks(folder)?;
        if self.is_git_folder(folder)? {
            found.extend(self.unsafe_config(folder.join("config"))?);
            found.extend(self.unsafe_config(folder.join("config.worktree"))?);
            found.extend(self.unsafe_common_folder(folder)?);
            found.extend(self.hooks(folder.join("hooks"), PathRole::GitHooks)?);
        }
        found.retain(|it| {
            self.screen.scope.needs_protection(&it.path) && !self.screen.holds(&it.path)
        });
        // Such a file is already on the host, and is harmless only while there is no repository around it.
        if found.iter().any(|it| !self.tree.is_changed(&it.path)) {
            let marks = REPOSITORY_MARKS.iter().chain(&[GIT_POINTER]);
            let added = marks
                .map(|name| folder.join(name))
                .filter(|path| self.tree.is_added(path));
            found.extend(added.map(UnsafeChange::whole));
        }
        Ok(found)
    }

    fn has(&self, folder: &Path, name: &str) -> io::Result<bool> {
        Ok(self.tree.kind(&folder.join(name))?.is_some())
    }

    /// Whether git could take the folder for a repository, or for the common folder of a worktree.
    fn is_git_folder(&self, folder: &Path) -> io::Result<bool> {
        let has = |name| self.has(folder, name);
        let has_store = has("objects")? && has("refs")?;
        Ok(is_named_git(folder)
            || (has_store && has("worktrees")?)
            || ((has_store || has("commondir")?) && has(GIT_HEAD)?))
    }

    fn unsafe_config(&self, path: PathBuf) -> io::Result<Option<UnsafeChange>> {
        let (Some(_), Some(root)) = (self.tree.kind(&path)?, self.screen.root_of(&path)) else {
            return Ok(None);
        };
        let Some(text) = self.tree.read(&path, config::MAX_BYTES)? else {
            return Ok(Some(UnsafeChange::whole(path)));
        };
        let git_folder = parent(&path);
        let config = GitConfig::parse(&text);
        let mut kept = Vec::new();
        for setting in &config.settings {
            if self.is_harmless(setting, ConfigLocation { git_folder, root })? {
                kept.push(setting);
            }
        }
        if kept.len() == config.settings.len() && !config.is_malformed {
            return Ok(None);
        }
        let substitute = Some(config::write(kept));
        Ok(Some(UnsafeChange { path, substitute }))
    }

    fn is_harmless(&self, setting: &GitSetting, location: ConfigLocation) -> io::Result<bool> {
        // It may name a folder that the host does not have yet.
        if setting.is("core.worktree") && setting.subsection.is_none() {
            let target = self.resolve(location.git_folder, setting.text())?;
            return Ok(target.is_some_and(|target| target.starts_with(location.root)));
        }
        Ok(harmless::is_harmless(setting, location))
    }

    fn unsafe_common_folder(&self, folder: &Path) -> io::Result<Option<UnsafeChange>> {
        let path = folder.join("commondir");
        let text = self.tree.read(&path, MAX_POINTER_BYTES)?;
        let is_usual = parent(folder).ends_with("worktrees")
            && text.as_deref() == Some(COMMON_FOLDER_OF_WORKTREE);
        let is_unsafe = !is_usual && self.tree.kind(&path)?.is_some();
        Ok(is_unsafe.then(|| UnsafeChange::whole(path)))
    }

    /// What the user's own `core.hooksPath` would have git run in this folder.
    fn user_hooks(&self, folder: &Path) -> io::Result<Vec<UnsafeChange>> {
        let mut found = Vec::new();
        for relative in &self.screen.user_hook_folders {
            if self.has(folder, GIT_POINTER)? {
                let path = PathBuf::from_iter(&folder.join(relative));
                found.extend(self.hooks(path, PathRole::GitHooksPath)?);
            }
        }
        Ok(found)
    }

    fn hooks(&self, folder: PathBuf, role: PathRole) -> io::Result<Vec<UnsafeChange>> {
        match self.tree.kind(&folder)? {
            Some(FileType::Symlink) => return Ok(vec![UnsafeChange::whole(folder)]),
            Some(FileType::Directory) if !self.screen.scope.is_named_writable(&folder) => {}
            _ => return Ok(Vec::new()),
        }
        let mut found = Vec::new();
        for path in self.tree.children(&folder)? {
            let is_folder = self.tree.kind(&path)? == Some(FileType::Directory);
            if inventory::is_hook(role, path.file_name().unwrap_or_default(), is_folder) {
                found.push(UnsafeChange::whole(path));
            }
        }
        Ok(found)
    }

    /// Whether a `.git` file names no repository, or one under review, where that is checked too.
    fn is_harmless_pointer(&self, pointer: &Path) -> io::Result<bool> {
        if !self.screen.scope.needs_protection(pointer) {
            return Ok(true);
        }
        let Some(text) = self.tree.read(pointer, MAX_POINTER_BYTES)? else {
            return Ok(false);
        };
        let Some(mut target) = text.strip_prefix(b"gitdir: ") else {
            return Ok(true);
        };
        while let [rest @ .., b'\n' | b'\r'] = target {
            target = rest;
        }
        let target = self.resolve(parent(pointer), OsStr::from_bytes(target))?;
        Ok(target.is_some())
    }

    /// The folder under review that `path` names from `start`. `None` if it names none, or leads through a link.
    fn resolve(&self, start: &Path, path: &OsStr) -> io::Result<Option<PathBuf>> {
        if path.as_bytes().contains(&0) {
            return Ok(None);
        }
        let mut place = start.to_owned();
        for component in Path::new(path).components() {
            if component == Component::ParentDir {
                place.pop();
                continue;
            }
            place.push(component);
            let is_folder = match self.screen.root_of(&place) {
                Some(_) => self.tree.kind(&place)? == Some(FileType::Directory),
                // A grant's path is real, so no folder above one is a link.
                None => self.screen.scope.has_grant_in(&place),
            };
            if !is_folder {
                return Ok(None);
            }
        }
        Ok(self.screen.root_of(&place).is_some().then_some(place))
    }
}

fn is_named_git(path: &Path) -> bool {
    rules::name_matches(GIT_POINTER, path.file_name().unwrap_or_default())
}
