//! The messages between the launcher and a sandbox's init, before any workload exists.
//!
//! ```text
//! launcher                         init
//!            ---- Plan ------->    changes user, builds the root
//! makes the network and cgroups
//!            ---- Resources -->    joins them, mounts the grants
//!            <--- RootBuilt ---
//! verifies the mounts              drops privileges, applies Landlock and seccomp
//!            <--- Confined ----
//! verifies the rest
//! ```
//!
//! In place of either reply, init can send the error that stopped it. Each descriptor travels with its name.

use std::io;
use std::os::fd::BorrowedFd;
use std::os::unix::net::UnixStream;

use serde::{Deserialize, Serialize};
use shutfast_api::Error;
use shutfast_protocol::wire;

use crate::plan::LaunchPlan;
use crate::rootfs::ExpectedMount;
use crate::verify::InitReadback;
use shutfast_setup::descriptors::Named;
use shutfast_setup::error::SetupContext;
use shutfast_setup::reply::{recv_reply, send_reply};

#[derive(Serialize, Deserialize)]
pub(crate) enum LauncherMessage {
    Plan(Box<LaunchPlan>),
    /// Comes with any `CgroupJoin`, `NetworkNamespace` and `GrantMount` descriptors.
    Resources,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum InitMessage {
    /// Comes with the `MountTable`.
    RootBuilt(Vec<ExpectedMount>),
    /// Comes with `Proc` and `Root`, and any `SocketTable` and `IpcTable` descriptors.
    Confined(InitReadback),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum FdName {
    /// For a resident launcher: the new process's end of its channel.
    Channel,
    /// A cgroup v1 `tasks` file, one for each hierarchy. For a resident launcher, a v2 folder.
    CgroupJoin,
    NetworkNamespace,
    /// A detached mount, one for each of the plan's host mounts, if the launcher opened them.
    GrantMount,
    /// Init's /proc/self/mountinfo.
    MountTable,
    Proc,
    Root,
    SocketTable,
    IpcTable,
}

pub(crate) type NamedFds = Named<FdName>;

impl LauncherMessage {
    pub fn send(self, channel: &UnixStream, fds: &[(FdName, BorrowedFd)]) -> io::Result<()> {
        let (names, fds): (Vec<_>, Vec<_>) = fds.iter().copied().unzip();
        wire::send(channel, &(self, names), &fds)
    }

    pub fn receive(channel: &UnixStream) -> io::Result<(Self, NamedFds)> {
        let ((message, names), fds) = wire::receive(channel)?;
        Ok((message, NamedFds::new(names, fds)?))
    }
}

impl InitMessage {
    pub fn send(self, channel: &UnixStream, fds: &[(FdName, BorrowedFd)]) -> Result<(), Error> {
        let (names, fds): (Vec<_>, Vec<_>) = fds.iter().copied().unzip();
        send_reply(channel, (self, names), &fds).context("report to the launcher")
    }

    pub fn receive(channel: &UnixStream) -> Result<(Self, NamedFds), Error> {
        let ((message, names), fds) = recv_reply(channel)?;
        let fds = NamedFds::new(names, fds).context("hear from the sandbox's first process")?;
        Ok((message, fds))
    }
}

#[cfg(test)]
mod tests {
    use std::os::fd::AsFd;

    use super::*;

    #[test]
    fn descriptors_are_found_by_name_in_any_order() {
        let (launcher, init) = UnixStream::pair().unwrap();
        let (pipe, _writer) = io::pipe().unwrap();
        let sent = [
            (FdName::GrantMount, launcher.as_fd()),
            (FdName::NetworkNamespace, pipe.as_fd()),
            (FdName::GrantMount, launcher.as_fd()),
        ];
        LauncherMessage::Resources.send(&launcher, &sent).unwrap();
        let (message, mut fds) = LauncherMessage::receive(&init).unwrap();
        assert!(matches!(message, LauncherMessage::Resources));
        let inode = |fd: BorrowedFd| rustix::fs::fstat(fd).unwrap().st_ino;
        let network = fds.take(FdName::NetworkNamespace).unwrap();
        assert_eq!(inode(network.as_fd()), inode(pipe.as_fd()));
        assert!(fds.take(FdName::MountTable).is_err());
        assert_eq!(fds.take_all(FdName::GrantMount).len(), 2);
    }

    #[test]
    fn a_descriptor_without_a_name_is_refused() {
        let (launcher, init) = UnixStream::pair().unwrap();
        let message = (LauncherMessage::Resources, Vec::<FdName>::new());
        wire::send(&launcher, &message, &[launcher.as_fd()]).unwrap();
        assert!(LauncherMessage::receive(&init).is_err());
    }
}
