//! The back ends, behind the trait in `backend`. A back end builds an instance, verifies it, and returns
//! its report and a channel to its guest. `registry` lists them, and `starting` tries them in turn.
//!
//! | Back end | Module | Shared code that it uses |
//! |---|---|---|
//! | `native` | `native`, `layered` and `image_root`, with `resident` and `warm` on a server | `confined_process` |
//! | `landlock` | `landlock` | `confined_process` |
//! | `docker`, `podman`, `nerdctl` | `engines` | `container` |
//! | `kubernetes` | `kubernetes` | `container` |
//! | `remote` | `remote` | |
//! | `host` | `host` | |

mod account;
mod backend;
mod capabilities;
mod confined_process;
mod container;
mod cpu_sharing;
mod disk_meters;
mod engines;
mod grant_access;
mod host;
mod image_choice;
mod image_root;
mod internal_commands;
mod journal_folders;
mod kubernetes;
mod landlock;
mod layered;
mod leading_folders;
mod machine;
mod native;
mod overlay_trial;
mod pause;
mod registry;
mod remote;
mod report;
mod resident;
mod sanitizers;
mod scratch_layer;
mod settings;
mod spec;
mod starting;
mod verified;
mod warm;

pub use account::UserAccount;
pub use capabilities::{Capabilities, ProgramSource};
pub use engines::reach_engine;
pub use image_choice::ENGINES;
pub use image_root::remove_abandoned_roots;
pub use internal_commands::run_internal_command;
pub use leading_folders::is_sandboxes_own;
pub use pause::{PauseTarget, WorkloadHold};
pub use registry::{Backends, auto_order, capabilities_for, capabilities_of};
pub use resident::ResidentLauncher;
pub use settings::check_cpu_time;
pub use shutfast_launcher::{PROXY, ResolvedPath};
pub use shutfast_layers::{LayerStack, UpperLayer};
pub use shutfast_meter::tree::remove_tree;
pub use shutfast_meter::{
    CheckReason, CpuDemand, DemandSample, LimitStatus, MachineMemory, MemorySupply, disk_ceiling,
};
pub use shutfast_system::search_path::system_path;
pub use shutfast_system::{SystemView, is_system_path};
pub use spec::{FolderOwner, Root, SandboxSpec, Workspace};
pub use starting::Starting;
pub use verified::{InstanceHandle, Layout, Verified};

pub use crate::warm::{Preload, Template};
