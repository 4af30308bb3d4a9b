//! Moves what a run planted out of the way, into a folder that git ignores. Nothing is deleted.

use std::ffi::OsStr;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use rustix::io::Errno;
use shutfast_api::SetAside;

use crate::files::{self, UnlockedFolders};
use crate::scope::Scope;
use crate::secrets;

const FOLDER_PREFIX: &str = ".shutfast-set-aside-";
const MAX_NAME_CHARS: usize = 50;

pub(crate) struct Quarantine<'a> {
    pub scope: &'a Scope,
    pub unlocked: UnlockedFolders,
    /// What the sandbox was not to see, which no later one may see either.
    hidden: &'a [PathBuf],
    /// Each has a random name, so that no workload can have prepared it.
    folders: Vec<PathBuf>,
    pub undone: Vec<SetAside>,
}

impl<'a> Quarantine<'a> {
    pub fn new(scope: &'a Scope, hidden: &'a [PathBuf]) -> Self {
        Self {
            scope,
            hidden,
            unlocked: UnlockedFolders::default(),
            folders: Vec::new(),
            undone: Vec::new(),
        }
    }

    /// Moves a file or folder out of the way, and returns where it went.
    pub fn set_aside(&mut self, path: &Path) -> io::Result<PathBuf> {
        let parent = path.parent().ok_or(io::ErrorKind::InvalidInput)?;
        let root = self
            .scope
            .writable_root(path)
            .ok_or(io::ErrorKind::InvalidInput)?;
        self.unlocked.allow_changes(parent)?;
        // Moving a folder rewrites its `..`.
        self.unlocked.allow_changes(path)?;
        let moved_to = match self.move_beneath(&root.path, path) {
            // It is on another file system than the top of the grant.
            Err(error) if Errno::from_io_error(&error) == Some(Errno::XDEV) => {
                self.move_beneath(parent, path)?
            }
            moved => moved?,
        };
        self.note(path, Some(&moved_to));
        Ok(moved_to)
    }

    /// Records that a path was put back, with nothing to set aside.
    pub fn note_restored(&mut self, path: &Path) {
        self.note(path, None);
    }

    fn note(&mut self, path: &Path, moved_to: Option<&Path>) {
        let text = |path: &Path| path.to_string_lossy().into_owned();
        self.undone.push(SetAside {
            path: text(path),
            moved_to: moved_to.map(text),
        });
    }

    fn move_beneath(&mut self, top: &Path, path: &Path) -> io::Result<PathBuf> {
        let (from, name) = files::open_parent(path)?;
        let is_related = |hidden: &PathBuf| hidden.starts_with(path) || path.starts_with(hidden);
        let is_secret = self.hidden.iter().any(is_related) || secrets::holds_secret(path)?;
        let new_name = inert_name(name, self.undone.len() + 1, is_secret);
        let place = match self.folder_in(top) {
            Ok(folder) => folder.join(new_name),
            // A workload can use up a quota, and a rename needs none.
            Err(_) => top.join(format!(
                "{FOLDER_PREFIX}{}-{new_name}",
                files::random_name()?
            )),
        };
        let (to, new_name) = files::open_parent(&place)?;
        rustix::fs::renameat(from, name, to, new_name)?;
        Ok(place)
    }

    fn folder_in(&mut self, top: &Path) -> io::Result<PathBuf> {
        if let Some(folder) = self
            .folders
            .iter()
            .find(|folder| folder.parent() == Some(top))
        {
            return Ok(folder.clone());
        }
        let owner = files::status(top)?.ok_or(io::ErrorKind::NotFound)?;
        let folder = top.join(format!("{FOLDER_PREFIX}{}", &files::random_name()?[..10]));
        self.unlocked.allow_changes(top)?;
        files::create_folder(&folder)?;
        let ignore = folder.join(".gitignore");
        files::create(&ignore)?.write_all(b"*\n")?;
        files::set_owner(&ignore, &owner)?;
        files::set_owner(&folder, &owner)?;
        self.folders.push(folder.clone());
        Ok(folder)
    }
}

/// A name that no program looks for, such as `1-pre-commit.set-aside`. A rule hides one that ends in `-secret`.
fn inert_name(name: &OsStr, number: usize, is_secret: bool) -> String {
    let start: String = name
        .to_string_lossy()
        .chars()
        .take(MAX_NAME_CHARS)
        .collect();
    format!(
        "{number}-{start}.set-aside{}",
        if is_secret { "-secret" } else { "" }
    )
}
