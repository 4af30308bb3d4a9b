//! Finds the changes that would overwrite or remove something that the host has changed since the start.

use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::io;
use std::path::Path;

use shutfast_layers::walk;

use crate::change::FileChange;
use crate::errors::about;
use crate::side::Side;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum HostState {
    /// The host's file is as it was, so the change can be made.
    Ready,
    /// The host already has what the change would leave.
    Done,
    Conflict,
}

pub(crate) struct ConflictCheck<'a> {
    host: &'a Side<'a>,
    changes: &'a [FileChange],
    by_path: HashMap<&'a OsStr, &'a FileChange>,
    /// An earlier apply was cut short.
    is_resumed: bool,
}

impl<'a> ConflictCheck<'a> {
    pub fn new(host: &'a Side, changes: &'a [FileChange], is_resumed: bool) -> Self {
        Self {
            host,
            changes,
            by_path: changes.iter().map(|it| (&*it.path, it)).collect(),
            is_resumed,
        }
    }

    pub fn change_at(&self, path: &Path) -> Option<&'a FileChange> {
        self.by_path.get(path.as_os_str()).copied()
    }

    /// The paths that have changed on the host.
    pub fn find(&self) -> io::Result<Vec<OsString>> {
        let mut conflicts = Vec::new();
        for change in self.changes {
            match self.state(change)? {
                HostState::Conflict => conflicts.push(change.path.clone()),
                HostState::Ready if change.removes_folder() => {
                    conflicts.extend(about(&change.path, self.left_in(change.path()))?);
                }
                HostState::Ready | HostState::Done => {}
            }
        }
        conflicts.sort();
        Ok(conflicts)
    }

    pub fn state(&self, change: &FileChange) -> io::Result<HostState> {
        let path = change.path();
        let Some(now) = self.host.stamp(path)? else {
            let is_half_swapped = self.is_resumed && change.swaps_folder();
            return Ok(match change.new {
                None => HostState::Done,
                Some(_) if change.old.is_some() && !is_half_swapped => HostState::Conflict,
                Some(_) if self.will_have_parent(change)? => HostState::Ready,
                Some(_) => HostState::Conflict,
            });
        };
        // A folder's mode is set last, so a new one may lack it.
        if now.is_folder() && (change.makes_folder() || change.removes_folder()) {
            return Ok(HostState::Ready);
        }
        if let Some(old) = &change.old
            && (old.stamp.is_same_on_host(&now) || self.host.holds(path, old)?)
        {
            return Ok(HostState::Ready);
        }
        Ok(match &change.new {
            Some(new) if self.host.holds(path, new)? => HostState::Done,
            _ => HostState::Conflict,
        })
    }

    fn will_have_parent(&self, change: &FileChange) -> io::Result<bool> {
        let parent = change.parent();
        if self.change_at(parent).is_some_and(FileChange::makes_folder)
            || self.host.top_of(parent)?.1.as_os_str().is_empty()
        {
            return Ok(true);
        }
        Ok(self.host.stamp(parent)?.is_some_and(|it| it.is_folder()))
    }

    /// What the host has in a folder beyond what the changes remove.
    fn left_in(&self, folder: &Path) -> io::Result<Vec<OsString>> {
        if !self.host.stamp(folder)?.is_some_and(|it| it.is_folder()) {
            return Ok(Vec::new());
        }
        let names = walk::names(self.host.folder(folder)?)?;
        let paths = names.iter().map(|name| folder.join(walk::as_path(name)));
        let left = paths.filter(|path| self.change_at(path).is_none());
        Ok(left.map(Into::into).collect())
    }
}
