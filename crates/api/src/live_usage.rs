//! What a sandbox is using at one moment, as the host sees it.

use serde::Serialize;
use utoipa::ToSchema;

use crate::time::Time;

/// A figure is null where the back end does not let the host see it.
#[derive(Clone, Debug, Serialize, ToSchema)]
pub struct LiveUsage {
    pub measured_at: Time,
    /// Since its processes were last started.
    pub cpu_ms: Option<u64>,
    /// Over the last few seconds at most. One busy CPU is 100.
    pub cpu_percent: Option<u32>,
    pub memory_bytes: Option<u64>,
    pub disk_bytes: Option<u64>,
    pub process_count: Option<usize>,
    /// The 50 that hold the most memory.
    pub processes: Vec<ProcessUsage>,
}

#[derive(Clone, Debug, Serialize, ToSchema)]
pub struct ProcessUsage {
    pub pid: i32,
    /// The program's name, which the process can change.
    pub name: String,
    pub cpu_ms: u64,
    /// A page that processes share counts for each of them.
    pub memory_bytes: u64,
}
