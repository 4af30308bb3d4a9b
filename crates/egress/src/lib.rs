//! The allow-list proxy, which is a sandbox's only way out. It runs on the host, one for each instance.
//!
//! `connection` parses a request. `route` decides whether it is allowed and which addresses may be dialled, and
//! `decisions` records that. Only then does `dial` connect, for a tunnel or for `forward` to send the request on.

mod addresses;
mod connection;
mod decisions;
mod dial;
mod forward;
mod listener;
mod lookup;
mod proxy;
mod route;
mod secrets;
mod state;
#[cfg(test)]
mod tests;
pub mod tls;

pub use connection::limit_connections;
pub use decisions::{DecisionRecorder, ProxyDecision};
pub use lookup::public_addresses;
pub use proxy::Proxy;
