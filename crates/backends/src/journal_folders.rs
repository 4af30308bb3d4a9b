//! Finds the files that a run has written beside a SQLite database that is granted alone.
//!
//! That folder is the sandbox's own, and must take writes for the journal. So any other file there would be lost
//! with no error.

use std::collections::BTreeSet;
use std::ffi::{CString, OsStr};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, Dir};
use shutfast_launcher::ResolvedGrants;
use shutfast_policy::Policy;

use crate::leading_folders::journal_folders;

/// No more of a folder's entries are looked at.
const MAX_ENTRIES: usize = 1000;

pub(crate) struct JournalFolder {
    /// As the workload knows it.
    path: PathBuf,
    listing: Dir,
    /// What was there from the start, or has been reported.
    known: BTreeSet<CString>,
}

impl JournalFolder {
    /// For a sandbox in which no workload has run yet. `open` opens one of its folders, if that is its own.
    pub fn all(
        policy: &Policy,
        grants: &ResolvedGrants,
        open: impl Fn(&Path) -> io::Result<Option<OwnedFd>>,
    ) -> io::Result<Vec<Self>> {
        let mut all = Vec::new();
        for path in journal_folders(policy, grants) {
            let Some(opened) = open(&path)? else { continue };
            let mut folder = Self {
                path,
                listing: Dir::new(opened)?,
                known: BTreeSet::new(),
            };
            folder.new_files()?;
            all.push(folder);
        }
        Ok(all)
    }

    /// The files that have appeared since the last call. A journal counts only if it holds something.
    pub fn new_files(&mut self) -> io::Result<Vec<PathBuf>> {
        self.listing.rewind();
        let entries: Result<Vec<_>, _> = self.listing.by_ref().take(MAX_ENTRIES).collect();
        let mut found = Vec::new();
        for entry in entries? {
            let name = entry.file_name();
            let is_idle_journal = || {
                let status =
                    rustix::fs::statat(self.listing.fd()?, name, AtFlags::SYMLINK_NOFOLLOW);
                status.map(|status| status.st_size == 0)
            };
            let bytes = name.to_bytes();
            let is_journal = bytes.ends_with(b"-wal") || bytes.ends_with(b"-journal");
            // A journal that cannot be inspected has just been removed.
            if bytes.ends_with(b"-shm") || is_journal && is_idle_journal().unwrap_or(true) {
                continue;
            }
            if self.known.len() < MAX_ENTRIES && self.known.insert(name.into()) {
                found.push(self.path.join(OsStr::from_bytes(bytes)));
            }
        }
        Ok(found)
    }
}
