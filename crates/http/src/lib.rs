//! The HTTP/1.1 client that the `remote` back end, the webhook and the image store use.
//!
//! It verifies servers against this host's certificate authorities. It follows no redirect, so a request and
//! its credentials go only to the URL that the operator gave, through the proxy that the environment names for it.

mod blocking;
mod client;
mod connector;
mod hop_by_hop;
#[cfg(test)]
mod tests;
pub mod tls;
mod upload;
mod upstream;

pub use blocking::{BlockingClient, BodyReader};
pub use client::{ConnectionSettings, HttpClient, is_loopback, parse_url};
pub use connector::TcpConnector;
pub use hop_by_hop::remove_hop_by_hop;
pub use hyper::{Method, Request, Response, StatusCode, Uri, header};
pub use upstream::{UpstreamProxies, UpstreamProxy};
