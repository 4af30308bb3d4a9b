//! The first process inside every sandbox, and the protocol that drives it.
//!
//! It has one thread and never blocks on a workload. It enforces nothing: the host keeps the
//! deadlines and limits, and would end the sandbox if the guest stopped answering.

mod family;
mod files;
mod interpreter;
mod job;
mod pace;
pub mod protocol;
mod serve;
mod start;
mod streams;

pub use serve::serve;
