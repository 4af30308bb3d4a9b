//! Other systems' protocols, each under its own base URL. They only translate to and from the service.

mod astrbot;
mod dbgpt;
mod mcp;
mod running;
mod session;

use std::sync::Arc;

use axum::Router;
use axum::response::{IntoResponse, Response};
use shutfast_api::{Cause, Error};

pub use self::mcp::serve_mcp;
use crate::App;
use crate::body::Json;

type Routes = Router<Arc<App>>;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Protocol {
    DbGpt,
    Shipyard,
    Neo,
    Mcp,
}

impl Protocol {
    pub fn of(path: &str) -> Option<Self> {
        let base = path.split('/').nth(1)?;
        [Self::DbGpt, Self::Shipyard, Self::Neo, Self::Mcp]
            .into_iter()
            .find(|each| each.name() == base)
    }

    /// Also its base URL.
    fn name(self) -> &'static str {
        match self {
            Self::DbGpt => "dbgpt",
            Self::Shipyard => "shipyard",
            Self::Neo => "shipyard-neo",
            Self::Mcp => "mcp",
        }
    }

    fn manual(self) -> &'static str {
        match self {
            Self::DbGpt => "docs/adapters/dbgpt-routes.md",
            Self::Shipyard | Self::Neo => "docs/adapters/astrbot.md",
            Self::Mcp => "docs/adapters/mcp.md",
        }
    }
}

pub(crate) fn routes() -> Routes {
    dbgpt::routes()
        .merge(astrbot::routes())
        .merge(mcp::routes())
}

/// Gives a refusal the shape that the protocol's clients parse, wherever on the way it was made.
pub(crate) fn reword(protocol: Option<Protocol>, response: Response) -> Response {
    let refusal = response.extensions().get::<Error>();
    let (Some(protocol), Some(mut refusal)) = (protocol, refusal.cloned()) else {
        return response;
    };
    if refusal.cause == Cause::SchemaMismatch {
        refusal.remedy = format!("check the request against {}", protocol.manual());
    }
    let (mut head, _) = response.into_parts();
    let body = match protocol {
        Protocol::DbGpt => dbgpt::error(&refusal, &mut head),
        Protocol::Shipyard => astrbot::ship::error(&refusal),
        Protocol::Neo => astrbot::neo::error(&refusal, &mut head),
        Protocol::Mcp => mcp::error(&refusal),
    };
    head.headers.remove(axum::http::header::CONTENT_LENGTH);
    Response::from_parts(head, Json(body).into_response().into_body())
}
