//! Confinement with no namespace: Landlock, seccomp, and a ptrace supervisor, the tracer.
//!
//! Messages and reports call the tracer "warden".
//!
//! The host (`launch`) starts the tracer, which starts the guest. Both confine themselves in `setup`.
//! The tracer stays outside Landlock and the filter. It knows every task (`tasks`), and answers the calls that
//! Landlock does not see: those that name a process (`targets`) or change a file's metadata (`metadata`).

mod backend;
mod filter;
mod grants;
mod launch;
mod metadata;
mod openat2;
mod rules;
mod scratch;
mod setup;
mod targets;
mod tasks;
mod tracer;
mod user;

pub(crate) use backend::Landlock;
pub(crate) use setup::ENTRY_POINT;
