//! Confinement with no namespace: Landlock, seccomp, and a ptrace supervisor, the tracer.
//!
//! Messages and reports call the tracer "warden".
//!
//! The host (`launch`) starts the tracer, which starts the guest. Both confine themselves in `setup`.
//! `file_plan` decides what may be done with each file, and `rules` and `filter` tell the kernel. The tracer stays
//! outside Landlock and the filter, and answers the calls that they cannot judge (`tracer`).

mod backend;
mod file_plan;
mod filter;
mod launch;
mod rules;
mod scratch;
mod setup;
mod tracer;
mod user;

pub(crate) use backend::Landlock;
pub(crate) use setup::ENTRY_POINT;
