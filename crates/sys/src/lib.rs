//! All `unsafe` code, as thin safe wrappers, and readers for the kernel's small files.

pub mod clock;
pub mod credentials;
pub mod exec;
pub mod landlock;
pub mod mounts;
mod name_service;
pub mod network;
pub mod process;
pub mod procfs;
pub mod ptrace;
mod result;
pub mod seccomp;
pub mod signals;
mod waiting;

pub use name_service::use_built_in_name_service;
pub use process::share_one_heap;
pub use result::errno_of;
pub use waiting::is_ready;
