//! Accepts connections, and bounds what one that never shows a token, or stalls, can cost.

use std::collections::BTreeMap;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use parking_lot::Mutex;
use shutfast_policy::Refusal;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Notify, watch};
use tokio::time::timeout;
use tokio_io_timeout::TimeoutWriter;
use tower_service::Service;

use crate::App;

const MOST_CONNECTIONS: usize = 8192;
const MOST_HEADER_BYTES: usize = 64 << 10;
/// Also how long an idle connection is kept.
const HEADER_PATIENCE: Duration = Duration::from_secs(10);
const WRITE_PATIENCE: Duration = Duration::from_secs(60);
/// Closing on a client that is still sending would reset the connection before it has read our error.
const LINGER: Duration = Duration::from_secs(3);
const LAST_ANSWERS: Duration = Duration::from_secs(2);

/// The connections that have shown no token, oldest first, each with the means to close it.
type Strangers = Arc<Mutex<BTreeMap<u64, Arc<Notify>>>>;

/// In every request's extensions.
#[derive(Clone)]
pub(crate) struct Connection {
    number: u64,
    strangers: Strangers,
}

impl Connection {
    /// It will no longer be closed to make room.
    pub fn vouch_for(&self) {
        self.strangers.lock().remove(&self.number);
    }
}

pub(crate) async fn serve(
    app: &App,
    router: Router,
    stopped: impl Future<Output = Result<(), Refusal>>,
) -> Result<(), Refusal> {
    let transport = app.transport.read().clone();
    let refuse = |error| {
        Refusal::invalid(
            format!("cannot listen on {}: {error}", transport.address),
            "give another with --listen",
        )
    };
    let listener = TcpListener::bind(transport.address).await.map_err(refuse)?;
    let scheme = if transport.tls.is_some() { "https" } else { "http" };
    tracing::info!(url = format!("{scheme}://{}", listener.local_addr().map_err(refuse)?), "listening");

    // The rest of the descriptors are for sandboxes.
    let open_files = rustix::process::getrlimit(rustix::process::Resource::Nofile).current;
    let most = open_files.map_or(MOST_CONNECTIONS, |files| MOST_CONNECTIONS.min(files as usize / 3));
    let (closing, strangers, mut stopped) = (watch::Sender::new(()), Strangers::default(), pin!(stopped));
    let mut number = 0;
    let result = loop {
        let socket = tokio::select! {
            accepted = listener.accept() => accepted,
            result = &mut stopped => break result,
        };
        let Ok((socket, _)) =
            socket.inspect_err(|error| tracing::warn!(%error, "could not accept a connection"))
        else {
            tokio::time::sleep(Duration::from_millis(50)).await;
            continue;
        };
        if closing.receiver_count() >= most {
            let Some((_, oldest)) = strangers.lock().pop_first() else { continue };
            oldest.notify_one();
        }
        number += 1;
        let (connection, evicted) =
            (Connection { number, strangers: strangers.clone() }, Arc::new(Notify::new()));
        strangers.lock().insert(number, evicted.clone());
        let talk =
            Talk { router: router.clone(), connection: connection.clone(), closing: closing.subscribe() };
        let tls = app.transport.read().tls.clone();
        tokio::spawn(async move {
            tokio::select! { () = talk.over(socket, tls) => {}, () = evicted.notified() => {} }
            connection.vouch_for();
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
    connection: Connection,
    closing: watch::Receiver<()>,
}

impl Talk {
    /// A connection's failures are its client's to see, so none is reported.
    async fn over(mut self, mut socket: TcpStream, tls: Option<tokio_rustls::TlsAcceptor>) {
        drop(socket.set_nodelay(true));
        let mut stream = TimeoutWriter::new(&mut socket);
        stream.set_timeout(Some(WRITE_PATIENCE));
        let stream = Box::pin(stream);
        match tls {
            None => self.http(stream).await,
            Some(tls) => {
                if let Ok(Ok(stream)) = timeout(HEADER_PATIENCE, tls.accept(stream)).await {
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
        let answer = hyper::service::service_fn(|mut request: hyper::Request<hyper::body::Incoming>| {
            request.extensions_mut().insert(self.connection.clone());
            self.router.clone().call(request)
        });
        let mut builder = http1::Builder::new();
        builder.timer(TokioTimer::new()).header_read_timeout(HEADER_PATIENCE).max_buf_size(MOST_HEADER_BYTES);
        let mut talking = pin!(builder.serve_connection(TokioIo::new(stream), answer));
        tokio::select! {
            _ = talking.as_mut() => return,
            _ = self.closing.changed() => self.closing.mark_changed(),
        }
        talking.as_mut().graceful_shutdown();
        drop(talking.await);
    }
}
