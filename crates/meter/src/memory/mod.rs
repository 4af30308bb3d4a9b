//! The parts of an instance's memory that take more to measure than reading /proc/PID/status.

mod buffers;
mod ipc;
mod kernel;
mod proportional;
mod shared_mappings;
mod sockets;

pub use buffers::SocketScope;
pub use ipc::IpcTables;
pub(crate) use kernel::KernelMemory;
pub(crate) use proportional::ProportionalCount;
pub use sockets::SocketTable;
