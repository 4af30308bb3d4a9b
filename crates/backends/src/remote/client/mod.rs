//! A typed, blocking client of another server's /v1 API.

mod events;
mod routes;
mod schemas;
mod transport;

pub(super) use events::{RemoteEvent, RemoteEvents};
pub(super) use routes::{RemoteClient, RunStart};
pub(super) use schemas::{RemoteFile, RunInput, SandboxTerms, exact_bytes};
