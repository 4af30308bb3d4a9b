//! What the launcher tells the sandbox's first process, and what that process answers.

use std::ffi::OsString;
use std::net::{Ipv4Addr, SocketAddrV4};

use serde::{Deserialize, Serialize};

use crate::bounds::Bounds;
use crate::seccomp;
use crate::warm::Company;

pub const WORKSPACE: &str = "/workspace";
pub const HOME: &str = "/home/sandbox";
pub const USER: &str = "sandbox";
/// Where source code is put to be run.
pub const SCRIPTS: &str = "/run/shutfast";
/// Last on the PATH: names that the host's system lacks, such as `python`.
pub const PRIVATE_BIN: &str = "/run/shutfast/bin";
/// Where a sandbox with an allow-list finds the proxy, on its own loopback.
pub const PROXY: SocketAddrV4 = SocketAddrV4::new(Ipv4Addr::LOCALHOST, 31280);
/// The workload's user and group id, as it sees them.
pub(crate) const INSIDE_ID: u32 = 1000;

/// A host path and where the sandbox sees it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Grant {
    /// Free of symbolic links.
    pub source: OsString,
    pub target: OsString,
    pub writable: bool,
}

/// A symbolic link on the way to a grant, to be made again inside.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Link {
    pub path: OsString,
    pub points_to: OsString,
}

/// The first message. The second is [`Parts`].
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Plan {
    /// Parents come before their children.
    pub grants: Vec<Grant>,
    pub links: Vec<Link>,
    /// The launcher is root: it opens the grants, and the workload gets a user of its own.
    pub separate_user: bool,
    pub private_network: bool,
    pub disk_bytes: Option<u64>,
    pub lasting_workspace: Option<OsString>,
    /// A host folder that counts toward the disk limit.
    pub measured_workspace: Option<OsString>,
    /// The operator's writable grants are measured.
    pub measures_grants: bool,
    /// No cgroup is charged for the buffers of the sandbox's TCP and UDP sockets.
    pub measures_sockets: bool,
    pub bounds: Bounds,
    pub filter: seccomp::Options,
    /// A fork of a template will join.
    pub warm: Option<Company>,
}

/// Comes with descriptors: the files to join cgroups by, the network namespace if it is private,
/// and a mount for each grant if the launcher opened them.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Parts {
    pub cgroup_join_fds: usize,
}

/// A mount that was made, for the proof to find again. The first process's first answer lists
/// them, and comes with its table of mounts.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Mounted {
    pub path: OsString,
    pub writable: bool,
}

/// The first process's last answer. Comes with the meter's descriptors.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Confirmed {
    /// In the order of `proof::NAMESPACES`.
    pub namespaces: Vec<u64>,
    pub landlock_abi: Option<u32>,
    pub answers_memfds: bool,
}
