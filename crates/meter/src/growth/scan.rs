//! A walk through the writable grants that can be paused. It changes nothing and follows no link.

use std::ffi::CStr;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Instant;

use rustix::fs::{AtFlags, Dir, FileType, Mode, OFlags, Statx, StatxFlags};

use super::ledger::{Ledger, change_time};
use super::timeline::Timeline;

/// The walk holds a descriptor for each level.
const MAX_DEPTH: usize = 128;
const WANTED: StatxFlags = StatxFlags::BASIC_STATS.union(StatxFlags::BTIME);

pub(super) struct Scan {
    pub ledger: Ledger,
    /// A folder that the sandbox changed is locked or nested too deep, so it could hold any amount.
    pub met_unreadable_folder: bool,
    next_grant: usize,
    stack: Vec<OpenFolder>,
}

struct OpenFolder {
    entries: Dir,
    is_changed: bool,
}

/// What a scan reads but does not change.
pub(super) struct ScanInputs<'a> {
    pub grants: &'a [OwnedFd],
    pub previous: &'a Ledger,
    pub timeline: &'a Timeline,
}

impl Scan {
    pub fn new(ledger: Ledger) -> Self {
        Self {
            ledger,
            met_unreadable_folder: false,
            next_grant: 0,
            stack: Vec::new(),
        }
    }

    /// Returns true when the walk is complete, and false if the deadline came first.
    pub fn advance(&mut self, inputs: &ScanInputs, deadline: Option<Instant>) -> io::Result<bool> {
        while deadline.is_none_or(|deadline| Instant::now() < deadline) {
            if let Some(folder) = self.stack.pop() {
                self.visit_next_entry(folder, inputs)?;
            } else if let Some(grant) = inputs.grants.get(self.next_grant) {
                self.next_grant += 1;
                let inner = self.visit(grant.as_fd(), c"", true, inputs)?;
                if let Some(inner) = inner {
                    self.stack.push(inner);
                }
            } else {
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn visit_next_entry(&mut self, mut folder: OpenFolder, inputs: &ScanInputs) -> io::Result<()> {
        let entry = match folder.entries.read() {
            None => return Ok(()),
            Some(Err(errno)) => return self.skip(errno.into(), folder.is_changed),
            Some(Ok(entry)) => entry,
        };
        let name = entry.file_name();
        let mut inner = None;
        if name != c"." && name != c".." {
            inner = self.visit(folder.entries.fd()?, name, folder.is_changed, inputs)?;
        }
        self.stack.push(folder);
        if let Some(inner) = inner {
            self.stack.push(inner);
        }
        Ok(())
    }

    /// Records one file, and opens it if it is a folder. An empty name stands for `parent` itself.
    fn visit(
        &mut self,
        parent: BorrowedFd,
        name: &CStr,
        is_parent_changed: bool,
        inputs: &ScanInputs,
    ) -> io::Result<Option<OpenFolder>> {
        let flags = AtFlags::SYMLINK_NOFOLLOW | AtFlags::NO_AUTOMOUNT | AtFlags::EMPTY_PATH;
        let file: Statx = match rustix::fs::statx(parent, name, flags, WANTED) {
            Ok(file) => file,
            Err(errno) => {
                self.skip(errno.into(), is_parent_changed)?;
                return Ok(None);
            }
        };
        self.ledger.record(&file, inputs.previous, inputs.timeline);
        if !FileType::from_raw_mode(file.stx_mode.into()).is_dir() {
            return Ok(None);
        }
        if self.stack.len() >= MAX_DEPTH {
            self.met_unreadable_folder = true;
            return Ok(None);
        }
        let is_changed = inputs.timeline.was_active_at(change_time(&file));
        let name = if name.is_empty() { c"." } else { name };
        let flags = OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        match rustix::fs::openat(parent, name, flags, Mode::empty()) {
            Ok(handle) => Ok(Some(OpenFolder {
                entries: Dir::new(handle)?,
                is_changed,
            })),
            Err(errno) => {
                self.skip(errno.into(), is_changed)?;
                Ok(None)
            }
        }
    }

    fn skip(&mut self, error: io::Error, is_folder_changed: bool) -> io::Result<()> {
        if !is_out_of_reach(&error) {
            return Err(error);
        }
        self.met_unreadable_folder |=
            is_folder_changed && error.kind() == io::ErrorKind::PermissionDenied;
        Ok(())
    }
}

/// The file has gone, has been replaced, is locked, or is on a file system that has lost its server.
pub(super) fn is_out_of_reach(error: &io::Error) -> bool {
    use libc::{EACCES, ELOOP, ENOENT, ENOTCONN, ENOTDIR, EPERM, ESTALE};
    matches!(
        error.raw_os_error(),
        Some(ENOENT | ENOTDIR | ELOOP | EACCES | EPERM | ENOTCONN | ESTALE)
    )
}
