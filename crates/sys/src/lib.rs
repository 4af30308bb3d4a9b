//! All of shutfast's `unsafe` code, as thin safe wrappers. Nothing here decides a policy.
//!
//! Read in this order:
//!
//! 1. `result` turns a raw return value into a `Result`.
//! 2. [`process`] forks. [`exec`] and [`network`] are the only other users of its `vfork`.
//! 3. [`credentials`], [`mounts`], [`landlock`] and [`seccomp`] are the calls that confine a process.
//! 4. [`ptrace`] with [`registers`] and [`raw_status`] serves the `landlock` back end and a pause, and [`keyed`] the guest's answers to system calls.
//! 5. [`signals`], [`clock`], [`leases`], `waiting` and `name_service` are small and stand alone.
//!
//! [`procfs`] has no `unsafe`. It reads and writes the kernel's small text files.

pub mod clock;
pub mod credentials;
pub mod exec;
pub mod keyed;
pub mod landlock;
pub mod leases;
pub mod mounts;
mod name_service;
pub mod network;
pub mod process;
pub mod procfs;
pub mod ptrace;
pub mod raw_status;
pub mod registers;
mod result;
pub mod seccomp;
pub mod signals;
mod waiting;

pub use process::share_one_heap;
pub use result::errno_of;
pub use waiting::is_ready;
