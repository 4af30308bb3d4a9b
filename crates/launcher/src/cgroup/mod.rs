//! Cgroups for sandboxes, only ever beneath the one that shutfast was started in.

mod controller;
mod delegation;
mod group;
mod home;

pub use controller::{CgroupVersion, Controller};
pub use group::{Cgroup, join};
pub use home::HostCgroups;
