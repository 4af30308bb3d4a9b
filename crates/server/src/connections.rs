//! Accepts connections, and bounds what one that is idle, shows no token or stalls can cost.

use std::collections::BTreeMap;
use std::pin::pin;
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
use tower_service::Service;

use crate::app::App;
use crate::transport::Transport;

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
}

/// Until it is dropped, its connection is not closed to make room.
pub(crate) struct BusyConnection(Arc<ClientConnection>);

impl ClientConnection {
    fn new_idle(idle: Arc<IdleConnections>) -> Arc<Self> {
        let connection = Arc::new(Self {
            idle,
            idle_since: 0.into(),
            evicted: Arc::new(Notify::new()),
        });
        connection.add_to_idle();
        connection
    }

    pub fn mark_busy(self: &Arc<Self>) -> BusyConnection {
        self.remove_from_idle();
        BusyConnection(self.clone())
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

trait ClientSocket: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> ClientSocket for T {}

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

    async fn accept(&self) -> std::io::Result<Box<dyn ClientSocket>> {
        Ok(match self {
            Self::Tcp(listener) => {
                let (socket, _) = listener.accept().await?;
                // It fails only if the client has already gone.
                drop(socket.set_nodelay(true));
                Box::new(socket)
            }
            Self::Unix(listener) => Box::new(listener.accept().await?.0),
            Self::None => std::future::pending().await,
        })
    }
}

/// Accepts connections until `stopped` completes. At the limit, a new connection evicts the one that
/// has been idle longest, and is itself closed if none is idle.
pub(crate) async fn serve(
    app: &App,
    listener: ServerListener,
    router: Router,
    stopped: impl Future<Output = Result<(), Error>>,
) -> Result<(), Error> {
    let max_connections = shutfast_service::max_client_connections();
    // Each connection holds a receiver, so this also counts them.
    let closing = watch::Sender::new(());
    let idle = Arc::<IdleConnections>::default();
    let mut stopped = pin!(stopped);
    let result = loop {
        let accepted = tokio::select! {
            accepted = listener.accept() => accepted,
            result = &mut stopped => break result,
        };
        let socket = match accepted {
            Ok(socket) => socket,
            Err(error) => {
                tracing::warn!(%error, "could not accept a connection");
                tokio::time::sleep(ACCEPT_RETRY_DELAY).await;
                continue;
            }
        };
        if closing.receiver_count() >= max_connections {
            let Some((_, oldest)) = idle.by_age.lock().pop_first() else {
                continue;
            };
            oldest.notify_one();
        }
        let connection = ClientConnection::new_idle(idle.clone());
        let evicted = connection.evicted.clone();
        let task = ConnectionTask {
            router: router.clone(),
            connection,
            closing: closing.subscribe(),
        };
        let tls = match listener {
            ServerListener::Tcp(_) => app.transport.read().tls.as_ref().map(|tls| tls.acceptor()),
            ServerListener::Unix(_) | ServerListener::None => None,
        };
        tokio::spawn(async move {
            tokio::select! {
                () = task.run(socket, tls) => {}
                () = evicted.notified() => {}
            }
        });
    };
    drop(listener);
    closing.send_replace(());
    if timeout(DRAIN_TIMEOUT, closing.closed()).await.is_err() {
        tracing::warn!("some connections were cut");
    }
    result
}

struct ConnectionTask {
    router: Router,
    connection: Arc<ClientConnection>,
    closing: watch::Receiver<()>,
}

impl ConnectionTask {
    /// A connection's failures are its client's to see, so none is reported.
    async fn run(
        mut self,
        mut socket: Box<dyn ClientSocket>,
        tls: Option<tokio_rustls::TlsAcceptor>,
    ) {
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
        let is_stopping = self.closing.has_changed().unwrap_or(true);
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
        let answer =
            hyper::service::service_fn(|mut request: hyper::Request<hyper::body::Incoming>| {
                request.extensions_mut().insert(self.connection.clone());
                self.router.clone().call(request)
            });
        let mut builder = http1::Builder::new();
        builder
            .timer(TokioTimer::new())
            .header_read_timeout(HEADER_TIMEOUT)
            .max_buf_size(MAX_HEADER_BYTES);
        let mut serving = pin!(builder.serve_connection(TokioIo::new(stream), answer));
        tokio::select! {
            _ = serving.as_mut() => return,
            _ = self.closing.changed() => self.closing.mark_changed(),
        }
        serving.as_mut().graceful_shutdown();
        // A failure here concerns only this client.
        drop(serving.await);
    }
}
