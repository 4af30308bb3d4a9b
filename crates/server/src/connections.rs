//! Accepts connections, and bounds what one that is idle, shows no token or stalls can cost.

use std::collections::BTreeMap;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use axum::Router;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use parking_lot::Mutex;
use shutfast_api::Error;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpListener, UnixListener};
use tokio::sync::{Notify, watch};
use tokio::time::timeout;
use tokio_io_timeout::TimeoutWriter;
use tokio_rustls::TlsAcceptor;
use tower_service::Service;

use crate::transport::Transport;
use crate::upgrade::{ByteStream, UpgradedPeer};

pub(crate) const MAX_HEADER_BYTES: usize = 64 << 10;
/// This is also how long an idle connection is kept.
const HEADER_TIMEOUT: Duration = Duration::from_secs(10);
const WRITE_TIMEOUT: Duration = Duration::from_secs(60);
/// Closing on a client that is still sending would reset the connection before it has read our error.
const LINGER_TIMEOUT: Duration = Duration::from_secs(3);
/// How long open connections get to send their last answers at shutdown.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(2);
const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(50);

/// The connections with no admitted request in progress, longest idle first, each with the means to close it.
#[derive(Default)]
struct IdleConnections {
    by_age: Mutex<BTreeMap<u64, Arc<Notify>>>,
    /// A counter that orders the connections.
    clock: AtomicU64,
}

/// The connection that a request came on. It is in every request's extensions.
pub(crate) struct ClientConnection {
    idle: Arc<IdleConnections>,
    idle_since: AtomicU64,
    evicted: Arc<Notify>,
    pub place: ClientPlace,
    upgraded: Mutex<Option<UpgradedPeer>>,
}

/// Where a connection came from.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum ClientPlace {
    UnixSocket,
    Loopback,
    Elsewhere,
}

/// Until it is dropped, its connection is not closed to make room.
pub(crate) struct BusyConnection(Arc<ClientConnection>);

impl ClientConnection {
    fn new_idle(idle: Arc<IdleConnections>, place: ClientPlace) -> Arc<Self> {
        let connection = Arc::new(Self {
            idle,
            idle_since: 0.into(),
            evicted: Arc::new(Notify::new()),
            place,
            upgraded: Mutex::new(None),
        });
        connection.add_to_idle();
        connection
    }

    pub fn mark_busy(self: &Arc<Self>) -> BusyConnection {
        self.remove_from_idle();
        BusyConnection(self.clone())
    }

    /// Once the answer in progress, which must be a 101, is sent, the connection carries bytes to and from `peer`.
    pub fn hand_over_to(&self, peer: UpgradedPeer) {
        *self.upgraded.lock() = Some(peer);
    }

    fn add_to_idle(&self) {
        let now = self.idle.clock.fetch_add(1, Ordering::Relaxed);
        self.idle_since.store(now, Ordering::Relaxed);
        self.idle.by_age.lock().insert(now, self.evicted.clone());
    }

    fn remove_from_idle(&self) {
        self.idle
            .by_age
            .lock()
            .remove(&self.idle_since.load(Ordering::Relaxed));
    }
}

impl Drop for BusyConnection {
    fn drop(&mut self) {
        self.0.remove_from_idle();
        self.0.add_to_idle();
    }
}

impl Drop for ClientConnection {
    fn drop(&mut self) {
        self.remove_from_idle();
    }
}

pub(crate) enum ServerListener {
    Tcp(TcpListener),
    Unix(UnixListener),
    /// Accepts nothing, for a server whose one client is on its standard streams.
    None,
}

impl ServerListener {
    pub async fn tcp(transport: &Transport) -> Result<Self, Error> {
        let cannot_listen = |error| {
            Error::invalid(
                format!("cannot listen on {}: {error}", transport.address),
                "give another with --listen",
            )
        };
        let listener = TcpListener::bind(transport.address)
            .await
            .map_err(cannot_listen)?;
        let scheme = if transport.tls.is_some() {
            "https"
        } else {
            "http"
        };
        tracing::info!(
            url = format!(
                "{scheme}://{}",
                listener.local_addr().map_err(cannot_listen)?
            ),
            "listening"
        );
        Ok(Self::Tcp(listener))
    }

    async fn accept(&self) -> std::io::Result<(Box<dyn ByteStream>, ClientPlace)> {
        Ok(match self {
            Self::Tcp(listener) => {
                let (socket, peer) = listener.accept().await?;
                // It fails only if the client has already gone.
                drop(socket.set_nodelay(true));
                let place = if peer.ip().to_canonical().is_loopback() {
                    ClientPlace::Loopback
                } else {
                    ClientPlace::Elsewhere
                };
                (Box::new(socket), place)
            }
            Self::Unix(listener) => (
                Box::new(listener.accept().await?.0),
                ClientPlace::UnixSocket,
            ),
            Self::None => std::future::pending().await,
        })
    }
}

/// The connections of all of the server's listeners.
#[derive(Default)]
pub(crate) struct ClientConnections {
    /// Each connection holds a receiver, so this also counts them. It is true once the server is stopping.
    closing: watch::Sender<bool>,
    idle: Arc<IdleConnections>,
}

impl ClientConnections {
    /// Accepts connections until [`Self::close`]. At the limit, a new connection evicts the one that
    /// has been idle longest, and is itself closed if none is idle.
    pub async fn accept_from(
        &self,
        listener: &ServerListener,
        router: &Router,
        tls: impl Fn() -> Option<TlsAcceptor>,
    ) {
        let max_connections = shutfast_service::max_client_connections();
        loop {
            let (socket, place) = match listener.accept().await {
                Ok(accepted) => accepted,
                Err(error) => {
                    tracing::warn!(%error, "could not accept a connection");
                    tokio::time::sleep(ACCEPT_RETRY_DELAY).await;
                    continue;
                }
            };
            let closing = self.closing.subscribe();
            if *closing.borrow() {
                return;
            }
            if self.closing.receiver_count() > max_connections {
                let Some((_, oldest)) = self.idle.by_age.lock().pop_first() else {
                    continue;
                };
                oldest.notify_one();
            }
            let connection = ClientConnection::new_idle(self.idle.clone(), place);
            let evicted = connection.evicted.clone();
            let task = ConnectionTask {
                router: router.clone(),
                connection,
                closing,
            };
            let tls = tls().filter(|_| place != ClientPlace::UnixSocket);
            tokio::spawn(async move {
                tokio::select! {
                    () = task.run(socket, tls) => {}
                    () = evicted.notified() => {}
                }
            });
        }
    }

    /// Lets each connection send its last answer.
    pub async fn close(&self) {
        self.closing.send_replace(true);
        if timeout(DRAIN_TIMEOUT, self.closing.closed()).await.is_err() {
            tracing::warn!("some connections were cut");
        }
    }
}

struct ConnectionTask {
    router: Router,
    connection: Arc<ClientConnection>,
    closing: watch::Receiver<bool>,
}

impl ConnectionTask {
    /// A connection's failures are its client's to see, so none is reported.
    async fn run(mut self, mut socket: Box<dyn ByteStream>, tls: Option<TlsAcceptor>) {
        let mut stream = TimeoutWriter::new(&mut socket);
        stream.set_timeout(Some(WRITE_TIMEOUT));
        let stream = Box::pin(stream);
        match tls {
            None => self.serve_http(stream).await,
            Some(tls) => {
                if let Ok(Ok(stream)) = timeout(HEADER_TIMEOUT, tls.accept(stream)).await {
                    self.serve_http(stream).await;
                }
            }
        }
        let is_stopping = *self.closing.borrow();
        if !is_stopping {
            // These fail only if the client has gone, or is still sending after the timeout.
            drop(socket.shutdown().await);
            drop(
                timeout(
                    LINGER_TIMEOUT,
                    tokio::io::copy(&mut socket, &mut tokio::io::sink()),
                )
                .await,
            );
        }
    }

    async fn serve_http(&mut self, stream: impl AsyncRead + AsyncWrite + Unpin) {
        let (connection, router) = (&self.connection, &self.router);
        let answer =
            hyper::service::service_fn(|mut request: hyper::Request<hyper::body::Incoming>| {
                request.extensions_mut().insert(connection.clone());
                router.clone().call(request)
            });
        let mut builder = http1::Builder::new();
        builder
            .timer(TokioTimer::new())
            .header_read_timeout(HEADER_TIMEOUT)
            .max_buf_size(MAX_HEADER_BYTES);
        let mut serving = builder.serve_connection(TokioIo::new(stream), answer);
        let is_stopping = tokio::select! {
            _ = &mut serving => false,
            _ = self.closing.changed() => true,
        };
        if is_stopping {
            Pin::new(&mut serving).graceful_shutdown();
            // A failure here concerns only this client.
            drop((&mut serving).await);
        }
        let upgraded = self.connection.upgraded.lock().take();
        if let Some(peer) = upgraded.filter(|_| !is_stopping) {
            let parts = serving.into_parts();
            tokio::select! {
                () = peer.relay(parts.io.into_inner(), &parts.read_buf) => {}
                _ = self.closing.changed() => {}
            }
        }
    }
}
