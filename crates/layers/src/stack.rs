//! The folders of one overlay mount.

use std::path::{Path, PathBuf};

/// As many as a Docker image can have.
pub const MAX_LAYERS: usize = 128;

/// Read-only layers, and one above them that takes every write. No path has a symbolic link in it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LayerStack {
    /// The topmost is first. None may change while it is mounted.
    pub lower: Vec<PathBuf>,
    pub upper: UpperLayer,
}

/// A folder that holds a writable layer and the work folder of overlayfs, which must share a mount.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct UpperLayer(pub PathBuf);

impl UpperLayer {
    pub const FILES: &str = "upper";
    pub const WORK: &str = "work";

    pub fn folder(&self) -> &Path {
        &self.0
    }

    /// The layer itself. Its owner and mode are those of the mount's top folder.
    pub fn files(&self) -> PathBuf {
        self.0.join(Self::FILES)
    }

    pub fn work(&self) -> PathBuf {
        self.0.join(Self::WORK)
    }
}
