//! What a guest is told of the place that it runs in.

use std::net::TcpListener;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;

use rustix::process::Pid;
use shutfast_launcher::Company;
use shutfast_meter::{MemoryKills, ProcessTable};

use crate::memfd::MemfdRequests;
use crate::terminals::Terminals;

pub struct GuestContext {
    /// No workload can hide from it.
    pub processes: ProcessTable,
    pub terminals: Terminals,
    /// One for each filter in the sandbox that asks.
    pub memfd_requests: Vec<MemfdRequests>,
    pub warm_child: Option<WarmChild>,
    /// Nothing stops a workload that is started as /proc/self/exe from reaching shutfast's binary.
    pub own_binary_exposed: bool,
    /// Where the host cannot read them itself.
    pub memory_kills: Option<MemoryKills>,
    /// Where the host cannot listen for the proxy itself.
    pub proxy_listener: Option<TcpListener>,
}

impl GuestContext {
    pub fn new(processes: ProcessTable) -> Self {
        Self {
            processes,
            terminals: Terminals { tracer: None },
            memfd_requests: Vec::new(),
            warm_child: None,
            own_binary_exposed: false,
            memory_kills: None,
            proxy_listener: None,
        }
    }
}

/// What the guest is given of a fork that waits for a job.
pub struct WarmChild {
    pub pid: Pid,
    pub line: UnixStream,
    pub company: Company,
    /// The Landlock rules that the fork has. The guest lacks one of them, or it could not signal the fork.
    pub rules: Option<OwnedFd>,
}
