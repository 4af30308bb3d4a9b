//! Opens a connection along a route, and counts its bytes.

use std::io;
use std::net::IpAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use shutfast_policy::Destination;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tokio::task::JoinSet;
use tokio::time::{Instant, Sleep};

use crate::route::Route;
use crate::state::ProxyState;

/// How long one address has before the next is tried as well, as in RFC 8305.
const ATTEMPT_DELAY: Duration = Duration::from_millis(250);
/// How long a server may be silent once the client has closed its side, since the client may have gone for good.
const HALF_CLOSED_TIMEOUT: Duration = Duration::from_secs(30);

/// Connects to the route's upstream proxy if it has one, and otherwise to the server.
pub(crate) async fn connect(state: &Arc<ProxyState>, route: &Route) -> io::Result<MeteredStream> {
    let socket = match &route.upstream {
        Some(upstream) => upstream.connect().await?,
        None => connect_to_any_address(route).await?,
    };
    socket.set_nodelay(true)?;
    let address = match route.upstream {
        Some(_) => None,
        None => Some(socket.peer_addr()?.ip()),
    };
    Ok(MeteredStream {
        address,
        socket,
        state: state.clone(),
        destination: route.destination.clone(),
        half_closed_timer: None,
    })
}

/// Opens a stream to the server itself, through the route's upstream proxy if it has one.
pub(crate) async fn tunnel(state: &Arc<ProxyState>, route: &Route) -> io::Result<MeteredStream> {
    let mut stream = connect(state, route).await?;
    if let Some(upstream) = &route.upstream {
        upstream
            .open_tunnel(&mut stream.socket, &route.destination)
            .await?;
    }
    Ok(stream)
}

async fn connect_to_any_address(route: &Route) -> io::Result<TcpStream> {
    let mut untried = route.addresses.iter();
    let mut attempts = JoinSet::new();
    let mut last_error = io::Error::other("its name could not be resolved");
    loop {
        if let Some(address) = untried.next() {
            attempts.spawn(TcpStream::connect((*address, route.destination.port)));
        }
        match tokio::time::timeout(ATTEMPT_DELAY, attempts.join_next()).await {
            Ok(None) => return Err(last_error),
            Ok(Some(attempt)) => match attempt? {
                Ok(socket) => return Ok(socket),
                Err(error) => last_error = error,
            },
            Err(_still_trying) => {}
        }
    }
}

/// A connection to the outside, whose bytes count against the instance's transfer limit.
pub(crate) struct MeteredStream {
    socket: TcpStream,
    state: Arc<ProxyState>,
    destination: Destination,
    /// Absent if an upstream proxy dials the server.
    address: Option<IpAddr>,
    half_closed_timer: Option<Pin<Box<Sleep>>>,
}

impl MeteredStream {
    fn count(&self, bytes: usize) -> io::Result<()> {
        // The rules may have changed since the connection was opened.
        if let Err(blocked) = self.state.check_narrowing(&self.destination, self.address) {
            self.state.record_limit(blocked);
            return Err(io::ErrorKind::PermissionDenied.into());
        }
        if let Err(blocked) = self.state.count_transfer(bytes, &self.destination) {
            self.state.record_limit(blocked);
            return Err(io::ErrorKind::QuotaExceeded.into());
        }
        Ok(())
    }
}

impl AsyncRead for MeteredStream {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        buffer: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        let filled_before = buffer.filled().len();
        let read = Pin::new(&mut self.socket).poll_read(context, buffer)?;
        if read.is_pending() {
            let Some(timer) = &mut self.half_closed_timer else {
                return Poll::Pending;
            };
            ready!(timer.as_mut().poll(context));
            return Poll::Ready(Err(io::ErrorKind::TimedOut.into()));
        }
        if let Some(timer) = &mut self.half_closed_timer {
            timer.as_mut().reset(Instant::now() + HALF_CLOSED_TIMEOUT);
        }
        let counted = self.count(buffer.filled().len() - filled_before);
        if counted.is_err() {
            // Bytes past the limit are not delivered.
            buffer.set_filled(filled_before);
        }
        Poll::Ready(counted)
    }
}

impl AsyncWrite for MeteredStream {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        // Another connection may have used up the limit.
        self.count(0)?;
        let written = ready!(Pin::new(&mut self.socket).poll_write(context, bytes))?;
        self.count(written)?;
        Poll::Ready(Ok(written))
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        self.half_closed_timer
            .get_or_insert_with(|| Box::pin(tokio::time::sleep(HALF_CLOSED_TIMEOUT)));
        Pin::new(&mut self.socket).poll_shutdown(context)
    }
}
