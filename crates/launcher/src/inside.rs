//! The fixed paths, names and addresses that a workload sees.

use std::net::{Ipv4Addr, SocketAddrV4};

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
pub const INSIDE_ID: u32 = 1000;

pub const HOSTNAME: &str = "sandbox";
