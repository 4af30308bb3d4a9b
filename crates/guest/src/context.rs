//! What a guest is told of the place that it runs in.

use std::net::TcpListener;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;

use rustix::process::Pid;
use shutfast_meter::{MemoryKills, ProcessTable};
use shutfast_protocol::Lifetime;

use crate::calls::CallAnswerer;

pub struct GuestContext {
    /// The instance's processes. No workload can hide from this table.
    pub processes: ProcessTable,
    pub calls: CallAnswerer,
    pub warm_child: Option<WarmChild>,
    /// Nothing stops a workload that is started as /proc/self/exe from reaching shutfast's binary.
    pub own_binary_exposed: bool,
    /// The kernel's count of out-of-memory kills, if the host cannot read it itself.
    pub memory_kills: Option<MemoryKills>,
    /// The socket at the proxy's address, if the host cannot listen there itself.
    pub proxy_listener: Option<TcpListener>,
}

impl GuestContext {
    pub fn new(processes: ProcessTable) -> Self {
        Self {
            processes,
            calls: CallAnswerer::default(),
            warm_child: None,
            own_binary_exposed: false,
            memory_kills: None,
            proxy_listener: None,
        }
    }
}

/// A fork of the Python template that waits in the instance for a program to run.
pub struct WarmChild {
    pub pid: Pid,
    /// The socket on which the fork is sent a program.
    pub line: UnixStream,
    pub lifetime: Lifetime,
    /// The Landlock rules that the fork has. The guest lacks one of them, or it could not signal the fork.
    pub rules: Option<OwnedFd>,
}
