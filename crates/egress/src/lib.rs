//! The allow-list proxy: a sandbox's only way out. It runs on the host, one for each box.

mod addresses;
mod decisions;
mod dial;
mod forward;
mod requests;
mod secrets;
#[cfg(test)]
mod tests;
pub mod tls;
mod upstream;

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

pub use decisions::{Decision, Recorder};
use shutfast_api::{BlockedHost, Error};
use shutfast_policy::{Host, Network};
use tokio::net::{TcpListener, TcpStream};
use tokio::runtime::Runtime;
use tokio::sync::{Semaphore, watch};

use crate::decisions::Decisions;
use crate::secrets::Secrets;
use crate::upstream::Upstream;

/// For one box.
pub const MAX_CONNECTIONS: usize = 256;
/// For all of this process's boxes, so that they cannot use up its descriptors.
static ALL_CONNECTIONS: Semaphore = Semaphore::const_new(8192);
const MAX_THREADS: usize = 4;
const ACCEPT_AGAIN: Duration = Duration::from_millis(50);

static RUNTIME: LazyLock<io::Result<Runtime>> = LazyLock::new(|| {
    let threads =
        std::thread::available_parallelism().map_or(1, |count| count.get().min(MAX_THREADS));
    tokio::runtime::Builder::new_multi_thread()
        .worker_threads(threads)
        .enable_all()
        .build()
});

type Resolver = Box<dyn Fn(&str) -> io::Result<Vec<IpAddr>> + Send + Sync>;

/// Dropping it closes every connection.
pub struct Proxy {
    shared: Arc<Shared>,
    _open: watch::Sender<()>,
}

struct Shared {
    network: Network,
    secrets: Secrets,
    upstream: Upstream,
    resolver: Resolver,
    decisions: Decisions,
    connections: Arc<Semaphore>,
    transferred: AtomicU64,
    runtime: &'static Runtime,
    closed: watch::Receiver<()>,
}

impl Proxy {
    /// It reads the secrets and starts threads, so call it only after the sandbox has been forked.
    pub fn new(network: &Network) -> Result<Self, Error> {
        Self::with(
            network,
            Upstream::from_environment()?,
            Box::new(dial::resolve),
        )
    }

    fn with(network: &Network, upstream: Upstream, resolver: Resolver) -> Result<Self, Error> {
        let runtime = RUNTIME.as_ref().map_err(|error| {
            Error::unavailable(
                format_args!("could not start the proxy: {error}"),
                "check ulimit -u",
            )
        })?;
        let (open, closed) = watch::channel(());
        let shared = Shared {
            network: network.clone(),
            secrets: Secrets::read(network)?,
            upstream,
            resolver,
            decisions: Decisions::new(),
            connections: Arc::new(Semaphore::new(MAX_CONNECTIONS)),
            transferred: 0.into(),
            runtime,
            closed,
        };
        Ok(Self {
            shared: shared.into(),
            _open: open,
        })
    }

    /// Serves a socket that listens inside the sandbox.
    pub fn listen(&self, listener: std::net::TcpListener) -> io::Result<()> {
        let _inside = self.shared.runtime.enter();
        listener.set_nonblocking(true)?;
        let (listener, shared) = (TcpListener::from_std(listener)?, self.shared.clone());
        self.shared.spawn(async move {
            loop {
                match listener
                    .accept()
                    .await
                    .and_then(|(client, _)| client.set_nodelay(true).map(|()| client))
                {
                    Ok(client) => requests::serve(&shared, client),
                    Err(_) => tokio::time::sleep(ACCEPT_AGAIN).await,
                }
            }
        });
        Ok(())
    }

    /// A new connection to the proxy, for one that came through the guest's channel.
    pub fn connect(&self) -> io::Result<OwnedFd> {
        let (_inside, (ours, theirs)) = (self.shared.runtime.enter(), UnixStream::pair()?);
        ours.set_nonblocking(true)?;
        // It is only read, written and shut down, which is the same for both kinds of socket.
        requests::serve(
            &self.shared,
            TcpStream::from_std(OwnedFd::from(ours).into())?,
        );
        Ok(theirs.into())
    }

    /// The certificates that code must trust, if any secret needs the proxy to end TLS.
    pub fn authorities(&self) -> Option<String> {
        self.shared.secrets.authorities()
    }

    /// For code that finds the proxy at `address`, and [`Self::authorities`] in `authorities`.
    pub fn environment(&self, address: SocketAddr, authorities: &Path) -> Vec<(String, String)> {
        let is_loopback = |host: &Host| match host {
            Host::Name(name) => dial::is_localhost(name),
            Host::Address(address) => address.is_loopback(),
        };
        // Once the host's loopback is granted, those names can no longer mean the sandbox's own.
        let own = match self
            .shared
            .network
            .allow
            .iter()
            .any(|rule| is_loopback(&rule.host))
        {
            true => "sandbox",
            false => "localhost,127.0.0.1,::1,0.0.0.0,sandbox",
        };
        let url = format!("http://{address}");
        let routes = [
            ("http_proxy", &*url),
            ("https_proxy", &url),
            ("no_proxy", own),
        ];
        let routes = routes.into_iter().flat_map(|(name, value)| {
            [name.to_owned(), name.to_ascii_uppercase()].map(|name| (name, value.to_owned()))
        });
        let node = ("NODE_USE_ENV_PROXY".into(), "1".into());
        routes
            .chain([node])
            .chain(self.shared.secrets.environment(authorities))
            .collect()
    }

    pub fn caveats(&self) -> Vec<String> {
        let upstream = "an upstream proxy resolves names for itself, so the address that it dials is not checked";
        Vec::from_iter(self.shared.upstream.is_used().then(|| upstream.into()))
    }

    /// From now on a request is served only once `recorder` has accepted the decision.
    pub fn report_to(&self, recorder: Recorder) {
        self.shared.decisions.report_to(recorder);
    }

    /// A point in time, for [`Self::blocked_since`].
    pub fn mark(&self) -> u64 {
        self.shared.decisions.mark()
    }

    pub fn blocked_since(&self, mark: u64) -> Vec<BlockedHost> {
        self.shared.decisions.blocked_since(mark)
    }
}

impl Shared {
    /// For a limit that has already stopped something. A flood of the same is recorded once.
    fn note_limit(self: &Arc<Self>, blocked: BlockedHost) {
        let (shared, decision) = (self.clone(), Decision::from(&blocked));
        if self.decisions.remember(blocked) {
            self.runtime
                .spawn_blocking(move || shared.decisions.record(&decision));
        }
    }

    /// The task ends with the proxy at the latest. If it fails, its sockets close, which tells the client.
    fn spawn(&self, task: impl Future + Send + 'static) {
        let mut closed = self.closed.clone();
        self.runtime.spawn(async move {
            tokio::select! { _ = closed.changed() => {}, _ = task => {} }
        });
    }
}
