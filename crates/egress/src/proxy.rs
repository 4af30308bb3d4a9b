//! The proxy as the runtime sees it.

use std::io;
use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use parking_lot::RwLock;
use shutfast_api::{BlockedHost, Error};
use shutfast_http::UpstreamProxies;
use shutfast_policy::{Host, Network, NetworkNarrowing};
use tokio::net::TcpStream;
use tokio::runtime::Runtime;
use tokio::sync::{Semaphore, watch};

use crate::connection;
use crate::decisions::{DecisionLog, DecisionRecorder};
use crate::listener::ProxyListener;
use crate::lookup::{self, NameResolver};
use crate::secrets::ProxySecrets;
use crate::state::{MAX_CONNECTIONS_PER_INSTANCE, ProxyState};

const MAX_THREADS: usize = 4;
const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(50);

/// All of the process's proxies run on this.
static RUNTIME: LazyLock<io::Result<Runtime>> = LazyLock::new(|| {
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    tokio::runtime::Builder::new_multi_thread()
        .worker_threads(cores.min(MAX_THREADS))
        .enable_all()
        .build()
});

/// One instance's proxy. Dropping it closes every connection.
pub struct Proxy {
    state: Arc<ProxyState>,
    _close_on_drop: watch::Sender<()>,
}

impl Proxy {
    /// This reads the secrets and starts threads, so call it only after the instance has been forked.
    pub fn new(network: &Network) -> Result<Self, Error> {
        let upstream = UpstreamProxies::from_environment()?;
        Self::with(network, upstream, Box::new(lookup::resolve))
    }

    pub(crate) fn with(
        network: &Network,
        upstream: UpstreamProxies,
        resolver: NameResolver,
    ) -> Result<Self, Error> {
        let runtime = RUNTIME.as_ref().map_err(|error| {
            Error::unavailable(
                format_args!("could not start the proxy: {error}"),
                "check ulimit -u",
            )
        })?;
        let (close_on_drop, closed) = watch::channel(());
        let state = ProxyState {
            network: network.clone(),
            narrowing: Default::default(),
            secrets: ProxySecrets::read(network)?,
            upstream,
            resolver,
            decisions: DecisionLog::new(),
            connections: Arc::new(Semaphore::new(MAX_CONNECTIONS_PER_INSTANCE)),
            transferred: 0.into(),
            runtime,
            closed,
        };
        Ok(Self {
            state: state.into(),
            _close_on_drop: close_on_drop,
        })
    }

    /// Serves a socket that listens inside the instance.
    pub fn listen(&self, listener: std::net::TcpListener) -> io::Result<()> {
        let _context = self.state.runtime.enter();
        listener.set_nonblocking(true)?;
        let listener = ProxyListener::new(listener)?;
        let state = self.state.clone();
        self.state.spawn(async move {
            loop {
                match listener.accept().await {
                    Ok(socket) => connection::serve(&state, socket),
                    // The client has gone, or descriptors have run out. Both pass.
                    Err(_) => tokio::time::sleep(ACCEPT_RETRY_DELAY).await,
                }
            }
        });
        Ok(())
    }

    /// Opens a connection to the proxy, on behalf of one that came through the guest's channel.
    pub fn connect(&self) -> io::Result<OwnedFd> {
        let _context = self.state.runtime.enter();
        let (proxy_end, client_end) = UnixStream::pair()?;
        proxy_end.set_nonblocking(true)?;
        // The socket is only read, written and shut down, which is the same for Unix and TCP sockets.
        let socket = TcpStream::from_std(OwnedFd::from(proxy_end).into())?;
        connection::serve(&self.state, socket);
        Ok(client_end.into())
    }

    /// The certificates that the workload must trust, as PEM, if a secret needs the proxy to terminate TLS.
    pub fn authorities(&self) -> Option<String> {
        self.state.secrets.authorities()
    }

    /// The variables for a workload that finds the proxy at `address`, and [`Self::authorities`] in the file
    /// `authorities`.
    pub fn environment(&self, address: SocketAddr, authorities: &Path) -> Vec<(String, String)> {
        // Once the host's loopback is granted, these names can no longer mean the instance's own.
        let no_proxy = if self.allows_loopback() {
            "sandbox"
        } else {
            "localhost,127.0.0.1,::1,0.0.0.0,sandbox"
        };
        let url = format!("http://{address}");
        let mut variables = Vec::new();
        for (name, value) in [
            ("http_proxy", url.as_str()),
            ("https_proxy", url.as_str()),
            ("no_proxy", no_proxy),
        ] {
            variables.push((name.to_owned(), value.to_owned()));
            variables.push((name.to_ascii_uppercase(), value.to_owned()));
        }
        variables.push(("NODE_USE_ENV_PROXY".into(), "1".into()));
        variables.extend(self.state.secrets.environment(authorities));
        variables
    }

    fn allows_loopback(&self) -> bool {
        self.state
            .network
            .allow
            .iter()
            .any(|rule| match &rule.host {
                Host::Name(name) => lookup::is_localhost(name),
                Host::Address(address) => address.is_loopback(),
            })
    }

    pub fn caveats(&self) -> Vec<String> {
        if !self.state.upstream.is_used() {
            return Vec::new();
        }
        let caveat = "an upstream proxy resolves names for itself, so the address that it dials is not checked";
        vec![caveat.into()]
    }

    /// From now on, a request is served only once `recorder` has accepted the decision.
    pub fn report_to(&self, recorder: DecisionRecorder) {
        self.state.decisions.report_to(recorder);
    }

    /// From now on, it also obeys whatever `narrowing` holds. Call this once, before the first workload.
    pub fn narrow_by(&self, narrowing: Arc<RwLock<NetworkNarrowing>>) {
        self.state.narrowing.get_or_init(|| narrowing);
    }

    /// Marks the present, for [`Self::blocked_since`].
    pub fn mark(&self) -> u64 {
        self.state.decisions.mark()
    }

    /// The latest distinct requests that were blocked after `mark`.
    pub fn blocked_since(&self, mark: u64) -> Vec<BlockedHost> {
        self.state.decisions.blocked_since(mark)
    }
}
