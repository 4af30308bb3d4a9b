//! Hands a network namespace from one sandbox to the next, since making one costs as much as all the other walls.
//!
//! A workload has no capability there, so it can leave only sockets, flow labels, cached routes and counters. A
//! namespace is used again only if the kernel's account of those is the same as for a new one.

use std::io;
use std::os::fd::{AsFd, OwnedFd};

use rustix::fs::OFlags;
use rustix::thread::LinkNameSpaceType;
use shutfast_sys::{network, procfs};

/// Files in /proc/net. A kernel without IPv6 lacks the last three.
const STATE_FILES: [&str; 6] = [
    "dev",
    "snmp",
    "netstat",
    "snmp6",
    "rt6_stats",
    "ip6_flowlabel",
];

#[derive(Default)]
pub(crate) struct NetworkReuse {
    /// The state of a namespace that no workload has had.
    untouched: Option<String>,
}

impl NetworkReuse {
    /// Moves the caller into `spare` if that is untouched, and else into a new namespace, which it returns.
    pub fn enter(&mut self, spare: Option<OwnedFd>) -> io::Result<OwnedFd> {
        if let Some(spare) = spare {
            let kind = Some(LinkNameSpaceType::Network);
            rustix::thread::move_into_link_name_space(spare.as_fd(), kind)?;
            if self.untouched == Some(read_state()?) {
                return Ok(spare);
            }
        }
        let new = network::enter_new_namespace()?;
        if self.untouched.is_none() {
            self.untouched = Some(read_state()?);
        }
        Ok(new)
    }
}

fn read_state() -> io::Result<String> {
    let folder = procfs::open("/proc/self/net", OFlags::PATH)?;
    // This count covers every family. The file's other lines have figures for the whole host.
    let sockets = procfs::read_at(folder.as_fd(), "sockstat")?;
    let sockets = procfs::field(&sockets, "sockets:").ok_or(io::ErrorKind::InvalidData)?;
    let mut state = sockets.to_owned();
    for name in STATE_FILES {
        state += &procfs::gone_is_empty(procfs::read_at(folder.as_fd(), name))?;
    }
    Ok(state)
}
