//! Shares the CPUs among tenants and their sandboxes where no cgroup can.
//!
//! The kernel then shares them among threads or sessions, of which a workload can make hundreds. An ordinary user
//! cannot take back a raised nice value, and parents notice when their children are stopped. So a sandbox that
//! crowds others out is kept to its part of the CPUs by affinity, for as long as they want to run.
//!
//! Each instance's monitor is a `member`. It posts what its instance wants on the `board`, and works out its own
//! part by the rule in `division`. There is no other thread.

mod board;
mod division;
mod member;

pub use board::CpuBoard;
pub use member::CpuShare;
