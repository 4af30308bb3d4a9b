//! Builds and verifies a `native` sandbox. This crate is the trusted core.
//!
//! Two processes do the work. The *launcher* is the caller, on the host. *Init* is the sandbox's first process,
//! which confines itself and then becomes the guest. No workload can be sent before [`Unverified::verify`] has
//! read the confinement back from the kernel, since nothing else gives out the sandbox's channel.
//!
//! Read in this order:
//!
//! 1. `plan`: what is to be built. `inside` has the names that a workload sees.
//! 2. `handshake`: the four messages between the two processes.
//! 3. `launch`: the launcher's side, top to bottom. `init`: the other side, top to bottom.
//! 4. `verify`: what is read back, from inside and from outside.
//! 5. Each wall, in the order in which it goes up: `grants` (with `resolved_path`), [`identity`], `rootfs` (with
//!    [`system_paths`], `system_entry` and `overlay`), [`cgroup`], [`resource_limits`], [`landlock`] and [`seccomp`].
//! 6. `resident` (with `network_reuse` and `shared_root`): the launcher that a server keeps.
//!    `warm`: the seam for the fork of a warm template. `meter_files`: what the host measures through.
//!
//! The raw system calls, and the making of the network namespace, are in the crate `sys`. Starting a process and
//! the wording of errors are in the crate `setup`. Other back ends compose the public pieces, and nothing here asks
//! which back end is calling.

pub mod cgroup;
mod grants;
mod handshake;
pub mod identity;
mod init;
mod inside;
pub mod landlock;
mod launch;
mod meter_files;
mod network_reuse;
mod overlay;
mod plan;
mod resident;
mod resolved_path;
pub mod resource_limits;
mod rootfs;
pub mod seccomp;
mod shared_root;
mod system_entry;
pub mod system_paths;
mod verify;
mod warm;

pub use grants::{Grant, MountTree, ResolvedGrants};
pub use init::{ConfinedInit, run_init};
pub use inside::{HOME, HOSTNAME, INSIDE_ID, PRIVATE_BIN, PROXY, SCRIPTS, USER, WORKSPACE};
pub use launch::{
    LaunchRequest, NativeSandbox, Spawner, Unverified, init_entry_point, launch, spawn_in_cgroup,
};
pub use meter_files::MeterFiles;
pub use overlay::Overlay;
pub use plan::LaunchPlan;
pub use resident::{Resident, ResidentRequest, resident_entry_point, run_resident};
pub use resolved_path::{ResolvedPath, Symlink};
pub use rootfs::RootBuilder;
pub use shared_root::{run_shared_root, shared_root_entry_point, start_with_shared_root};
pub use shutfast_setup::machine::MachineView;
pub use shutfast_setup::spawn::*;
pub use shutfast_setup::{error, reply};
pub use system_entry::{OpenedSystem, SystemEntry};
pub use verify::{InitReadback, NAMESPACES, ProcessStatus};
pub use warm::WarmJoin;
