//! The first process inside every instance. It starts processes for the host, and carries their streams.
//!
//! It has one thread and never blocks on a workload. The host keeps the
//! deadlines and limits, and would end the instance if the guest stopped answering.

pub mod calls;
mod channel;
mod context;
mod cpu_budget;
mod descendants;
mod disk;
mod files;
mod folder_watch;
mod interpreter;
mod output_pacer;
mod own_replies;
mod pause;
mod ports;
mod process;
mod process_calls;
mod process_set;
mod program_setup;
mod proxy;
mod serve;
mod start;
mod streams;
mod tunnels;
mod warm;
mod watch_set;

pub use context::{GuestContext, WarmChild};
pub use files::LEADING_FOLDER_MODE;
pub use pause::ALL_TRACED_WORKLOADS;
pub use serve::{serve, serve_on};
pub use tunnels::Tunnels;
