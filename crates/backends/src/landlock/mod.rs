//! Confinement with no namespace: Landlock, seccomp, and a tracer that traces the sandbox.
//!
//! The launcher (`launch`) starts the tracer, which starts the guest; both set themselves up in `enter`.
//! The tracer stays outside the walls. It knows every task (`tasks`), and answers the calls that
//! Landlock does not see: those that name a process (`targets`) or change a file's metadata (`metadata`).

mod backend;
mod enter;
mod filter;
mod grants;
mod launch;
mod metadata;
mod rules;
mod scratch;
mod targets;
mod tasks;
mod tracer;
mod user;

pub(crate) use backend::Landlock;
pub(crate) use enter::ENTRY_POINT;
