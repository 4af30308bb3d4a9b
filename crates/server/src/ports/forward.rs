//! Carries an authenticated request to a sandbox's port, on a connection of its own, and streams the answer back.

use std::sync::Arc;
use std::time::Instant;

use axum::body::Body;
use axum::extract::Request;
use axum::http::{HeaderValue, Method, StatusCode, Version, header};
use axum::response::{IntoResponse, Response};
use hyper::client::conn::http1;
use hyper_util::rt::TokioIo;
use shutfast_api::{Cause, Code, Error};
use shutfast_runtime::{ResetOnDrop, port_unreachable};
use shutfast_service::{Permit, SandboxPort};
use shutfast_store::Token;
use tokio::time::sleep;

use super::headers::{PublicAddress, change_request, change_response, is_websocket};
use crate::app::App;
use crate::connections::{BusyConnection, ClientConnection, MAX_HEADER_BYTES};
use crate::error::{ApiError, internal_error};
use crate::revocation::CHECK_INTERVAL;
use crate::upgrade::UpgradedPeer;

/// What stands for all of these requests in the metrics and the audit log.
const ROUTE: &str = "ANY (port)";

/// A request's right to reach a port.
pub(crate) struct PortVisit {
    pub who: Token,
    pub sandbox: String,
    pub port: u16,
    /// The path and the query for the server inside.
    pub target: String,
    pub address: PublicAddress,
}

/// All that is held for as long as a connection to a port is open.
struct PortSession {
    app: Arc<App>,
    token_id: String,
    port: SandboxPort,
    _reset: ResetOnDrop,
    _permit: Permit,
    _client: BusyConnection,
}

impl PortSession {
    /// Fails if the token or the sandbox is no longer there to be used.
    fn check(&self) -> Result<(), Error> {
        let callers = self.app.service.callers();
        callers.check_still_valid(&self.token_id)?;
        self.port.keep_in_use()
    }

    async fn ended(self: Arc<Self>) -> Error {
        loop {
            sleep(CHECK_INTERVAL).await;
            if let Err(error) = self.check() {
                return error;
            }
        }
    }
}

/// Forwards the request or refuses it, and counts the answer.
pub(crate) async fn answer_visit(
    app: &Arc<App>,
    visit: Result<PortVisit, Error>,
    request: Request,
) -> Response {
    let started = Instant::now();
    let who = visit.as_ref().ok().map(|visit| visit.who.clone());
    let answered = match visit {
        Ok(visit) => forward(app, visit, request).await,
        Err(error) => Err(error),
    };
    // Clients wait for a server by asking until it answers, so that is no refusal.
    let failure = answered.as_ref().err();
    let refusal = failure.filter(|error| error.cause != Cause::PortUnreachable);
    let code = refusal.map(|error| error.code);
    let response = answered.unwrap_or_else(error_response);
    // A workload chooses its statuses, so only their classes become labels.
    let class = response.status().as_u16() / 100 * 100;
    app.metrics
        .count_request(ROUTE, class, started.elapsed(), code);
    if let Some(code) = code {
        app.record_refusal(who, ROUTE.into(), code).await;
    }
    response
}

fn error_response(error: Error) -> Response {
    let is_unreachable = error.cause == Cause::PortUnreachable;
    let mut response = ApiError::from(error).into_response();
    if is_unreachable {
        *response.status_mut() = StatusCode::BAD_GATEWAY;
    }
    let headers = response.headers_mut();
    headers.remove(header::WWW_AUTHENTICATE);
    headers.insert(header::CACHE_CONTROL, HeaderValue::from_static("no-store"));
    response
}

async fn forward(app: &Arc<App>, visit: PortVisit, request: Request) -> Result<Response, Error> {
    let client = request.extensions().get::<Arc<ClientConnection>>();
    let client = client.cloned().ok_or_else(internal_error)?;
    let request = as_sent_inside(app, &visit, request)?;
    let wants_websocket = is_websocket(request.headers());

    let permit = app.service.quotas().admit_port_connection(&visit.who)?;
    let busy = client.mark_busy();
    let token_id = visit.who.id.clone();
    // The thread keeps the permit, or a client could take every thread by hanging up.
    let find_port = move |app: &App| {
        let sandboxes = app.service.sandboxes();
        let port = sandboxes.port(&visit.who, &visit.sandbox, visit.port)?;
        Ok((port, permit))
    };
    let (port, permit) = app.blocking(find_port).await?;
    let (socket, reset) = port.connector.connect().await?;
    let session = Arc::new(PortSession {
        app: app.clone(),
        token_id,
        port,
        _reset: reset,
        _permit: permit,
        _client: busy,
    });
    // Resuming and connecting may have taken a long time.
    session.check()?;

    let not_http = |error: hyper::Error| {
        let cause = format!("its server gave no HTTP answer ({error})");
        port_unreachable(
            visit.port,
            cause,
            "serve plain HTTP there, and see its output",
        )
    };
    let (mut sender, connection) = http1::Builder::new()
        .title_case_headers(true)
        .max_buf_size(2 * MAX_HEADER_BYTES)
        .handshake(TokioIo::new(socket))
        .await
        .map_err(not_http)?;
    let ended = session.clone().ended();
    // Dropping the connection cuts both bodies short, so that a part cannot pass for the whole.
    let driver = tokio::spawn(async move {
        tokio::select! {
            _ = connection.with_upgrades() => None,
            error = ended => Some(error),
        }
    });
    let mut response = match sender.send_request(request).await {
        Ok(response) => response,
        Err(error) => {
            let why_ended = driver.await.ok().flatten();
            return Err(why_ended.unwrap_or_else(|| not_http(error)));
        }
    };

    if response.status() == StatusCode::SWITCHING_PROTOCOLS {
        if !wants_websocket || !is_websocket(response.headers()) {
            let cause = "its server switched to a protocol that was not asked for";
            return Err(port_unreachable(
                visit.port,
                cause,
                "use HTTP or a WebSocket",
            ));
        }
        let upgraded = hyper::upgrade::on(&mut response).await.map_err(not_http)?;
        client.hand_over_to(UpgradedPeer {
            stream: Box::new(TokioIo::new(upgraded)),
            ended: Box::pin(async move { drop(session.ended().await) }),
        });
    } else {
        response.headers_mut().remove(header::UPGRADE);
    }
    change_response(response.headers_mut(), &visit.address, visit.port);
    *response.version_mut() = Version::HTTP_11;
    Ok(response.map(Body::new))
}

fn as_sent_inside(app: &App, visit: &PortVisit, mut request: Request) -> Result<Request, Error> {
    if request.method() == Method::CONNECT {
        let message = "a port's URL is not a proxy";
        return Err(Error::new(
            Code::MethodNotAllowed,
            message,
            "use a WebSocket",
        ));
    }
    let malformed = |_| Error::invalid("the request's path is malformed", "check the URL");
    *request.uri_mut() = visit.target.parse().map_err(malformed)?;
    *request.version_mut() = Version::HTTP_11;
    let is_own_token = |text: &str| app.service.callers().is_credential(text);
    change_request(
        request.headers_mut(),
        &visit.address,
        visit.port,
        is_own_token,
    );
    Ok(request)
}
