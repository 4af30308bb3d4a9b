//! Finds where cgroups may be made, which is only ever beneath the one that shutfast was started in.
//!
//! No limit rests on this crate. The launcher sets each one in a sandbox's own cgroup, and reads it back.

mod controller;
mod delegation;
mod host;

pub use controller::{CgroupVersion, Controller, PREFIX};
pub use host::{HostCgroups, ParentCgroup};
