//! Cgroups for sandboxes, only ever beneath the one that shutfast was started in.
//!
//! `host` finds where cgroups may be made, asking `delegation` under v2. `sandbox` makes one and sets its limits.

mod controller;
mod delegation;
mod host;
mod sandbox;

pub use controller::{CgroupVersion, Controller};
pub use host::HostCgroups;
pub use sandbox::{Cgroup, join};
