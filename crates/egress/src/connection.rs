//! An instance's connection to the proxy. Each request is parsed once, and decided before anything is dialled.

use std::convert::Infallible;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use http_body_util::{Either, Full};
use hyper::ext::ReasonPhrase;
use hyper::header::{self, HeaderValue};
use hyper::http::uri::Authority;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::upgrade::Upgraded;
use hyper::{Method, StatusCode};
use hyper_util::rt::{TokioIo, TokioTimer};
use shutfast_api::BlockedHost;
use shutfast_policy::Destination;
use tokio::io::{AsyncWriteExt, copy_bidirectional_with_sizes};
use tokio::net::TcpStream;
use tokio::sync::{Mutex, OwnedSemaphorePermit, Semaphore, SemaphorePermit};
use tokio_rustls::TlsAcceptor;

use crate::decisions::{ProxyDecision, blocked};
use crate::dial::{self, MeteredStream};
use crate::forward::{OutboundConnection, ProxyRequest, ProxyResponse, default_port};
use crate::route::Route;
use crate::state::{MAX_CONNECTIONS_PER_INSTANCE, ProxyState};

const MAX_HEAD_BYTES: usize = 64 << 10;
const MAX_SHOWN_HOST_CHARACTERS: usize = 260;
const HEAD_TIMEOUT: Duration = Duration::from_secs(30);
const DIAL_TIMEOUT: Duration = Duration::from_secs(30);
const UPLOAD_BUFFER_BYTES: usize = 32 << 10;
const DOWNLOAD_BUFFER_BYTES: usize = 256 << 10;
const TOO_MANY_CONNECTIONS: &[u8] =
    b"HTTP/1.1 429 shutfast: this sandbox has too many connections open\r\n\
      Retry-After: 1\r\nConnection: close\r\nContent-Length: 0\r\n\r\n";

/// The limit for all of this process's instances together, so that they cannot use up its descriptors.
static ALL_CONNECTIONS: Semaphore = Semaphore::const_new(8192);
/// An instance may hold this many times the connections that are left for the others.
const SHARE_RATIO: usize = 3;

/// Lowers the limit on the connections of all instances together. Call it before any proxy is made.
pub fn limit_connections(max: usize) {
    let excess = ALL_CONNECTIONS.available_permits().saturating_sub(max);
    ALL_CONNECTIONS.forget_permits(excess);
}

/// It counts against the connection limits until all the work that it began is over.
struct InboundConnection {
    state: Arc<ProxyState>,
    _instance_permit: OwnedSemaphorePermit,
    _process_permit: SemaphorePermit<'static>,
}

/// A tunnel whose TLS the proxy terminates, so that it can put a secret into each request.
struct InterceptedTunnel {
    inbound: Arc<InboundConnection>,
    route: Route,
    /// The connection to the server, which is kept between requests.
    outbound: Mutex<Option<OutboundConnection>>,
}

/// Why a request got no response from its server.
struct ProxyError {
    status: StatusCode,
    message: String,
}

pub(crate) fn serve(state: &Arc<ProxyState>, mut socket: TcpStream) {
    let Some(connection) = InboundConnection::admit(state) else {
        state.record_limit(BlockedHost {
            host: "*".into(),
            port: 0,
            reason: "the sandbox, or the whole server, has too many connections open".into(),
            grant: None,
        });
        state.spawn(async move { socket.write_all(TOO_MANY_CONNECTIONS).await });
        return;
    };
    let service = service_fn(move |request| respond(connection.clone().handle(request)));
    let serving = http_server().serve_connection(TokioIo::new(socket), service);
    state.spawn(serving.with_upgrades());
}

impl InboundConnection {
    /// Returns `None` if either connection limit has been reached.
    fn admit(state: &Arc<ProxyState>) -> Option<Arc<Self>> {
        let held = MAX_CONNECTIONS_PER_INSTANCE - state.connections.available_permits();
        if held > SHARE_RATIO * ALL_CONNECTIONS.available_permits() {
            return None;
        }
        let Ok(instance_permit) = state.connections.clone().try_acquire_owned() else {
            return None;
        };
        let Ok(process_permit) = ALL_CONNECTIONS.try_acquire() else {
            return None;
        };
        Some(Arc::new(Self {
            state: state.clone(),
            _instance_permit: instance_permit,
            _process_permit: process_permit,
        }))
    }

    async fn handle(self: Arc<Self>, request: ProxyRequest) -> Result<ProxyResponse, ProxyError> {
        let is_connect = request.method() == Method::CONNECT;
        let scheme = request.uri().scheme_str();
        let is_proxy_request = is_connect || matches!(scheme, Some("http" | "https"));
        let Some(authority) = request.uri().authority().filter(|_| is_proxy_request) else {
            return Err(ProxyError {
                status: StatusCode::BAD_REQUEST,
                message: "this is a proxy: send CONNECT, or a whole URL".into(),
            });
        };
        let is_tls = is_connect || scheme == Some("https");
        let destination = self.destination(&request, authority, is_tls);
        let route = self
            .decide(is_tls, move |state| {
                Route::find(state, destination?, is_tls)
            })
            .await?;
        if is_connect {
            return self.open_tunnel(request, route).await;
        }
        let opening = OutboundConnection::open(&self.state, &route, is_tls);
        let mut outbound = with_dial_timeout(&route, opening).await?;
        let response = outbound.send(&self.state, &route, request).await;
        response.map_err(|error| ProxyError::unreachable(&route, &error))
    }

    /// Where the request is for, unless it is one that is blocked whatever the allow-list says.
    fn destination(
        &self,
        request: &ProxyRequest,
        authority: &Authority,
        is_tls: bool,
    ) -> Result<Destination, BlockedHost> {
        let port = default_port(is_tls);
        let destination =
            Destination::parse(authority.as_str(), port).map_err(|cause| BlockedHost {
                host: authority
                    .host()
                    .chars()
                    .take(MAX_SHOWN_HOST_CHARACTERS)
                    .collect(),
                port: authority.port_u16().unwrap_or(port),
                reason: cause.into(),
                grant: None,
            })?;
        if request.method() != Method::CONNECT {
            check_host_names(request, &destination, port)?;
        }
        // An upstream proxy may answer TRACE itself, with the request's headers, and so with its own password.
        if request.method() == Method::TRACE && self.state.upstream.is_used() {
            let reason = "TRACE is not sent through an upstream proxy";
            return Err(blocked(&destination, reason));
        }
        Ok(destination)
    }

    /// Calls `find_route`, which may block, and records its decision. A route is returned only once it is recorded.
    async fn decide(
        self: &Arc<Self>,
        is_tls: bool,
        find_route: impl FnOnce(&ProxyState) -> Result<Route, BlockedHost> + Send + 'static,
    ) -> Result<Route, ProxyError> {
        let connection = self.clone();
        let turn = self.state.decisions.wait_for_turn().await;
        let recorded = tokio::task::spawn_blocking(move || {
            let _turn = turn;
            let state = &connection.state;
            let route = find_route(state);
            let decision = match &route {
                Ok(route) => allowed(state, route, is_tls),
                Err(blocked) => {
                    state.decisions.remember(blocked.clone());
                    ProxyDecision::from(blocked)
                }
            };
            state.decisions.record(&decision).map(|()| route)
        });
        match recorded.await {
            Ok(Ok(route)) => route.map_err(ProxyError::forbidden),
            // The recorder failed or panicked. Its own error is not for the workload to read.
            Ok(Err(_)) | Err(_) => Err(ProxyError {
                status: StatusCode::SERVICE_UNAVAILABLE,
                message: "the audit log cannot be written".into(),
            }),
        }
    }

    /// Answers CONNECT. The tunnel itself is a task, which starts once the client has the response.
    async fn open_tunnel(
        self: Arc<Self>,
        request: ProxyRequest,
        route: Route,
    ) -> Result<ProxyResponse, ProxyError> {
        let state = self.state.clone();
        if let Some(acceptor) = state.secrets.acceptor_for(&route.destination) {
            let tunnel = Arc::new(InterceptedTunnel {
                inbound: self,
                route,
                outbound: Mutex::new(None),
            });
            state.spawn(tunnel.serve(request, acceptor));
        } else {
            let server = with_dial_timeout(&route, dial::tunnel(&state, &route)).await?;
            state.spawn(self.copy_tunnel(request, server));
        }
        Ok(ProxyResponse::new(Either::Right(Full::default())))
    }

    /// It takes `self` so that the connection's permits are held until the tunnel closes.
    async fn copy_tunnel(
        self: Arc<Self>,
        connect: ProxyRequest,
        mut server: MeteredStream,
    ) -> io::Result<()> {
        let mut client = upgrade(connect).await?;
        copy_bidirectional_with_sizes(
            &mut client,
            &mut server,
            UPLOAD_BUFFER_BYTES,
            DOWNLOAD_BUFFER_BYTES,
        )
        .await?;
        Ok(())
    }
}

impl InterceptedTunnel {
    async fn serve(
        self: Arc<Self>,
        connect: ProxyRequest,
        acceptor: TlsAcceptor,
    ) -> io::Result<()> {
        let client = upgrade(connect).await?;
        let client = tokio::time::timeout(HEAD_TIMEOUT, acceptor.accept(client)).await??;
        let service = service_fn(move |request| respond(self.clone().handle(request)));
        let serving = http_server().serve_connection(TokioIo::new(client), service);
        serving.await.map_err(io::Error::other)
    }

    async fn handle(self: Arc<Self>, request: ProxyRequest) -> Result<ProxyResponse, ProxyError> {
        let state = &self.inbound.state;
        let route = &self.route;
        let mut kept = self.outbound.lock().await;
        // Each use of a secret is a decision of its own.
        let checked = self.check(&request).map(|()| route.clone());
        self.inbound.decide(true, |_| checked).await?;
        let mut reusable = kept.take();
        if let Some(outbound) = &mut reusable
            && !outbound.is_reusable().await
        {
            reusable = None;
        }
        let outbound = match reusable {
            Some(outbound) => outbound,
            None => with_dial_timeout(route, OutboundConnection::open(state, route, true)).await?,
        };
        let response = kept.insert(outbound).send(state, route, request).await;
        response.map_err(|error| ProxyError::unreachable(route, &error))
    }

    fn check(&self, request: &ProxyRequest) -> Result<(), BlockedHost> {
        let destination = &self.route.destination;
        check_host_names(request, destination, default_port(true))?;
        if request.method() == Method::CONNECT {
            return Err(blocked(destination, "a tunnel cannot hold another"));
        }
        Ok(())
    }
}

impl ProxyError {
    fn unreachable(route: &Route, error: &io::Error) -> Self {
        Self {
            status: StatusCode::BAD_GATEWAY,
            message: format!("{} could not be reached: {error}", route.destination),
        }
    }

    fn forbidden(blocked: BlockedHost) -> Self {
        let mut message = format!(
            "{}:{} was blocked: {}",
            blocked.host, blocked.port, blocked.reason
        );
        if let Some(grant) = blocked.grant {
            message += &format!("; the operator can allow {grant}");
        }
        Self {
            status: StatusCode::FORBIDDEN,
            message,
        }
    }

    fn into_response(self) -> ProxyResponse {
        let printable = self
            .message
            .replace(|c: char| !c.is_ascii() || c.is_control(), "?");
        let text = format!("shutfast: {printable}");
        let mut response = ProxyResponse::new(Either::Right(format!("{text}\n").into()));
        *response.status_mut() = self.status;
        let content_type = HeaderValue::from_static("text/plain");
        response
            .headers_mut()
            .insert(header::CONTENT_TYPE, content_type);
        // When CONNECT is refused, clients show only the reason phrase.
        let phrase = format!(
            "{} ({text})",
            self.status.canonical_reason().unwrap_or_default()
        );
        let phrase = ReasonPhrase::try_from(phrase).expect("it is printable ASCII");
        response.extensions_mut().insert(phrase);
        response
    }
}

fn http_server() -> http1::Builder {
    let mut builder = http1::Builder::new();
    builder
        .timer(TokioTimer::new())
        .header_read_timeout(HEAD_TIMEOUT)
        .max_buf_size(MAX_HEAD_BYTES)
        .preserve_header_case(true)
        .auto_date_header(false);
    builder
}

async fn respond(
    handling: impl Future<Output = Result<ProxyResponse, ProxyError>>,
) -> Result<ProxyResponse, Infallible> {
    Ok(handling.await.unwrap_or_else(ProxyError::into_response))
}

/// Waits for the raw connection that follows a successful CONNECT.
async fn upgrade(connect: ProxyRequest) -> io::Result<TokioIo<Upgraded>> {
    let upgraded = hyper::upgrade::on(connect).await;
    upgraded.map(TokioIo::new).map_err(io::Error::other)
}

async fn with_dial_timeout<T>(
    route: &Route,
    dialling: impl Future<Output = io::Result<T>>,
) -> Result<T, ProxyError> {
    let dialled = match tokio::time::timeout(DIAL_TIMEOUT, dialling).await {
        Ok(dialled) => dialled,
        Err(_elapsed) => Err(io::ErrorKind::TimedOut.into()),
    };
    dialled.map_err(|error| ProxyError::unreachable(route, &error))
}

/// One server can hold many sites, so a request must name the one that was allowed, and no other.
fn check_host_names(
    request: &ProxyRequest,
    destination: &Destination,
    default_port: u16,
) -> Result<(), BlockedHost> {
    let is_allowed =
        |name: &str| Destination::parse(name, default_port).as_ref() == Ok(destination);
    let mut host_headers = request.headers().get_all(header::HOST).iter();
    let headers_match = host_headers.all(|host| host.to_str().is_ok_and(is_allowed));
    let authority = request.uri().authority();
    let url_matches = authority.is_none_or(|authority| is_allowed(authority.as_str()));
    if !headers_match || !url_matches {
        let reason = "the request's Host header names another host";
        return Err(blocked(destination, reason));
    }
    Ok(())
}

fn allowed(state: &ProxyState, route: &Route, is_tls: bool) -> ProxyDecision {
    let secrets = if is_tls {
        state.secrets.names_for(&route.destination)
    } else {
        Vec::new()
    };
    ProxyDecision {
        host: route.destination.host.to_string(),
        port: route.destination.port,
        allowed: true,
        reason: None,
        addresses: route.addresses.clone(),
        secrets,
    }
}
