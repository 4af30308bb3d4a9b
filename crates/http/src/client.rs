//! The asynchronous client.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use http_body_util::{Either, Full};
use hyper::body::{Bytes, Incoming};
use hyper::header::{self, HeaderValue};
use hyper::{Method, Request, Response, Uri};
use hyper_rustls::HttpsConnector;
use hyper_timeout::TimeoutConnector;
use hyper_util::client::legacy::Client;
use hyper_util::rt::{TokioExecutor, TokioTimer};
use shutfast_api::Error;

use crate::connector::TcpConnector;
use crate::tls;
use crate::upload::UploadBody;
use crate::upstream::UpstreamProxy;

const USER_AGENT: &str = concat!("shutfast/", env!("CARGO_PKG_VERSION"));
/// The most that a connection reads at once. A response's head must fit in it.
const MAX_BUFFER_BYTES: usize = 256 << 10;
const MAX_IDLE_CONNECTIONS: usize = 3;

pub(crate) type RequestBody = Either<Full<Bytes>, UploadBody>;

#[derive(Clone, Copy)]
pub struct ConnectionSettings {
    /// Covers the name's lookup, the TCP connection and the TLS handshake.
    pub connect_timeout: Duration,
    /// How long an unused connection is kept for the next request. With `None`, each request has its own.
    pub keep_idle: Option<Duration>,
}

/// A client of one server. Its connections are tasks of the Tokio runtime that it is called in.
pub struct HttpClient {
    client: Client<TimeoutConnector<HttpsConnector<TcpConnector>>, RequestBody>,
    /// Set only for plain HTTP. Inside a tunnel, the header would reach the server.
    proxy_authorization: Option<HeaderValue>,
}

/// Parses an `http` or `https` URL that has a host and no user name.
pub fn parse_url(text: &str) -> Option<Uri> {
    // Callers say what a URL must look like, which helps more than the parser's error.
    let url: Uri = text.parse().ok()?;
    let is_http = matches!(url.scheme_str(), Some("http" | "https"));
    let has_user = url.authority()?.as_str().contains('@');
    (is_http && !has_user).then_some(url)
}

/// Whether what is sent to this server stays on this host.
pub fn is_loopback(server: &Uri) -> bool {
    let host = server.host().unwrap_or_default().trim_matches(['[', ']']);
    let address = host.parse::<IpAddr>();
    host.eq_ignore_ascii_case("localhost") || address.is_ok_and(|address| address.is_loopback())
}

impl HttpClient {
    /// Fails if `server` needs TLS and this host trusts no certificate authority, or if its proxy cannot be used.
    pub fn new(server: &Uri, settings: ConnectionSettings) -> Result<Self, Error> {
        Self::at_addresses(server, None, settings)
    }

    pub(crate) fn at_addresses(
        server: &Uri,
        addresses: Option<Vec<SocketAddr>>,
        settings: ConnectionSettings,
    ) -> Result<Self, Error> {
        let proxy = UpstreamProxy::for_server(server)?;
        let mut proxy_authorization = None;
        let mut roots = Vec::new();
        if server.scheme_str() == Some("https") {
            roots = tls::host_roots();
            if roots.is_empty() {
                return Err(Error::invalid(
                    "it needs TLS, and this host trusts no certificate authority",
                    "install ca-certificates, or set SSL_CERT_FILE",
                ));
            }
        } else if let Some(proxy) = &proxy {
            proxy_authorization.clone_from(&proxy.authorization);
        }
        let tcp = TcpConnector { proxy, addresses };
        let https = HttpsConnector::from((tcp, tls::client_config(&roots)));
        let mut connector = TimeoutConnector::new(https);
        connector.set_connect_timeout(Some(settings.connect_timeout));

        let mut builder = Client::builder(TokioExecutor::new());
        builder.http1_max_buf_size(MAX_BUFFER_BYTES);
        match settings.keep_idle {
            Some(keep_idle) => builder
                .pool_max_idle_per_host(MAX_IDLE_CONNECTIONS)
                .pool_idle_timeout(keep_idle)
                .pool_timer(TokioTimer::new()),
            None => builder.pool_max_idle_per_host(0),
        };
        Ok(Self {
            client: builder.build(connector),
            proxy_authorization,
        })
    }

    /// Returns once the response's head has come, whatever its status. An error does not quote the URL.
    pub async fn send(&self, mut request: Request<Vec<u8>>) -> io::Result<Response<Incoming>> {
        // hyper leaves out a length of zero, and some reverse proxies insist on it.
        if matches!(*request.method(), Method::POST | Method::PUT) {
            let length = request.body().len().into();
            request.headers_mut().insert(header::CONTENT_LENGTH, length);
        }
        self.send_body(request.map(|bytes| Either::Left(bytes.into())))
            .await
    }

    pub(crate) fn send_body(
        &self,
        mut request: Request<RequestBody>,
    ) -> impl Future<Output = io::Result<Response<Incoming>>> + use<> {
        let user_agent = HeaderValue::from_static(USER_AGENT);
        request.headers_mut().insert(header::USER_AGENT, user_agent);
        if let Some(authorization) = self.proxy_authorization.clone() {
            request
                .headers_mut()
                .insert(header::PROXY_AUTHORIZATION, authorization);
        }
        let response = self.client.request(request);
        async { response.await.map_err(|error| root_cause(&error)) }
    }
}

/// hyper's own errors name only the step that failed, such as "client error (Connect)".
pub(crate) fn root_cause(mut error: &dyn std::error::Error) -> io::Error {
    while let Some(source) = error.source() {
        error = source;
    }
    io::Error::other(error.to_string())
}
