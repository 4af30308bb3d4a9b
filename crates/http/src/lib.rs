//! The HTTP/1.1 client that the `remote` back end and the webhook use.
//!
//! It verifies servers against this host's certificate authorities. It follows no redirect and uses no proxy, so a
//! request and its credentials go only to the URL that the operator gave.

mod blocking;
mod client;
#[cfg(test)]
mod tests;
pub mod tls;
mod upload;

pub use blocking::{BlockingClient, BodyReader};
pub use client::{ConnectionSettings, HttpClient, parse_url};
pub use hyper::{Method, Request, Response, StatusCode, Uri, header};
