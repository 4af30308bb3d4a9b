//! Back ends, one module each, behind the trait in `backend.rs`. A back end builds a sandbox, verifies it,
//! and returns its report and a channel to its guest.

mod backend;
mod capabilities;
mod contained;
mod container;
mod engines;
mod host;
mod internal_commands;
mod jailed;
mod kubernetes;
mod landlock;
mod metered;
mod native;
mod own_binary;
mod proof;
mod registry;
mod remote;
mod settings;
mod spec;
mod starting;
mod verified;
mod warm;

pub use capabilities::{Capabilities, ProgramSource};
pub use engines::reach_engine;
pub use internal_commands::run_internal_command;
pub use registry::{Backends, auto_order, capabilities_for, capabilities_of};
pub use shutfast_launcher::{Company, PROXY, Trail, is_shown_to_all};
pub use shutfast_meter::tree::remove_tree;
pub use shutfast_meter::{Check, Occasion, disk_ceiling};
pub use spec::{FolderOwner, Root, SandboxSpec, Workspace};
pub use starting::Starting;
pub use verified::{InstanceHandle, Layout, Verified};

pub use crate::warm::{Preload, Template};
