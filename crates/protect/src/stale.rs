//! Finds protected files that git meant to update during a run, as in a switch of branch, and could not.
//!
//! Left unnoticed, such a file looks like the user's own edit, and the next `git commit -a` would commit it.

use std::io;
use std::path::{Path, PathBuf};

use crate::baseline::Baseline;
use crate::errors::unless_unreadable;
use crate::files::{self, InodeKind};
use crate::git::Repository;
use crate::inventory::PathRole;

const MAX_FILE_BYTES: u64 = 16 << 20;

pub(crate) fn find(baseline: &Baseline) -> io::Result<Vec<PathBuf>> {
    let mut stale = Vec::new();
    for root in baseline.scope.roots().filter(|root| root.writable) {
        let entries = baseline
            .entries
            .iter()
            .filter(|entry| entry.role == PathRole::Program);
        let paths: Vec<&Path> = entries
            .map(|entry| &*entry.path)
            .filter(|path| path.starts_with(&root.path))
            .collect();
        if paths.is_empty() {
            continue;
        }
        // git cannot have updated a file in a repository that it could not read.
        let Some(repository) = unless_unreadable(Repository::of(&root.path))?.flatten() else {
            continue;
        };
        let index = files::status(&repository.git_folder.join("index"))?;
        if index.is_none_or(|index| index.version().changed < baseline.taken) {
            continue;
        }
        for (path, tracked) in repository.tracked(&paths)? {
            // git records no time for a file that it failed to write.
            let was_written = tracked.modified_seconds == 0
                || u64::from(tracked.modified_seconds) >= baseline.taken.as_secs();
            if was_written && !tracked.is_skipped && files::kind(&path)? != Some(InodeKind::Link) {
                let content = files::read_if_readable(&path, MAX_FILE_BYTES)?;
                if !content.is_some_and(|content| tracked.has_content(&content)) {
                    stale.push(path);
                }
            }
        }
    }
    Ok(stale)
}
