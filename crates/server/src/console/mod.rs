//! The web console. Its pages are rendered on the server, so that all untrusted text is escaped in one way.

mod actions;
mod approvals;
mod audit;
mod audit_summary;
mod charts;
mod confinement;
mod decision;
mod filters;
mod form;
mod guard;
mod holds;
mod layout;
mod output;
mod overview;
mod page;
mod run;
mod runs;
mod sandboxes;
mod screen;
mod session;
mod show;
mod sign_in;
mod usage;
mod user;

use std::sync::Arc;

use axum::body::Bytes;
use axum::http::header;
use axum::routing::{MethodRouter, get, post};
use axum::{Router, middleware};
use shutfast_api::{Code, Error};

use self::page::ErrorPage;
pub use self::screen::plain_output;
use self::session::{ConsoleState, SessionTable};
use crate::app::App;

/// Every route beneath `/console`.
pub(crate) fn router(app: &Arc<App>) -> Router {
    let console = Arc::new(ConsoleState {
        app: app.clone(),
        sessions: SessionTable::default(),
    });
    let style = static_file(
        "text/css; charset=utf-8",
        include_str!("style.css").to_owned() + &output::palette(),
    );
    let script = static_file("text/javascript; charset=utf-8", include_str!("live.js"));
    Router::new()
        .route("/console", get(sign_in::index))
        .route("/console/", get(sign_in::index))
        .route(
            "/console/sign-in",
            get(sign_in::index).post(sign_in::sign_in),
        )
        .route("/console/sign-out", post(sign_in::sign_out))
        .route("/console/overview", get(overview::show))
        .route("/console/approvals", get(approvals::list))
        .route(
            "/console/approvals/{id}",
            get(approvals::detail).post(approvals::decide),
        )
        .route("/console/sandboxes", get(sandboxes::list))
        .route("/console/sandboxes/{id}", get(sandboxes::detail))
        .route(
            "/console/sandboxes/{id}/stop",
            get(actions::ask_to_stop).post(actions::stop),
        )
        .route(
            "/console/sandboxes/{id}/delete",
            get(actions::ask_to_delete).post(actions::delete),
        )
        .route("/console/runs", get(runs::list))
        .route("/console/runs/{id}", get(run::detail))
        .route(
            "/console/runs/{id}/cancel",
            get(actions::ask_to_cancel).post(actions::cancel),
        )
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

fn static_file(
    media_type: &'static str,
    text: impl Into<Bytes>,
) -> MethodRouter<Arc<ConsoleState>> {
    let text: Bytes = text.into();
    get(move || async move { ([(header::CONTENT_TYPE, media_type)], text) })
}

async fn no_such_page() -> ErrorPage {
    Error::new(Code::NotFound, "there is no such page", "go to /console").into()
}
