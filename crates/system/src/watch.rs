//! The host paths that something was made from, so that a launch can tell cheaply whether it is out of date.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs::{self, Metadata};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use serde::{Deserialize, Serialize};

/// The device, inode and change time of a path.
type PathState = (u64, u64, i64, i64);

/// A path at which there is nothing has no state.
#[derive(Default, Serialize, Deserialize)]
pub struct WatchList(BTreeMap<OsString, Option<PathState>>);

impl WatchList {
    /// Call this before reading the path, so that a change during the read is noticed.
    pub fn add(&mut self, path: impl AsRef<Path>) {
        let path = path.as_ref();
        self.0.entry(path.into()).or_insert_with(|| state(path));
    }

    /// For a path that has just been listed, and not yet read.
    pub fn add_listed(&mut self, path: &Path, metadata: &Metadata) {
        self.0
            .entry(path.into())
            .or_insert(Some(state_of(metadata)));
    }

    pub fn is_unchanged(&self) -> bool {
        let mut watched = self.0.iter();
        watched.all(|(path, before)| state(Path::new(path)) == *before)
    }
}

fn state(path: &Path) -> Option<PathState> {
    fs::symlink_metadata(path).ok().as_ref().map(state_of)
}

fn state_of(found: &Metadata) -> PathState {
    (found.dev(), found.ino(), found.ctime(), found.ctime_nsec())
}
