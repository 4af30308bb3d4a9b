//! What is laid over a sandbox's grants to hide secrets and to protect what the host would run.

use std::path::PathBuf;

/// All paths are the host's, and real.
#[derive(Clone, Debug, Default)]
pub struct Overlays {
    /// The paths that code must not see. A back end that cannot hide them refuses.
    pub hidden: Vec<PathBuf>,
    pub stand_ins: Vec<StandIn>,
    /// Changes to these are undone when a run ends.
    pub protected: Vec<PathBuf>,
    /// The protected paths to mount read-only, in order, for as long as there are mounts to spare.
    pub read_only: Vec<PathBuf>,
    /// Folders to keep from being renamed.
    pub pinned: Vec<PathBuf>,
    /// The `.git` files of a repository's other worktrees, which must be seen to exist.
    pub worktree_pointers: Vec<PathBuf>,
    /// The project holds its own absolute path, so that wins where it conflicts with `/workspace`.
    pub needs_real_path: bool,
    /// Each folder that is granted as a copy, with that copy, to which its own path is to lead.
    pub copies: Vec<(PathBuf, PathBuf)>,
}

/// A file or folder of shutfast's own, shown read-only at `target`.
#[derive(Clone, Debug)]
pub struct StandIn {
    pub source: PathBuf,
    pub target: PathBuf,
}
