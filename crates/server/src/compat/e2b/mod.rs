//! E2B's protocol.
//!
//! `control` and `templates` are its API, which takes an API key. `envd` and `interpreter` stand for the two
//! servers inside an E2B sandbox, and take that sandbox's own tokens.

mod control;
mod credentials;
mod envd;
mod errors;
mod hosts;
mod ids;
mod interpreter;
mod paths;
mod ports;
mod sandbox;
mod signed_urls;
mod snapshot_labels;
mod start_command;
mod templates;
mod upload_urls;

pub(crate) use self::hosts::move_beneath_e2b;
pub(super) use self::paths::is_rpc;
pub(crate) use self::ports::E2bPort;
use super::protocol::{CompatProtocol, CompatRouter, Credentials};

pub(super) const PROTOCOL: CompatProtocol = CompatProtocol {
    name: paths::PROTOCOL_NAME,
    docs_page: "docs/adapters/e2b.md",
    routes,
    open_routes: &[],
    credentials: Credentials::Custom(credentials::authenticate),
    is_patient: false,
    error_body: errors::error_body,
};

/// The same protocol on its Connect routes, whose errors have another shape.
pub(super) static RPC_PROTOCOL: CompatProtocol = CompatProtocol {
    error_body: errors::rpc_error_body,
    ..PROTOCOL
};

fn routes() -> CompatRouter {
    control::routes()
        .merge(templates::routes())
        .merge(envd::routes())
        .merge(interpreter::routes())
}
