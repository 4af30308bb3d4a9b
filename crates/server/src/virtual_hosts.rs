//! What a request's `Host` names: the server itself, or something beneath the domain of its sandboxes.

use axum::extract::Request;
use axum::http::{HeaderMap, header};
use shutfast_policy::{Destination, Host, SandboxDomain};

use crate::app::App;

/// `router.rs` acts on this before any route is matched.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum VirtualHost {
    /// The API and the console.
    Server,
    /// `PORT-NAME.DOMAIN`. The name is in lower case.
    SandboxPort { port: u16, name: String },
    /// The configured domain itself, or any other name beneath it, such as `api.DOMAIN`. A workload's page can
    /// set cookies for these, so the console is not served there.
    BesideSandboxes,
}

impl VirtualHost {
    pub fn of(app: &App, request: &Request) -> Self {
        let Some(Host::Name(name)) = destination(request.headers()).map(|it| it.host) else {
            return Self::Server;
        };
        let configured = app.transport.read().sandbox_domain.clone();
        let localhost = SandboxDomain::localhost(None, false);
        let domain = configured.as_ref().unwrap_or(&localhost);
        let subdomain = domain.subdomain_of(&name);
        if let Some(port) = subdomain.and_then(Self::sandbox_port) {
            return port;
        }
        // Browsers take each name beneath `localhost` for a site of its own.
        let shares_cookies = domain.name != localhost.name;
        if shares_cookies && (subdomain.is_some() || name == domain.name) {
            return Self::BesideSandboxes;
        }
        Self::Server
    }

    fn sandbox_port(subdomain: &str) -> Option<Self> {
        let (digits, name) = subdomain.split_once('-')?;
        let port: u16 = digits.parse().ok()?;
        // Each port has one spelling, so that it has one origin.
        (port.to_string() == digits).then(|| Self::SandboxPort {
            port,
            name: name.into(),
        })
    }
}

/// The domain to tell a client. With none in the config, it is `localhost` at the port that the client used.
pub(crate) fn sandbox_domain(app: &App, headers: &HeaderMap) -> SandboxDomain {
    let transport = app.transport.read();
    transport.sandbox_domain.clone().unwrap_or_else(|| {
        let port = destination(headers).map(|destination| destination.port);
        SandboxDomain::localhost(port.filter(|port| *port != 0), transport.tls.is_some())
    })
}

/// The port is 0 if the header has none.
fn destination(headers: &HeaderMap) -> Option<Destination> {
    let authority = headers.get(header::HOST)?.to_str().ok()?;
    Destination::parse(authority, 0).ok()
}
