//! The Model Context Protocol, over HTTP and on standard input and output.

mod content;
mod edit;
mod handler;
mod http;
mod listing;
mod message;
mod stdio;
mod tools;

pub(super) use self::http::PROTOCOL;
pub(crate) use self::stdio::serve_mcp_on_stdio;
