//! Supervised memory, disk and CPU: limits and shares that are held by measuring an instance from outside.

pub mod cgroup_counters;
mod check;
mod cpu_demand;
mod cpu_time;
mod demand;
mod disk;
mod footprint;
mod growth;
mod machine_memory;
mod memory;
mod meter;
mod open_files;
mod proc_text;
mod process_table;
mod roster;
mod sharing;
pub mod tree;
mod workloads;
pub mod write_counter;

pub use cgroup_counters::MemoryKills;
pub use check::{CheckReason, LimitStatus};
pub use cpu_demand::CpuDemand;
pub use cpu_time::ProcessTimes;
pub use demand::DemandSample;
pub use disk::{DiskMeter, LayerUse, disk_ceiling};
pub use footprint::Footprint;
pub use growth::{ContainerGrantMeter, GrantMeter, PrivateUse};
pub use machine_memory::{MachineMemory, MemorySupply};
pub use memory::{IpcTables, SocketScope, SocketTable};
pub use meter::Meter;
pub use process_table::ProcessTable;
pub use roster::Roster;
pub use sharing::{CpuBoard, CpuShare};
pub use workloads::TracedInstance;
