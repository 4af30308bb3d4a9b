//! A sandbox's connection to the proxy. Each request is parsed once, and decided before anything is dialled.

use std::convert::Infallible;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use http_body_util::{Either, Full};
use hyper::ext::ReasonPhrase;
use hyper::header::{self, HeaderValue};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, StatusCode};
use hyper_util::rt::{TokioIo, TokioTimer};
use shutfast_api::BlockedHost;
use shutfast_policy::Destination;
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;
use tokio::sync::{Mutex, OwnedSemaphorePermit, SemaphorePermit};
use tokio_rustls::TlsAcceptor;

use crate::dial::{Route, TIMEOUT, blocked};
use crate::forward::{self, Request, Response, Sender};
use crate::{ALL_CONNECTIONS, Decision, Shared};

const MAX_HEAD_BYTES: usize = 64 << 10;
const MAX_SHOWN_CHARACTERS: usize = 260;
const HEAD_TIMEOUT: Duration = Duration::from_secs(30);
const UPLOAD_BUFFER: usize = 32 << 10;
const DOWNLOAD_BUFFER: usize = 256 << 10;
const TOO_MANY: &[u8] = b"HTTP/1.1 429 shutfast: this sandbox has too many connections open\r\n\
                          Retry-After: 1\r\nConnection: close\r\nContent-Length: 0\r\n\r\n";

/// It keeps its place in the limits until all the work that it began is over.
struct Client {
    shared: Arc<Shared>,
    _places: (OwnedSemaphorePermit, SemaphorePermit<'static>),
}

pub(crate) fn serve(shared: &Arc<Shared>, mut socket: TcpStream) {
    let (Ok(own), Ok(common)) = (
        shared.connections.clone().try_acquire_owned(),
        ALL_CONNECTIONS.try_acquire(),
    ) else {
        let reason = "the sandbox, or the whole server, has too many connections open".into();
        shared.note_limit(BlockedHost {
            host: "*".into(),
            port: 0,
            reason,
            grant: None,
        });
        return shared.spawn(async move { socket.write_all(TOO_MANY).await });
    };
    let client = Arc::new(Client {
        shared: shared.clone(),
        _places: (own, common),
    });
    let service = service_fn(move |request| answer(client.clone().handle(request)));
    shared.spawn(
        server()
            .serve_connection(TokioIo::new(socket), service)
            .with_upgrades(),
    );
}

fn server() -> http1::Builder {
    let mut builder = http1::Builder::new();
    builder
        .timer(TokioTimer::new())
        .header_read_timeout(HEAD_TIMEOUT)
        .max_buf_size(MAX_HEAD_BYTES);
    builder.preserve_header_case(true).auto_date_header(false);
    builder
}

/// Why a request got no answer from its server.
struct Failure(StatusCode, String);

async fn answer(
    work: impl Future<Output = Result<Response, Failure>>,
) -> Result<Response, Infallible> {
    Ok(work.await.unwrap_or_else(|Failure(status, why)| {
        let text = format!(
            "shutfast: {}",
            why.replace(|c: char| !c.is_ascii() || c.is_control(), "?")
        );
        let mut response = Response::new(Either::Right(format!("{text}\n").into()));
        *response.status_mut() = status;
        response
            .headers_mut()
            .insert(header::CONTENT_TYPE, HeaderValue::from_static("text/plain"));
        // Of a refused CONNECT, clients show only this.
        let phrase = format!("{} ({text})", status.canonical_reason().unwrap_or_default());
        response
            .extensions_mut()
            .insert(ReasonPhrase::try_from(phrase).expect("it is printable ASCII"));
        response
    }))
}

fn unreachable(destination: &Destination, error: io::Error) -> Failure {
    Failure(
        StatusCode::BAD_GATEWAY,
        format!("{destination} could not be reached: {error}"),
    )
}

async fn patiently<T>(
    route: &Route,
    work: impl Future<Output = io::Result<T>>,
) -> Result<T, Failure> {
    let done = tokio::time::timeout(TIMEOUT, work)
        .await
        .unwrap_or(Err(io::ErrorKind::TimedOut.into()));
    done.map_err(|error| unreachable(&route.destination, error))
}

/// One server can hold many sites, so a request must name the one that was allowed, and no other.
fn check_names(
    request: &Request,
    destination: &Destination,
    usual_port: u16,
) -> Result<(), BlockedHost> {
    let headers = request
        .headers()
        .get_all(header::HOST)
        .iter()
        .map(|host| host.to_str().unwrap_or_default());
    let mut names = headers.chain(
        request
            .uri()
            .authority()
            .map(|authority| authority.as_str()),
    );
    if names.all(|name| Destination::parse(name, usual_port).as_ref() == Ok(destination)) {
        return Ok(());
    }
    Err(blocked(
        destination,
        "the request's Host header names another host".into(),
        None,
    ))
}

impl Client {
    async fn handle(self: Arc<Self>, request: Request) -> Result<Response, Failure> {
        let (uri, is_connect) = (request.uri(), request.method() == Method::CONNECT);
        let (Some(authority), true) = (
            uri.authority(),
            is_connect || matches!(uri.scheme_str(), Some("http" | "https")),
        ) else {
            return Err(Failure(
                StatusCode::BAD_REQUEST,
                "this is a proxy: send CONNECT, or a whole URL".into(),
            ));
        };
        let is_tls = is_connect || uri.scheme_str() == Some("https");
        let usual_port = if is_tls { 443 } else { 80 };
        let destination =
            Destination::parse(authority.as_str(), usual_port).map_err(|cause| BlockedHost {
                host: authority
                    .host()
                    .chars()
                    .take(MAX_SHOWN_CHARACTERS)
                    .collect(),
                port: authority.port_u16().unwrap_or(usual_port),
                reason: cause.into(),
                grant: None,
            });
        let destination = destination.and_then(|destination| match is_connect {
            true => Ok(destination),
            false => check_names(&request, &destination, usual_port).map(|()| destination),
        });
        let destination = destination.and_then(|destination| {
            // A proxy may answer TRACE itself, with the request's headers, and so with its own password.
            match request.method() == Method::TRACE && self.shared.upstream.is_used() {
                true => Err(blocked(
                    &destination,
                    "TRACE is not sent through an upstream proxy".into(),
                    None,
                )),
                false => Ok(destination),
            }
        });
        let route = self
            .decide(is_tls, move |shared| {
                Route::find(shared, destination?, is_tls)
            })
            .await?;
        if is_connect {
            return self.tunnel(request, route).await;
        }
        let mut sender = patiently(&route, Sender::open(&self.shared, &route, is_tls)).await?;
        sender
            .send(&self.shared, &route, request)
            .await
            .map_err(|error| unreachable(&route.destination, error))
    }

    /// `judge` may block. Nothing is returned that has not been recorded.
    async fn decide(
        self: &Arc<Self>,
        is_tls: bool,
        judge: impl FnOnce(&Shared) -> Result<Route, BlockedHost> + Send + 'static,
    ) -> Result<Route, Failure> {
        let (client, turn) = (self.clone(), self.shared.decisions.await_turn().await);
        let decided = tokio::task::spawn_blocking(move || {
            let (shared, _turn) = (&client.shared, turn);
            let route = judge(shared);
            let decision = match &route {
                Ok(Route {
                    destination,
                    addresses,
                    ..
                }) => Decision {
                    host: destination.host.to_string(),
                    port: destination.port,
                    allowed: true,
                    reason: None,
                    addresses: addresses.clone(),
                    secrets: if is_tls {
                        shared.secrets.names_for(destination)
                    } else {
                        Vec::new()
                    },
                },
                Err(blocked) => {
                    shared.decisions.remember(blocked.clone());
                    blocked.into()
                }
            };
            shared.decisions.record(&decision).map(|()| route)
        });
        let Ok(Ok(route)) = decided.await else {
            return Err(Failure(
                StatusCode::SERVICE_UNAVAILABLE,
                "the audit log cannot be written".into(),
            ));
        };
        route.map_err(
            |BlockedHost {
                 host,
                 port,
                 reason,
                 grant,
             }| {
                let remedy = grant
                    .map(|grant| format!("; the operator can allow {grant}"))
                    .unwrap_or_default();
                Failure(
                    StatusCode::FORBIDDEN,
                    format!("{host}:{port} was blocked: {reason}{remedy}"),
                )
            },
        )
    }

    async fn tunnel(self: Arc<Self>, request: Request, route: Route) -> Result<Response, Failure> {
        let shared = self.shared.clone();
        if let Some(acceptor) = shared.secrets.acceptor_for(&route.destination) {
            shared.spawn(self.intercept(request, route, acceptor));
        } else {
            let mut server = patiently(&route, route.tunnel(&shared)).await?;
            shared.spawn(async move {
                let (_client, upgraded) = (
                    self,
                    hyper::upgrade::on(request)
                        .await
                        .map_err(io::Error::other)?,
                );
                let mut inside = TokioIo::new(upgraded);
                tokio::io::copy_bidirectional_with_sizes(
                    &mut inside,
                    &mut server,
                    UPLOAD_BUFFER,
                    DOWNLOAD_BUFFER,
                )
                .await
            });
        }
        Ok(Response::new(Either::Right(Full::default())))
    }

    /// Ends the client's TLS, so that a secret can be put into each request.
    async fn intercept(
        self: Arc<Self>,
        request: Request,
        route: Route,
        acceptor: TlsAcceptor,
    ) -> io::Result<()> {
        let upgraded = TokioIo::new(
            hyper::upgrade::on(request)
                .await
                .map_err(io::Error::other)?,
        );
        let inside = tokio::time::timeout(HEAD_TIMEOUT, acceptor.accept(upgraded)).await??;
        let session = Arc::new((route, Mutex::new(None)));
        let service = service_fn(move |request| {
            let (client, session) = (self.clone(), session.clone());
            answer(async move {
                client
                    .relay(request, &session.0, &mut *session.1.lock().await)
                    .await
            })
        });
        server()
            .serve_connection(TokioIo::new(inside), service)
            .await
            .map_err(io::Error::other)
    }

    async fn relay(
        self: &Arc<Self>,
        request: Request,
        route: &Route,
        kept: &mut Option<Sender>,
    ) -> Result<Response, Failure> {
        let destination = &route.destination;
        let checked =
            check_names(&request, destination, 443).and_then(|()| match *request.method() {
                Method::CONNECT => Err(blocked(
                    destination,
                    "a tunnel cannot hold another".into(),
                    None,
                )),
                _ => Ok(()),
            });
        // Each use of a secret is a decision of its own.
        let same = route.clone();
        self.decide(true, |_| checked.map(|()| same)).await?;
        let sender = match forward::if_still_open(kept.take()).await {
            Some(sender) => sender,
            None => patiently(route, Sender::open(&self.shared, route, true)).await?,
        };
        kept.insert(sender)
            .send(&self.shared, route, request)
            .await
            .map_err(|error| unreachable(destination, error))
    }
}
