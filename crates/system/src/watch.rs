//! The host paths that a copy was made from, so that a launch can tell cheaply whether it is out of date.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use serde::{Deserialize, Serialize};

/// The device, inode and change time of a path. `None` if there is nothing at that path.
type PathState = Option<(u64, u64, i64, i64)>;

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct WatchList(BTreeMap<OsString, PathState>);

impl WatchList {
    /// Call this before reading the path, so that a change during the read is noticed.
    pub fn add(&mut self, path: impl AsRef<Path>) {
        let path = path.as_ref();
        self.0.entry(path.into()).or_insert_with(|| state(path));
    }

    pub fn is_unchanged(&self) -> bool {
        let mut watched = self.0.iter();
        watched.all(|(path, before)| state(Path::new(path)) == *before)
    }
}

fn state(path: &Path) -> PathState {
    let found = fs::symlink_metadata(path).ok()?;
    Some((found.dev(), found.ino(), found.ctime(), found.ctime_nsec()))
}
