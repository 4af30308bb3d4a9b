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

use crate::App;
use crate::transport::Transport;

const MAX_CONNECTIONS: usize = 8192;
pub(crate) const MAX_HEADER_BYTES: usize = 64 << 10;
/// Also how long an idle connection is kept.
const HEADER_TIMEOUT: Duration = Duration::from_secs(10);
const WRITE_TIMEOUT: Duration = Duration::from_secs(60);
/// Closing on a client that is still sending would reset the connection before it has read our error.
const LINGER: Duration = Duration::from_secs(3);
const LAST_ANSWERS: Duration = Duration::from_secs(2);

/// The connections with no admitted request in progress, longest idle first, each with the means to close it.
#[derive(Default)]
struct Idle {
    by_age: Mutex<BTreeMap<u64, Arc<Notify>>>,
    clock: AtomicU64,
}

/// In every request's extensions.
pub(crate) struct Connection {
    idle: Arc<Idle>,
    idle_since: AtomicU64,
    evicted: Arc<Notify>,
}

/// Until it is dropped, its connection is not closed to make room.
pub(crate) struct Busy(Arc<Connection>);

impl Connection {
    pub fn mark_busy(self: &Arc<Self>) -> Busy {
        self.leave_the_idle();
        Busy(self.clone())
    }

    fn join_the_idle(&self) {
        let now = self.idle.clock.fetch_add(1, Ordering::Relaxed);
        self.idle_since.store(now, Ordering::Relaxed);
        self.idle.by_age.lock().insert(now, self.evicted.clone());
    }

    fn leave_the_idle(&self) {
        self.idle
            .by_age
            .lock()
            .remove(&self.idle_since.load(Ordering::Relaxed));
    }
}

impl Drop for Busy {
    fn drop(&mut self) {
        self.0.leave_the_idle();
        self.0.join_the_idle();
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.leave_the_idle();
    }
}

pub(crate) enum Listener {
    Tcp(TcpListener),
    Unix(UnixListener),
    /// For a server whose one client is on its standard streams.
    Deaf,
}

trait Socket: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Socket for T {}

impl Listener {
    pub async fn tcp(transport: &Transport) -> Result<Self, Error> {
        let refuse = |error| {
            Error::invalid(
                format!("cannot listen on {}: {error}", transport.address),
                "give another with --listen",
            )
        };
        let listener = TcpListener::bind(transport.address).await.map_err(refuse)?;
        let scheme = if transport.tls.is_some() {
            "https"
        } else {
            "http"
        };
        tracing::info!(
            url = format!("{scheme}://{}", listener.local_addr().map_err(refuse)?),
            "listening"
        );
        Ok(Self::Tcp(listener))
    }

    async fn accept(&self) -> std::io::Result<Box<dyn Socket>> {
        Ok(match self {
            Self::Tcp(listener) => {
                let (socket, _) = listener.accept().await?;
                // It fails only if the client has already gone.
                drop(socket.set_nodelay(true));
                Box::new(socket)
            }
            Self::Unix(listener) => Box::new(listener.accept().await?.0),
            Self::Deaf => std::future::pending().await,
        })
    }
}

pub(crate) async fn serve(
    app: &App,
    listener: Listener,
    router: Router,
    stopped: impl Future<Output = Result<(), Error>>,
) -> Result<(), Error> {
    // The rest of the descriptors are for sandboxes.
    let open_files = rustix::process::getrlimit(rustix::process::Resource::Nofile).current;
    let most = open_files.map_or(MAX_CONNECTIONS, |files| {
        MAX_CONNECTIONS.min(files as usize / 3)
    });
    let (closing, idle, mut stopped) = (
        watch::Sender::new(()),
        Arc::<Idle>::default(),
        pin!(stopped),
    );
    let result = loop {
        let socket = tokio::select! {
            accepted = listener.accept() => accepted,
            result = &mut stopped => break result,
        };
        let Ok(socket) =
            socket.inspect_err(|error| tracing::warn!(%error, "could not accept a connection"))
        else {
            tokio::time::sleep(Duration::from_millis(50)).await;
            continue;
        };
        if closing.receiver_count() >= most {
            let Some((_, oldest)) = idle.by_age.lock().pop_first() else {
                continue;
            };
            oldest.notify_one();
        }
        let evicted = Arc::new(Notify::new());
        let connection = Arc::new(Connection {
            idle: idle.clone(),
            idle_since: 0.into(),
            evicted: evicted.clone(),
        });
        connection.join_the_idle();
        let talk = Talk {
            router: router.clone(),
            connection,
            closing: closing.subscribe(),
        };
        let tls = app
            .transport
            .read()
            .tls
            .clone()
            .filter(|_| matches!(listener, Listener::Tcp(_)));
        tokio::spawn(async move {
            tokio::select! { () = talk.over(socket, tls) => {}, () = evicted.notified() => {} }
        });
    };
    drop(listener);
    closing.send_replace(());
    if timeout(LAST_ANSWERS, closing.closed()).await.is_err() {
        tracing::warn!("some connections were cut");
    }
    result
}

struct Talk {
    router: Router,
    connection: Arc<Connection>,
    closing: watch::Receiver<()>,
}

impl Talk {
    /// A connection's failures are its client's to see, so none is reported.
    async fn over(mut self, mut socket: Box<dyn Socket>, tls: Option<tokio_rustls::TlsAcceptor>) {
        let mut stream = TimeoutWriter::new(&mut socket);
        stream.set_timeout(Some(WRITE_TIMEOUT));
        let stream = Box::pin(stream);
        match tls {
            None => self.http(stream).await,
            Some(tls) => {
                if let Ok(Ok(stream)) = timeout(HEADER_TIMEOUT, tls.accept(stream)).await {
                    self.http(stream).await;
                }
            }
        }
        if !self.closing.has_changed().unwrap_or(true) {
            drop(socket.shutdown().await);
            drop(timeout(LINGER, tokio::io::copy(&mut socket, &mut tokio::io::sink())).await);
        }
    }

    async fn http(&mut self, stream: impl AsyncRead + AsyncWrite + Unpin) {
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
        let mut talking = pin!(builder.serve_connection(TokioIo::new(stream), answer));
        tokio::select! {
            _ = talking.as_mut() => return,
            _ = self.closing.changed() => self.closing.mark_changed(),
        }
        talking.as_mut().graceful_shutdown();
        drop(talking.await);
    }
}
