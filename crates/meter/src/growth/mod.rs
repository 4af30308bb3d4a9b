//! Holds a sandbox to its disk limit in the host folders and files that it was granted.
//!
//! A grant can hold any number of files, so it is not walked at launch. Each check reads only the free space
//! of its file system and the sandbox's count of bytes written. When either says that the limit may have been
//! passed, a scan finds out from the files' times what the sandbox added.

mod container;
mod file_systems;
mod grant_meter;
mod ledger;
mod sampler;
mod scan;
mod timeline;

pub use container::ContainerGrantMeter;
pub use grant_meter::{GrantMeter, PrivateUse};
