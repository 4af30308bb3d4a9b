//! Warm starts. A template is a Python that has done its imports. Its fork joins a sandbox that was made and
//! proved as any other, gives up all that the guest has given up, and is then proved equal to the guest.
//!
//! To join a sandbox it must be in a user namespace above that one's, so those are made beneath the template's.

mod adopt;
mod template;
pub(crate) mod view;

use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;

pub(crate) use adopt::{adopt, await_child, namespace_fds};
use rustix::process::Pid;
use serde::{Deserialize, Serialize};
pub use template::{Preload, Template};

/// Whether the forked Python will have other jobs beside it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Company {
    Alone,
    Shared,
}

/// What the guest is given of a fork that waits for a job.
pub struct WarmChild {
    pub pid: Pid,
    pub line: UnixStream,
    pub company: Company,
    /// The Landlock rules that the fork has. The guest lacks one of them, or it could not signal the fork.
    pub rules: Option<OwnedFd>,
}

/// For a guest that must start a job itself, after all.
pub fn take_on_rules(rules: &OwnedFd) -> std::io::Result<()> {
    crate::sys::landlock_restrict(std::os::fd::AsFd::as_fd(rules))
}
