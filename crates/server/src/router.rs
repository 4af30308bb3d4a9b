//! Puts the API, the compatibility protocols and the console together behind their guards, and chooses
//! among them by a request's `Host`.

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::response::{IntoResponse, Response};
use axum::{Router, middleware};
use shutfast_api::{Cause, Code, Error};
use tower_service::Service;

use crate::app::App;
use crate::error::ApiError;
use crate::guard::{RequestGuard, guard};
use crate::virtual_hosts::VirtualHost;
use crate::{compat, console, ports, routes};

pub(crate) fn router(app: &Arc<App>) -> Router {
    let api = routes::api();
    let request_guard = Arc::new(RequestGuard {
        app: app.clone(),
        query_parameters: api.query_parameters,
    });
    let guarded = api
        .router
        .merge(compat::routes())
        .fallback(no_such_route)
        .method_not_allowed_fallback(wrong_method)
        .layer(middleware::from_fn_with_state(request_guard, guard))
        .with_state(app.clone());
    let routers = Arc::new(HostRouters {
        app: app.clone(),
        with_console: console::router(app).fallback_service(guarded.clone()),
        without_console: guarded,
    });
    Router::new().fallback(route_by_host).with_state(routers)
}

struct HostRouters {
    app: Arc<App>,
    with_console: Router,
    without_console: Router,
}

/// Every request comes here first. No route has been matched yet, so its path may still be changed.
async fn route_by_host(State(routers): State<Arc<HostRouters>>, mut request: Request) -> Response {
    let host = VirtualHost::of(&routers.app, &request);
    if let VirtualHost::SandboxPort { port, name } = &host {
        let key = format!("{port}-{name}");
        let url = routers.app.port_urls.lock().get(&key).cloned();
        if let Some(url) = url {
            return ports::answer_at_url(&routers.app, &url, request).await;
        }
    }
    if let Some(port) = compat::E2bPort::of(&host, request.headers()) {
        return port.answer(&routers.app, request).await;
    }
    let is_for_e2b = compat::move_beneath_e2b(&host, &mut request);
    let router = match host {
        _ if is_for_e2b => &routers.without_console,
        VirtualHost::Server => &routers.with_console,
        VirtualHost::BesideSandboxes => &routers.without_console,
        // A workload's pages have this origin, so it never serves the API or the console.
        VirtualHost::SandboxPort { .. } => return no_such_route().await.into_response(),
    };
    let Ok(response) = router.clone().call(request).await;
    response
}

async fn no_such_route() -> ApiError {
    routing_error(Code::NotFound, "there is no such route")
}

async fn wrong_method() -> ApiError {
    routing_error(
        Code::MethodNotAllowed,
        "this route does not take that method",
    )
}

fn routing_error(code: Code, message: &str) -> ApiError {
    let error = Error::new(code, message, "/openapi.json lists the routes");
    error.caused_by(Cause::SchemaMismatch).into()
}
