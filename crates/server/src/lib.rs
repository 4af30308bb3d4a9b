//! The HTTP API, the console and the compatibility protocols. They only translate to and from
//! `shutfast_service`.
//!
//! A request passes through `connections`, `router` and `guard` to a handler in `routes` or `compat`.
//! The `console` has a guard of its own, because it uses cookies.

mod access;
mod app;
mod approvals;
mod body;
mod certificate;
mod compat;
mod connections;
mod console;
mod cookies;
mod error;
mod extract;
mod files;
mod guard;
mod held_runs;
mod json;
mod lifecycle;
mod logging;
mod metrics;
mod pacing;
mod periodic;
mod ports;
mod private;
mod processes;
mod query;
mod queue_metrics;
mod revocation;
mod router;
mod routes;
mod run_tasks;
mod runs;
mod searches;
mod shared;
mod transport;
mod upgrade;
mod virtual_hosts;
mod webhook;

pub use shutfast_service::PackFolder;

pub use crate::console::plain_output;
pub use crate::private::{serve_mcp, serve_privately};
pub use crate::shared::{ServeOptions, serve};
