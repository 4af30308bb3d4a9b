//! Reads git's files. git itself is never run on a workload's output.

pub(crate) mod config;
pub(crate) mod credentials;
pub(crate) mod harmless;
pub(crate) mod index;
pub(crate) mod programs;
mod repository;

pub(crate) use repository::{
    Repository, entries_named, gitfile_target, is_git_folder, parent, repositories,
    worktree_pointer,
};
