//! Confinement with no namespace: Landlock, seccomp, and a warden that traces the sandbox.
//!
//! The launcher (`launch`) starts the warden, which starts the guest; both set themselves up in `enter`.
//! The warden stays outside the walls. It knows every task (`tasks`), and answers the calls that
//! Landlock does not see: those that name a process (`targets`) or change a file's metadata (`metadata`).

mod enter;
mod launch;
mod metadata;
mod rules;
mod scratch;
mod targets;
mod tasks;
mod tracee;
mod user;
mod warden;

pub(crate) use enter::run;
pub(crate) use launch::Ward;
pub use launch::{Warded, launch};
pub(crate) use rules::also_shows;
pub use scratch::Places;
