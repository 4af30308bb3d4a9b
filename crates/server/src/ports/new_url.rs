//! Makes the URL for a port.
//!
//! Browsers keep cookies by host and ignore the port, and a service worker outlives its server. So each URL has a
//! random host, which nothing else has or will have.

use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::extract::Request;
use axum::http::header;
use axum::http::request::Parts;
use shutfast_api::{Code, Error};
use shutfast_policy::SandboxDomain;
use shutfast_store::{Token, new_id};
use tokio::net::TcpListener;
use tokio::time::sleep;

use super::entry::answer_at_url;
use super::table::PortUrl;
use crate::app::App;
use crate::connections::{ClientConnection, ClientPlace, ServerListener};

/// How often a URL looks whether it has ended. Each request checks that for itself.
const CHECK_INTERVAL: Duration = Duration::from_secs(2);
/// How long a URL that has ended goes on answering with the reason.
const CLOSE_DELAY: Duration = Duration::from_secs(4);

/// Returns the same URL to the same token for as long as that URL lasts.
pub(crate) async fn url_for_port(
    app: &Arc<App>,
    request: &Parts,
    who: Token,
    sandbox: String,
    port: u16,
) -> Result<String, Error> {
    let domain = choose_domain(app, request)?;
    let (caller, id) = (who.clone(), sandbox.clone());
    app.blocking(move |app| app.service.sandboxes().allow_port(&caller, &id, port))
        .await?;

    let mut urls = app.port_urls.lock();
    let is_same = |url: &&Arc<PortUrl>| {
        url.who.id == who.id && url.sandbox == sandbox && url.port == port && url.domain == domain
    };
    if let Some(url) = urls.values().find(is_same) {
        return Ok(url.text());
    }
    let of_tenant = urls.values().filter(|url| url.who.tenant == who.tenant);
    app.service.quotas().check_port_urls(of_tenant.count())?;

    let (key, origin, listener) = match &domain {
        Some(domain) => {
            let key = format!("{port}-{}", random_digits()?);
            let origin = format!("{}://{key}.{}", domain.scheme(), domain.authority());
            (key, origin, ServerListener::None)
        }
        None => {
            let listening = urls.values().filter(|url| url.domain.is_none());
            app.service
                .quotas()
                .check_port_listeners(listening.count())?;
            let address = loop {
                let address = random_loopback_address()?;
                if !urls.contains_key(&address.to_string()) {
                    break address;
                }
            };
            let (origin, listener) = listen(address).map_err(cannot_listen)?;
            (address.to_string(), origin, ServerListener::Tcp(listener))
        }
    };
    let url = Arc::new(PortUrl {
        key,
        who,
        sandbox,
        port,
        domain,
        origin,
        secret: new_id("port")?,
    });
    urls.insert(url.key.clone(), url.clone());
    tokio::spawn(serve_until_ended(app.clone(), url.clone(), listener));
    Ok(url.text())
}

/// `None` stands for a loopback address, which serves only a caller on this machine.
fn choose_domain(app: &App, request: &Parts) -> Result<Option<SandboxDomain>, Error> {
    let connection = request.extensions.get::<Arc<ClientConnection>>();
    let place = connection.map_or(ClientPlace::Elsewhere, |connection| connection.place);
    let transport = app.transport.read();
    match (place, &transport.sandbox_domain) {
        (ClientPlace::UnixSocket, _) => Ok(None),
        (_, Some(domain)) => Ok(Some(domain.clone())),
        (ClientPlace::Loopback, None) if transport.tls.is_none() && !is_proxied(request) => {
            Ok(None)
        }
        _ => Err(Error::new(
            Code::Conflict,
            "a port needs a host of its own, and a server that is reached by a name, by TLS or from another machine has none to give",
            "the operator must set `sandbox_domain` under [server] to a domain whose every name leads to this server",
        )),
    }
}

/// Whether a request that came over loopback began somewhere else.
fn is_proxied(request: &Parts) -> bool {
    let host = request.headers.get(header::HOST);
    let named = host.and_then(|host| host.to_str().ok()?.parse().ok());
    let forwarded = ["forwarded", "x-forwarded-for", "x-forwarded-host"];
    !named.is_some_and(|named| shutfast_http::is_loopback(&named))
        || forwarded
            .iter()
            .any(|name| request.headers.contains_key(*name))
}

fn random_digits() -> Result<String, Error> {
    Ok(new_id("")?.replace('_', ""))
}

/// Linux answers at every address in 127.0.0.0/8. Other software uses the lowest ones.
fn random_loopback_address() -> Result<Ipv4Addr, Error> {
    let random = u32::from_str_radix(&random_digits()?[..8], 16).expect("an id is in hex");
    let [_, b, c, d] = random.to_be_bytes();
    Ok(Ipv4Addr::new(127, 16 + b % 239, c, 1 + d % 254))
}

/// Returns the origin too.
fn listen(address: Ipv4Addr) -> std::io::Result<(String, TcpListener)> {
    let listener = std::net::TcpListener::bind((address, 0))?;
    listener.set_nonblocking(true)?;
    let origin = format!("http://{}", listener.local_addr()?);
    Ok((origin, TcpListener::from_std(listener)?))
}

fn cannot_listen(error: std::io::Error) -> Error {
    Error::new(
        Code::ServerBusy,
        format!("cannot listen on a loopback address for the port: {error}"),
        "raise the limit on open files, or have the operator set `sandbox_domain` under [server]",
    )
}

async fn serve_until_ended(app: Arc<App>, url: Arc<PortUrl>, listener: ServerListener) {
    let (for_requests, own_url) = (app.clone(), url.clone());
    let router = Router::new().fallback(async move |request: Request| {
        answer_at_url(&for_requests, &own_url, request).await
    });
    let ended = async {
        while !has_ended(&app, &url) {
            sleep(CHECK_INTERVAL).await;
        }
        sleep(CLOSE_DELAY).await;
    };
    tokio::select! {
        () = app.connections.accept_from(&listener, &router, || None) => {}
        () = ended => {}
    }
    app.port_urls.lock().remove(&url.key);
}

/// A store that cannot be read for a moment does not end it.
fn has_ended(app: &App, url: &PortUrl) -> bool {
    let checked = app.service.callers().check_still_valid(&url.who.id);
    checked.is_err_and(|error| error.code == Code::Unauthorized)
        || !app.service.sandboxes().has(&url.who, &url.sandbox)
}
