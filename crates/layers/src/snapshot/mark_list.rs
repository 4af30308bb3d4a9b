//! Lists the whiteouts and opaque folders of layers in a plain file, and puts back those that a copy has lost.
//!
//! `cp -r` and `tar` leave out attributes, and `rsync` leaves out whiteouts unless root runs it.

use std::collections::BTreeSet;
use std::ffi::{CString, OsString};
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use rustix::fs::{CWD, Dir, FileType};
use serde::{Deserialize, Serialize};
use shutfast_api::{Code, Error};

use crate::file_copy::copy_metadata;
use crate::job::{Job, JobAccess, run_confined};
use crate::marks::{has_origin, is_opaque, is_whiteout, make_opaque, make_whiteout_in_layer};
use crate::walk::{self, MAX_DEPTH, as_path, kind};

/// A server that is stopping waits for the list.
const LIST_TIMEOUT: Duration = Duration::from_secs(10);

/// The marks of one folder.
#[derive(Serialize, Deserialize)]
pub struct MarkedFolder {
    /// From the top folder.
    path: OsString,
    is_opaque: bool,
    whiteouts: Vec<CString>,
}

/// The confined job that finds marks.
#[derive(Serialize, Deserialize)]
pub struct ListMarks {
    top: OsString,
    layers: Vec<OsString>,
}

impl ListMarks {
    /// Returns the list for [`RestoreMarks`]. `layers` are paths from `top`, each beneath one of its folders.
    pub fn run_confined(top: &Path, layers: Vec<OsString>) -> Result<Vec<u8>, Error> {
        let folders = first_folders(top, layers.iter());
        let access = folders.iter().fold(JobAccess::default(), JobAccess::read);
        let top = top.into();
        let marked = run_confined(&Self { top, layers }, &access)?;
        postcard::to_stdvec(&marked).map_err(|error| failed(io::Error::other(error)))
    }
}

impl Job for ListMarks {
    const NAME: &str = "list-marks";
    type Output = Vec<MarkedFolder>;

    fn run(self) -> Result<Vec<MarkedFolder>, Error> {
        let mut search = MarkSearch {
            found: Vec::new(),
            deadline: Instant::now() + LIST_TIMEOUT,
        };
        for layer in &self.layers {
            let path = Path::new(layer);
            let folder = open_from(self.top.as_ref(), path);
            let searched = folder.and_then(|folder| search.add(folder.as_fd(), path, 0));
            unless_removed(searched).map_err(failed)?;
        }
        Ok(search.found)
    }
}

struct MarkSearch {
    found: Vec<MarkedFolder>,
    deadline: Instant,
}

impl MarkSearch {
    fn add(&mut self, folder: BorrowedFd, path: &Path, depth: usize) -> io::Result<()> {
        if Instant::now() > self.deadline {
            return Err(io::ErrorKind::TimedOut.into());
        }
        let mut whiteouts = Vec::new();
        for entry in Dir::read_from(folder)? {
            let entry = entry?;
            let name = entry.file_name();
            if entry.file_type() == FileType::RegularFile || [c".", c".."].contains(&name) {
                continue;
            }
            match walk::status(folder, name)? {
                Some(status) if is_whiteout(&status) => whiteouts.push(name.to_owned()),
                // No lower layer is deeper than this, so there is nothing there to hide.
                Some(status) if kind(&status).is_dir() && depth < MAX_DEPTH => {
                    let inner = walk::open_folder(folder, name)?;
                    self.add(inner.as_fd(), &path.join(as_path(name)), depth + 1)?;
                }
                _ => {}
            }
        }
        let is_opaque = is_opaque(folder)?;
        if is_opaque || !whiteouts.is_empty() {
            self.found.push(MarkedFolder {
                path: path.into(),
                is_opaque,
                whiteouts,
            });
        }
        Ok(())
    }
}

/// The confined job that makes the marks which are missing, and puts them on the disk.
#[derive(Serialize, Deserialize)]
pub struct RestoreMarks {
    top: OsString,
    marked: Vec<MarkedFolder>,
}

impl RestoreMarks {
    /// No layer may have been written to since `list` was made.
    pub fn run_confined(top: &Path, list: &[u8]) -> Result<(), Error> {
        let marked: Vec<MarkedFolder> =
            postcard::from_bytes(list).map_err(|error| failed(io::Error::other(error)))?;
        if marked.is_empty() {
            return Ok(());
        }
        let folders = first_folders(top, marked.iter().map(|folder| &folder.path));
        let access = folders.iter().fold(JobAccess::default(), JobAccess::write);
        let top = top.into();
        run_confined(&Self { top, marked }, &access)
    }
}

impl Job for RestoreMarks {
    const NAME: &str = "restore-marks";
    type Output = ();

    fn run(self) -> Result<(), Error> {
        for marked in &self.marked {
            let folder = open_from(self.top.as_ref(), marked.path.as_ref());
            unless_removed(folder.and_then(|folder| marked.restore(&folder))).map_err(failed)?;
        }
        Ok(())
    }
}

impl MarkedFolder {
    fn restore(&self, folder: &OwnedFd) -> io::Result<()> {
        let mut is_whole = is_opaque(folder)? == self.is_opaque;
        for name in &self.whiteouts {
            is_whole &= walk::status(folder, name)?.is_some();
        }
        if is_whole && (self.whiteouts.is_empty() || has_origin(folder)) {
            return Ok(());
        }
        let status = rustix::fs::fstat(folder)?;
        walk::unlock(folder)?;
        if self.is_opaque {
            make_opaque(folder)?;
        }
        for name in &self.whiteouts {
            // One that is there may still lack its folder's attribute.
            match make_whiteout_in_layer(folder, name) {
                Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
                made => made?,
            }
        }
        copy_metadata(folder, &status, folder)?;
        Ok(rustix::fs::fsync(folder)?)
    }
}

/// The folders of `top` that hold `paths`. A job gets these, since a mount for each layer would be too many.
fn first_folders<'a>(top: &Path, paths: impl Iterator<Item = &'a OsString>) -> BTreeSet<PathBuf> {
    let names = paths.filter_map(|path| Path::new(path).iter().next());
    names.map(|name| top.join(name)).collect()
}

fn open_from(top: &Path, path: &Path) -> io::Result<OwnedFd> {
    let mut names = path.iter();
    let first = names.next().ok_or(io::ErrorKind::InvalidInput)?;
    walk::open_beneath(walk::open_folder(CWD, top.join(first))?, names.as_path())
}

/// A layer that nothing needs may be removed while the list is made.
fn unless_removed(outcome: io::Result<()>) -> io::Result<()> {
    match outcome {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        outcome => outcome,
    }
}

fn failed(error: io::Error) -> Error {
    Error::new(
        Code::Internal,
        format!("could not go through the marks of deleted files in the layers: {error}"),
        "copy the state folder with `cp -a`, to a file system that has extended attributes",
    )
}
