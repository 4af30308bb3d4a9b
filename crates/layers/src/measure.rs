//! Counts what layers hold, as the disk limit counts it.

use std::collections::BTreeSet;
use std::ffi::CStr;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;

use rustix::fs::{CWD, Stat};

use crate::marks::{is_opaque, is_whiteout};
use crate::walk::{self, kind};

/// Every file counts as at least this much, so that empty files are bounded too.
pub const MIN_FILE_BYTES: u64 = 4096;

/// The names of one file share its blocks.
pub(crate) fn counted_bytes(status: &Stat) -> u64 {
    let mut bytes = status.st_blocks as u64 * 512;
    if !kind(status).is_dir() {
        bytes /= names_of(status).max(1);
    }
    bytes.max(MIN_FILE_BYTES)
}

/// The field is narrower on some architectures.
fn names_of(status: &Stat) -> u64 {
    status.st_nlink as _
}

pub(crate) fn stored_bytes(layer: impl AsFd) -> io::Result<u64> {
    let mut bytes = 0;
    walk::walk(layer, &mut |entry| {
        bytes += counted_bytes(entry.status);
        Ok(true)
    })?;
    Ok(bytes)
}

/// How much less shows once `layer` is on top of `lower` than the two hold apart: what it replaces or hides, and its
/// own whiteouts. The topmost of `lower` is first. Of those layers, only what is hidden is walked.
pub fn hidden_bytes(layer: &Path, lower: &[impl AsRef<Path>]) -> io::Result<u64> {
    let open = |path: &Path| walk::open_folder(CWD, path);
    let lower = lower.iter().map(|path| open(path.as_ref()));
    MergedFolder(lower.collect::<io::Result<_>>()?).hidden_by(open(layer)?.as_fd(), 0)
}

/// The folders that overlayfs shows as one, topmost first.
struct MergedFolder(Vec<OwnedFd>);

impl MergedFolder {
    fn hidden_by(&self, upper: BorrowedFd, depth: usize) -> io::Result<u64> {
        if self.0.is_empty() {
            return Ok(0);
        }
        walk::check_depth(depth)?;
        let mut bytes = 0;
        for name in walk::names(upper)? {
            let Some(above) = walk::status(upper, &name)? else {
                continue;
            };
            if is_whiteout(&above) {
                bytes += counted_bytes(&above);
            }
            let Some(below) = self.status(&name)? else {
                continue;
            };
            bytes += counted_bytes(&below);
            if !kind(&below).is_dir() {
                continue;
            }
            let inner = self.open(&name)?;
            let mut merged = None;
            if kind(&above).is_dir() {
                merged = Some(walk::open_folder(upper, &name)?);
            }
            bytes += match merged {
                Some(folder) if !is_opaque(&folder)? => {
                    inner.hidden_by(folder.as_fd(), depth + 1)?
                }
                _ => inner.visible_bytes(depth + 1)?,
            };
        }
        Ok(bytes)
    }

    fn visible_bytes(&self, depth: usize) -> io::Result<u64> {
        walk::check_depth(depth)?;
        let mut names = BTreeSet::new();
        for folder in &self.0 {
            names.extend(walk::names(folder)?);
        }
        let mut bytes = 0;
        for name in names {
            let Some(status) = self.status(&name)? else {
                continue;
            };
            bytes += counted_bytes(&status);
            if kind(&status).is_dir() {
                bytes += self.open(&name)?.visible_bytes(depth + 1)?;
            }
        }
        Ok(bytes)
    }

    fn status(&self, name: &CStr) -> io::Result<Option<Stat>> {
        for folder in &self.0 {
            if let Some(status) = walk::status(folder, name)? {
                return Ok(Some(status).filter(|status| !is_whiteout(status)));
            }
        }
        Ok(None)
    }

    fn open(&self, name: &CStr) -> io::Result<Self> {
        let mut folders = Vec::new();
        for parent in &self.0 {
            match walk::status(parent, name)? {
                None => continue,
                Some(status) if !kind(&status).is_dir() => break,
                Some(_) => {}
            }
            let folder = walk::open_folder(parent, name)?;
            let hides_lower = is_opaque(&folder)?;
            folders.push(folder);
            if hides_lower {
                break;
            }
        }
        Ok(Self(folders))
    }
}
