//! The web page. It is rendered here, so every piece of anyone else's text is escaped in one way.

mod approvals;
mod audit;
mod confinement;
mod frame;
mod page;
mod runs;
mod sandboxes;
mod session;
mod show;

use std::sync::Arc;

use axum::Router;
use axum::extract::{Request, State};
use axum::http::{HeaderName, HeaderValue, Method, header};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use shutfast_api::{Code, Error};

use self::page::Failure;
use self::session::Sessions;
use crate::App;
use crate::revocation::answer_while_valid;

const HEADERS: [(&str, &str); 7] = [
    (
        "content-security-policy",
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src data:; connect-src 'self'; \
         form-action 'self'; frame-ancestors 'none'; base-uri 'none'; require-trusted-types-for 'script'",
    ),
    ("x-content-type-options", "nosniff"),
    ("x-frame-options", "DENY"),
    ("referrer-policy", "same-origin"),
    ("cache-control", "no-store"),
    ("cross-origin-opener-policy", "same-origin"),
    ("cross-origin-resource-policy", "same-origin"),
];

struct Console {
    app: Arc<App>,
    sessions: Sessions,
}

/// The console under `/console`, and `rest` everywhere else.
pub(crate) fn beside(app: &Arc<App>, rest: Router) -> Router {
    let console = Arc::new(Console {
        app: app.clone(),
        sessions: Sessions::default(),
    });
    let file =
        |media_type, text| get(move || async move { ([(header::CONTENT_TYPE, media_type)], text) });
    let unknown = || async {
        Failure::from(Error::new(
            Code::NotFound,
            "there is no such page",
            "go to /console",
        ))
    };
    Router::new()
        .route("/console", get(session::front_door))
        .route("/console/", get(session::front_door))
        .route(
            "/console/sign-in",
            get(session::front_door).post(session::sign_in),
        )
        .route("/console/sign-out", post(session::sign_out))
        .route("/console/approvals", get(approvals::list))
        .route(
            "/console/approvals/{id}",
            get(approvals::one).post(approvals::decide),
        )
        .route("/console/sandboxes", get(sandboxes::list))
        .route("/console/runs", get(runs::list))
        .route("/console/runs/{id}", get(runs::one))
        .route("/console/audit", get(audit::list))
        .route("/console/confinement", get(confinement::show))
        .route(
            "/console/style.css",
            file("text/css; charset=utf-8", include_str!("style.css")),
        )
        .route(
            "/console/live.js",
            file("text/javascript; charset=utf-8", include_str!("live.js")),
        )
        .route("/console/{*unknown}", get(unknown))
        .route_layer(middleware::from_fn_with_state(console.clone(), protect))
        .with_state(console)
        .fallback_service(rest)
}

async fn protect(
    State(console): State<Arc<Console>>,
    mut request: Request,
    next: Next,
) -> Response {
    let is_a_change = ![Method::GET, Method::HEAD].contains(request.method());
    let mut who = None;
    let admitted = if is_a_change && is_from_another_site(&request) {
        Err(Error::new(
            Code::Denied,
            "that came from another site",
            "use the console's own buttons",
        ))
    } else {
        session::admit(&console, &mut request, &mut who).await
    };
    let answered = match admitted {
        Ok(Some((held, check))) => {
            answer_while_valid(check, request, |request| next.run(request), held).await
        }
        Ok(None) => Ok(next.run(request).await),
        Err(refusal) => Err(refusal),
    };
    let mut response = answered.unwrap_or_else(|refusal| Failure::from(refusal).into_response());
    for (name, value) in HEADERS {
        response.headers_mut().insert(
            HeaderName::from_static(name),
            HeaderValue::from_static(value),
        );
    }
    if let Some(code) = response
        .extensions()
        .get::<Code>()
        .copied()
        .filter(|_| is_a_change)
    {
        console
            .app
            .record_refusal(who, "POST /console".into(), code)
            .await;
    }
    response
}

/// A second guard beside each form's secret, and the only one that signing in can have.
fn is_from_another_site(request: &Request) -> bool {
    let header = |name| request.headers().get(name).map(HeaderValue::as_bytes);
    match (header("sec-fetch-site"), header("origin")) {
        (Some(site), _) => site != b"same-origin",
        (None, Some(origin)) => {
            let host = origin
                .strip_prefix(b"https://")
                .or(origin.strip_prefix(b"http://"));
            host.is_none() || host != header("host")
        }
        (None, None) => false,
    }
}
