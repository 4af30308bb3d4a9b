//! Other systems' protocols, each beneath its own base path. They only translate to and from the service.
//!
//! To add one, write a module that defines a `CompatProtocol`, and list that in `PROTOCOLS`.

mod astrbot;
mod dbgpt;
mod e2b;
mod line_buffer;
mod mcp;
mod multipart;
mod protocol;
mod run;
mod sandbox_fusion;
mod session;
mod text;

use axum::http::header;
use axum::response::{IntoResponse, Response};
use shutfast_api::{Cause, Error};

pub(crate) use self::e2b::{E2bPort, move_beneath_e2b};
pub(crate) use self::mcp::serve_mcp_on_stdio;
pub(crate) use self::protocol::Credentials;
use self::protocol::{CompatProtocol, CompatRouter};
use crate::json::Json;

static PROTOCOLS: [CompatProtocol; 6] = [
    dbgpt::PROTOCOL,
    e2b::PROTOCOL,
    astrbot::SHIPYARD,
    astrbot::SHIPYARD_NEO,
    mcp::PROTOCOL,
    sandbox_fusion::PROTOCOL,
];

/// The protocol that a path or route belongs to.
pub(crate) fn protocol_of(path: &str) -> Option<&'static CompatProtocol> {
    if e2b::is_rpc(path) {
        return Some(&e2b::RPC_PROTOCOL);
    }
    let base = path.split('/').nth(1)?;
    PROTOCOLS.iter().find(|protocol| protocol.name == base)
}

pub(crate) fn routes() -> CompatRouter {
    let mut router = CompatRouter::new();
    for protocol in &PROTOCOLS {
        router = router.merge((protocol.routes)());
    }
    router
}

/// Gives an error the shape that the protocol's clients parse, whether a handler or the guard made it.
pub(crate) fn reshape_error(protocol: Option<&CompatProtocol>, response: Response) -> Response {
    let Some(protocol) = protocol else {
        return response;
    };
    let Some(mut error) = response.extensions().get::<Error>().cloned() else {
        return response;
    };
    // `/openapi.json` does not describe these protocols.
    if error.cause == Cause::SchemaMismatch {
        error.remedy = format!("check the request against {}", protocol.docs_page);
    }
    let (mut head, _) = response.into_parts();
    let body = (protocol.error_body)(&error, &mut head);
    head.headers.remove(header::CONTENT_LENGTH);
    Response::from_parts(head, Json(body).into_response().into_body())
}
