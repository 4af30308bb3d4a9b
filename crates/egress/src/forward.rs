//! Sends an allowed request on to its server. A redirect goes back to the client, whose next request is checked too.

use std::io;
use std::sync::Arc;

use http_body_util::{Either, Full};
use hyper::body::{Bytes, Incoming};
use hyper::client::conn::http1;
use hyper::{Method, Version, header};
use hyper_util::rt::TokioIo;
use shutfast_http::remove_hop_by_hop;
use tokio::io::{AsyncRead, AsyncWrite};

use crate::route::Route;
use crate::state::ProxyState;
use crate::{dial, tls};

pub(crate) type ProxyRequest = hyper::Request<Incoming>;
/// The body is either a server's or the proxy's own.
pub(crate) type ProxyResponse = hyper::Response<Either<Incoming, Full<Bytes>>>;

pub(crate) fn default_port(is_tls: bool) -> u16 {
    if is_tls { 443 } else { 80 }
}

/// An HTTP connection along a route.
pub(crate) struct OutboundConnection {
    sender: http1::SendRequest<Incoming>,
    /// If so, the server's certificate has been verified.
    is_tls: bool,
}

impl OutboundConnection {
    pub async fn open(state: &Arc<ProxyState>, route: &Route, is_tls: bool) -> io::Result<Self> {
        let sender = if is_tls {
            let connector = tls::connector()?;
            let name = tls::server_name(&route.destination.host)?;
            let stream = dial::tunnel(state, route).await?;
            handshake(state, connector.connect(name, stream).await?).await?
        } else {
            handshake(state, dial::connect(state, route).await?).await?
        };
        Ok(Self { sender, is_tls })
    }

    /// Waits until the connection can take another request. Returns false if it has closed.
    pub async fn is_reusable(&mut self) -> bool {
        self.sender.ready().await.is_ok()
    }

    pub async fn send(
        &mut self,
        state: &ProxyState,
        route: &Route,
        mut request: ProxyRequest,
    ) -> io::Result<ProxyResponse> {
        let destination = &route.destination;
        let host = if destination.port == default_port(self.is_tls) {
            destination.host.to_string()
        } else {
            destination.to_string()
        };
        let mut target = request.uri().path().to_owned();
        if let Some(query) = request.uri().query() {
            target = format!("{target}?{query}");
        }
        // The response to TRACE repeats the request's headers.
        let may_carry_secrets = self.is_tls && request.method() != Method::TRACE;
        let headers = request.headers_mut();
        remove_hop_by_hop(headers);
        headers.insert(header::HOST, host.parse().map_err(io::Error::other)?);
        if may_carry_secrets {
            state.secrets.substitute(headers, destination);
        }
        // Without TLS there is no tunnel, so the request is addressed to the upstream proxy.
        if !self.is_tls
            && let Some(upstream) = &route.upstream
        {
            target = format!("http://{host}{target}");
            if let Some(authorization) = &upstream.authorization {
                headers.append(header::PROXY_AUTHORIZATION, authorization.clone());
            }
        }
        *request.uri_mut() = target.parse().map_err(io::Error::other)?;
        *request.version_mut() = Version::HTTP_11;
        let response = self.sender.send_request(request).await;
        let mut response = response.map_err(io::Error::other)?;
        remove_hop_by_hop(response.headers_mut());
        Ok(response.map(Either::Left))
    }
}

async fn handshake(
    state: &ProxyState,
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
) -> io::Result<http1::SendRequest<Incoming>> {
    let (sender, connection) = http1::Builder::new()
        .preserve_header_case(true)
        .handshake(TokioIo::new(stream))
        .await
        .map_err(io::Error::other)?;
    state.spawn(connection);
    Ok(sender)
}
