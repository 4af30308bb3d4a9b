//! The URLs that have been given out for ports. They are kept in memory, since a restart ends every server inside.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;
use shutfast_policy::SandboxDomain;
use shutfast_store::Token;

/// Every URL, by its key.
pub(crate) type PortUrls = Mutex<HashMap<String, Arc<PortUrl>>>;

pub(crate) struct PortUrl {
    /// What no other URL's host has: a random name beneath the domain, or a random loopback address.
    pub key: String,
    /// The token that asked for it.
    pub who: Token,
    pub sandbox: String,
    pub port: u16,
    /// Absent if it has a listener of its own.
    pub domain: Option<SandboxDomain>,
    /// The scheme, the host and the port.
    pub origin: String,
    /// It is the first segment of the URL's path, and the value of a browser's cookie.
    pub secret: String,
}

impl PortUrl {
    /// With the final slash, a relative reference resolves beneath the secret.
    pub fn text(&self) -> String {
        format!("{}/{}/", self.origin, self.secret)
    }
}
