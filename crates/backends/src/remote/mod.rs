//! The `remote` back end: an instance is a persistent sandbox on another shutfast server.
//!
//! `client` is a typed client of that server's /v1 API, and knows nothing of instances. `adapter` presents the client
//! on an instance's channel, where other back ends have a guest. Because only the public API is used, the other
//! server's gate, quotas and audit log apply, and the two servers need not be the same version.

mod adapter;
mod backend;
mod client;
mod lease;
mod report;

pub(crate) use backend::Remote;
