//! Supervised memory and disk: limits that are held by measuring a sandbox from outside.

pub mod cgroup_counters;
mod check;
mod disk;
mod growth;
mod memory;
mod open_files;
mod process_table;
pub mod tree;
pub mod write_counter;

pub use cgroup_counters::MemoryKills;
pub use check::{Check, Occasion};
pub use disk::{DiskMeter, disk_ceiling};
pub use growth::{ContainerGrantMeter, GrantMeter, PrivateUse};
pub use memory::{IpcTables, Meter, Network, SocketTable, Traced};
pub use process_table::{ProcessTable, Roster};
