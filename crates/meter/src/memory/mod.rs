//! The parts of an instance's memory that take more to measure than reading /proc/PID/status.

mod buffers;
mod ipc;
mod kernel;
mod last_count;
mod proportional;
mod shared_mappings;
mod sockets;

pub use buffers::SocketScope;
pub use ipc::IpcTables;
pub(crate) use kernel::KernelMemory;
pub(crate) use last_count::{CountInputs, LastCount, host_anonymous_bytes};
pub(crate) use proportional::ProportionalCount;
pub use sockets::SocketTable;
