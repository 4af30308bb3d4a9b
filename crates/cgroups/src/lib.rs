//! Finds where cgroups may be made, and arranges those above the sandboxes' own.
//!
//! No limit rests on this crate. The launcher sets each one in a sandbox's own cgroup, and reads it back.
//! `host` finds the place, asking `delegation` under v2. A server may first get a new place from `scope`, and has
//! a cgroup there for each `tenant`, and one for the `server` itself. A `freezer` holds a paused sandbox.

mod controller;
mod delegation;
mod freezer;
mod host;
mod scope;
mod server;
mod systemd_tools;
mod tenant;

pub use controller::{CgroupVersion, Controller, PREFIX};
pub use freezer::Freezer;
pub use host::{HostCgroups, ParentCgroup};
pub use tenant::TenantCgroup;
