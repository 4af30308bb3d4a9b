//! Sends a request that was allowed on to its server. Redirects go back to the client, which must ask again.

use std::io;
use std::sync::Arc;

use http_body_util::{Either, Full};
use hyper::body::{Bytes, Incoming};
use hyper::client::conn::http1;
use hyper::header::{self, HeaderValue};
use hyper::{HeaderMap, Method, Version};
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite};

use crate::dial::Route;
use crate::{Shared, tls};

const HOP_BY_HOP: [&str; 8] = [
    "connection",
    "expect",
    "keep-alive",
    "proxy-authenticate",
    "proxy-authorization",
    "proxy-connection",
    "te",
    "upgrade",
];

pub(crate) type Request = hyper::Request<Incoming>;
pub(crate) type Response = hyper::Response<Either<Incoming, Full<Bytes>>>;

pub(crate) struct Sender {
    requests: http1::SendRequest<Incoming>,
    /// The server has proved who it is.
    is_tls: bool,
}

pub(crate) async fn if_still_open(sender: Option<Sender>) -> Option<Sender> {
    let mut sender = sender?;
    sender.requests.ready().await.is_ok().then_some(sender)
}

fn remove_hop_by_hop(headers: &mut HeaderMap) {
    let listed = headers
        .get_all(header::CONNECTION)
        .iter()
        .flat_map(HeaderValue::to_str);
    let listed: Vec<String> = listed
        .flat_map(|names| names.split(','))
        .map(|name| name.trim().into())
        .collect();
    for name in listed.iter().map(String::as_str).chain(HOP_BY_HOP) {
        headers.remove(name);
    }
}

async fn handshake(
    shared: &Shared,
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
) -> io::Result<http1::SendRequest<Incoming>> {
    let shaken = http1::Builder::new()
        .preserve_header_case(true)
        .handshake(TokioIo::new(stream))
        .await;
    let (requests, connection) = shaken.map_err(io::Error::other)?;
    shared.spawn(connection);
    Ok(requests)
}

impl Sender {
    pub async fn open(shared: &Arc<Shared>, route: &Route, is_tls: bool) -> io::Result<Self> {
        let requests = if is_tls {
            let connector = tls::connector()
                .ok_or(io::Error::other("the host trusts no certificate authority"))?;
            let name = tls::server_name(&route.destination.host)?;
            handshake(
                shared,
                connector.connect(name, route.tunnel(shared).await?).await?,
            )
            .await
        } else {
            handshake(shared, route.connect(shared).await?).await
        }?;
        Ok(Self { requests, is_tls })
    }

    pub async fn send(
        &mut self,
        shared: &Shared,
        route: &Route,
        mut request: Request,
    ) -> io::Result<Response> {
        let destination = &route.destination;
        let is_usual = destination.port == if self.is_tls { 443 } else { 80 };
        let host = if is_usual {
            destination.host.to_string()
        } else {
            destination.to_string()
        };
        let query = request
            .uri()
            .query()
            .map(|query| format!("?{query}"))
            .unwrap_or_default();
        let mut target = format!("{}{query}", request.uri().path());
        // TRACE answers with the request's own headers.
        let may_carry_secrets = self.is_tls && request.method() != Method::TRACE;
        let headers = request.headers_mut();
        remove_hop_by_hop(headers);
        headers.insert(header::HOST, host.parse().map_err(io::Error::other)?);
        if may_carry_secrets {
            shared.secrets.put_in(headers, destination);
        }
        if let Some(hop) = route.hop.as_ref().filter(|_| !self.is_tls) {
            target = format!("http://{host}{target}");
            headers.extend(
                hop.authorization
                    .clone()
                    .map(|value| (header::PROXY_AUTHORIZATION, value)),
            );
        }
        *request.uri_mut() = target.parse().map_err(io::Error::other)?;
        *request.version_mut() = Version::HTTP_11;
        let mut response = self
            .requests
            .send_request(request)
            .await
            .map_err(io::Error::other)?;
        remove_hop_by_hop(response.headers_mut());
        Ok(response.map(Either::Left))
    }
}
