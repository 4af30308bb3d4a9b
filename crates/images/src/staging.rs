//! Folders for work in progress. Each is locked by its worker, so one that is not locked was abandoned.

use std::fs::{File, TryLockError};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::rand::GetRandomFlags;
use shutfast_meter::tree::remove_tree;

use crate::digest::ContentDigest;
use crate::layout::{StoreLayout, entries_of, if_present, make_folders};

/// It is removed when it is dropped.
pub(crate) struct StagingFolder {
    pub path: PathBuf,
    locked: File,
}

impl StagingFolder {
    pub fn new(layout: &StoreLayout) -> io::Result<Self> {
        let mut key = [0; 16];
        rustix::rand::getrandom(&mut key, GetRandomFlags::empty())?;
        Self::for_key(layout, &key)
    }

    /// Waits for whoever has the folder of the same key.
    pub fn for_key(layout: &StoreLayout, key: &[u8]) -> io::Result<Self> {
        let path = layout.staging().join(ContentDigest::of(key).hex());
        loop {
            make_folders(&path)?;
            let Some(locked) = if_present(File::open(&path))? else {
                continue;
            };
            locked.lock()?;
            if !is_still_at(&locked, &path)? {
                continue;
            }
            if entries_of(&path)?.is_empty() {
                return Ok(Self { path, locked });
            }
            remove_tree(&path)?;
        }
    }

    /// One flush of the file system costs less than one for each file.
    pub fn flush(&self) -> io::Result<()> {
        Ok(rustix::fs::syncfs(&self.locked)?)
    }
}

impl Drop for StagingFolder {
    fn drop(&mut self) {
        // The next collection tries again, and reports the error.
        drop(remove_tree(&self.path));
    }
}

fn is_still_at(opened: &File, path: &Path) -> io::Result<bool> {
    let inode = opened.metadata()?.ino();
    Ok(if_present(path.metadata())?.is_some_and(|found| found.ino() == inode))
}

/// Returns `None` if the file is gone, or if another holds a lock on it.
pub(crate) fn lock_if_unused(path: &Path) -> io::Result<Option<File>> {
    let Some(file) = if_present(File::open(path))? else {
        return Ok(None);
    };
    match file.try_lock() {
        Ok(()) => Ok(is_still_at(&file, path)?.then_some(file)),
        Err(TryLockError::WouldBlock) => Ok(None),
        Err(TryLockError::Error(error)) => Err(error),
    }
}

pub(crate) fn remove_abandoned(layout: &StoreLayout) -> io::Result<()> {
    for path in entries_of(&layout.staging())? {
        if let Some(_locked) = lock_if_unused(&path)? {
            remove_tree(&path)?;
        }
    }
    Ok(())
}
