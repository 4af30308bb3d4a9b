//! The first process inside every sandbox, and the protocol that drives it.
//!
//! It has one thread and never blocks on a workload. It enforces nothing: the host keeps the
//! deadlines and limits, and would end the sandbox if the guest stopped answering.

mod context;
mod family;
mod files;
mod interpreter;
mod job;
mod memfd;
mod pace;
mod serve;
mod setting;
mod start;
mod streams;
mod terminals;
mod tunnels;
mod warm;

pub use context::{GuestContext, WarmChild};
pub use memfd::MemfdRequests;
pub use serve::{serve, serve_on};
pub use terminals::{Terminals, supply_terminal};
pub use tunnels::Tunnels;
