//! Linux confinement. The only crate with `unsafe`.
//!
//! [`launch`] makes a sandbox's first process, which confines itself (`enter`) and then waits.
//! Both sides read the result back from the kernel (`proof`), and only that yields a [`Jail`].
//! [`ward`] does the same with no namespace.

mod bounds;
mod cgroup;
mod check;
pub mod container;
mod disk;
mod enter;
mod grants;
mod growth;
mod identity;
mod jail;
mod landlock;
mod launch;
mod meter;
mod mounts;
mod name_service;
mod network;
mod open_files;
mod plan;
pub mod process;
mod process_table;
mod proof;
mod rootfs;
mod seccomp;
pub mod signals;
mod spawn_mode;
mod step;
mod sys;
mod terminals;
mod trail;
mod tree;
mod waiting;
pub mod ward;
pub mod warm;
mod write_counter;

pub use cgroup::{Cgroups, Version as CgroupVersion};
pub use check::{Check, Occasion};
pub use disk::{DiskMeter, disk_ceiling};
pub use grants::ResolvedGrants;
pub use growth::ContainerGrantMeter;
pub use jail::Jail;
pub use launch::{Unverified, launch};
pub use name_service::use_built_in_name_service;
pub use plan::{HOME, PRIVATE_BIN, PROXY, SCRIPTS, USER, WORKSPACE};
pub use process_table::ProcessTable;
pub use proof::{Holder, Proof};
pub use rootfs::is_shown_to_all;
pub use seccomp::MemfdRequests;
pub use spawn_mode::{LAUNCHER_COMMAND, SpawnMode, launcher_main};
pub use terminals::Terminals;
pub use trail::Trail;
pub use tree::remove_tree;
pub use waiting::is_ready;
