//! The web console. Its pages are rendered on the server, so that all untrusted text is escaped in one way.

mod approvals;
mod audit;
mod confinement;
mod form;
mod guard;
mod layout;
mod page;
mod runs;
mod sandboxes;
mod session;
mod show;
mod sign_in;
mod user;

use std::sync::Arc;

use axum::http::header;
use axum::routing::{MethodRouter, get, post};
use axum::{Router, middleware};
use shutfast_api::{Code, Error};

use self::page::ErrorPage;
use self::session::{ConsoleState, SessionTable};
use crate::app::App;

/// Every route beneath `/console`.
pub(crate) fn router(app: &Arc<App>) -> Router {
    let console = Arc::new(ConsoleState {
        app: app.clone(),
        sessions: SessionTable::default(),
    });
    let style = static_file("text/css; charset=utf-8", include_str!("style.css"));
    let script = static_file("text/javascript; charset=utf-8", include_str!("live.js"));
    Router::new()
        .route("/console", get(sign_in::index))
        .route("/console/", get(sign_in::index))
        .route(
            "/console/sign-in",
            get(sign_in::index).post(sign_in::sign_in),
        )
        .route("/console/sign-out", post(sign_in::sign_out))
        .route("/console/approvals", get(approvals::list))
        .route(
            "/console/approvals/{id}",
            get(approvals::detail).post(approvals::decide),
        )
        .route("/console/sandboxes", get(sandboxes::list))
        .route("/console/runs", get(runs::list))
        .route("/console/runs/{id}", get(runs::detail))
        .route("/console/audit", get(audit::list))
        .route("/console/confinement", get(confinement::show))
        .route("/console/style.css", style)
        .route("/console/live.js", script)
        .route("/console/{*unknown}", get(no_such_page))
        .route_layer(middleware::from_fn_with_state(
            console.clone(),
            guard::guard,
        ))
        .with_state(console)
}

fn static_file(media_type: &'static str, text: &'static str) -> MethodRouter<Arc<ConsoleState>> {
    get(move || async move { ([(header::CONTENT_TYPE, media_type)], text) })
}

async fn no_such_page() -> ErrorPage {
    Error::new(Code::NotFound, "there is no such page", "go to /console").into()
}
