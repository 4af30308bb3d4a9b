//! Builds and verifies a `native` sandbox.

pub mod cgroup;
pub mod error;
mod grants;
mod handshake;
pub mod identity;
mod init;
mod inside;
pub mod landlock;
mod launch;
mod meter_files;
mod plan;
pub mod reply;
pub mod resource_limits;
mod rootfs;
pub mod seccomp;
mod spawn;
pub mod system_paths;
mod trail;
mod verify;
mod warm;

pub use grants::{Grant, MountTree, ResolvedGrants};
pub use init::{ConfinedInit, run_init};
pub use inside::{
    HOME, HOSTNAME, INSIDE_ID, PRIVATE_BIN, PROXY, SCRIPTS, USER, WORKSPACE, git_identity,
};
pub use launch::{LaunchRequest, NativeSandbox, Unverified, init_entry_point, launch};
pub use meter_files::MeterFiles;
pub use plan::{Company, LaunchPlan};
pub use rootfs::RootBuilder;
pub use spawn::{EntryPoint, LAUNCHER_COMMAND, SpawnMode, SpawnRequest, launcher_main};
pub use system_paths::is_shown_to_all;
pub use trail::{Symlink, Trail};
pub use verify::{InitReadback, NAMESPACES, ProcessStatus};
pub use warm::{WarmJoin, WarmParent};
