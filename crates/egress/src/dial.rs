//! From a destination to a route, which is the only thing that can be dialled.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, ToSocketAddrs, UdpSocket};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use shutfast_api::BlockedHost;
use shutfast_policy::{Destination, Host};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tokio::task::JoinSet;
use tokio::time::{Instant, Sleep};

use crate::upstream::Hop;
use crate::{Shared, addresses};

pub(crate) const TIMEOUT: Duration = Duration::from_secs(30);
/// How long one address has before the next is tried beside it.
const HEAD_START: Duration = Duration::from_millis(250);
const MAX_ADDRESSES: usize = 8;

/// A destination that is allowed, with the addresses that were checked. Its name is never looked up again.
#[derive(Clone)]
pub(crate) struct Route {
    pub destination: Destination,
    pub addresses: Vec<IpAddr>,
    pub hop: Option<Hop>,
}

pub(crate) fn is_localhost(name: &str) -> bool {
    name.rsplit('.').next() == Some("localhost")
}

/// RFC 6761 gives `localhost` and `invalid` their answers without asking anyone.
pub(crate) fn resolve(name: &str) -> io::Result<Vec<IpAddr>> {
    if is_localhost(name) {
        Ok(vec![Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into()])
    } else if name.rsplit('.').next() == Some("invalid") {
        Err(io::ErrorKind::NotFound.into())
    } else {
        Ok((name, 0)
            .to_socket_addrs()?
            .map(|found| found.ip())
            .collect())
    }
}

/// A machine's public address reaches its services from inside any firewall. Choosing a route sends nothing.
pub(crate) fn is_this_machine(address: IpAddr) -> bool {
    use io::ErrorKind::{AddrNotAvailable, HostUnreachable, NetworkUnreachable};
    // IPv6 prefers an address as its own source. IPv4 prefers its subnet's first, but routes only from its own.
    let from = if address.is_ipv4() {
        address
    } else {
        Ipv6Addr::UNSPECIFIED.into()
    };
    let route = |socket: UdpSocket| {
        socket
            .connect((address, 9))
            .and_then(|()| socket.local_addr())
    };
    match UdpSocket::bind((from, 0)).and_then(route) {
        Ok(source) => source.ip() == address,
        Err(error) => !matches!(
            error.kind(),
            AddrNotAvailable | NetworkUnreachable | HostUnreachable
        ),
    }
}

pub(crate) fn blocked(
    destination: &Destination,
    reason: String,
    wanted: Option<&Destination>,
) -> BlockedHost {
    let grant = wanted.map(|wanted| wanted.grant().to_string());
    BlockedHost {
        host: destination.host.to_string(),
        port: destination.port,
        reason,
        grant,
    }
}

impl Route {
    /// It blocks. A name that is not listed is never looked up.
    pub fn find(
        shared: &Shared,
        destination: Destination,
        is_tls: bool,
    ) -> Result<Self, BlockedHost> {
        if !shared.network.allows(&destination) {
            return Err(blocked(
                &destination,
                "it is not on the allow-list".into(),
                Some(&destination),
            ));
        }
        if shared.is_spent(0) {
            return Err(spent(shared, &destination));
        }
        let found = match &destination.host {
            Host::Address(address) => vec![*address],
            // With no address, only an upstream proxy can reach it.
            Host::Name(name) => (shared.resolver)(name).unwrap_or_default(),
        };
        let mut addresses =
            addresses::permitted(&shared.network, &destination, &found, is_this_machine).map_err(
                |private| {
                    let reason = format!(
                        "it leads to {}, which is not public and needs its own grant",
                        private.host
                    );
                    blocked(&destination, reason, Some(&private))
                },
            )?;
        addresses.truncate(MAX_ADDRESSES);
        let hop = shared
            .upstream
            .hop(&destination, is_tls)
            .filter(|_| !addresses.iter().any(IpAddr::is_loopback));
        Ok(Self {
            destination,
            addresses,
            hop,
        })
    }

    /// To the server, or to the upstream proxy if there is one.
    pub async fn connect(&self, shared: &Arc<Shared>) -> io::Result<Metered> {
        let socket = match &self.hop {
            Some(hop) => hop.connect().await,
            None => self.first_to_answer().await,
        }?;
        socket.set_nodelay(true)?;
        Ok(Metered {
            socket,
            shared: shared.clone(),
            destination: self.destination.clone(),
            abandoned: None,
        })
    }

    /// Bytes to the server itself.
    pub async fn tunnel(&self, shared: &Arc<Shared>) -> io::Result<Metered> {
        let mut stream = self.connect(shared).await?;
        if let Some(hop) = &self.hop {
            hop.open_tunnel(&mut stream.socket, &self.destination)
                .await?;
        }
        Ok(stream)
    }

    async fn first_to_answer(&self) -> io::Result<TcpStream> {
        let (mut untried, mut attempts) = (self.addresses.iter(), JoinSet::new());
        let mut failure = io::Error::other("its name could not be resolved");
        loop {
            if let Some(address) = untried.next() {
                attempts.spawn(TcpStream::connect((*address, self.destination.port)));
            }
            match tokio::time::timeout(HEAD_START, attempts.join_next()).await {
                Ok(None) => return Err(failure),
                Ok(Some(attempt)) => match attempt? {
                    Ok(socket) => return Ok(socket),
                    Err(error) => failure = error,
                },
                Err(_still_trying) => {}
            }
        }
    }
}

fn spent(shared: &Shared, destination: &Destination) -> BlockedHost {
    let reason = format!(
        "the sandbox has used its network.transfer of {}",
        shared.network.transfer
    );
    blocked(destination, reason, None)
}

impl Shared {
    fn is_spent(&self, more: usize) -> bool {
        self.transferred.fetch_add(more as u64, Ordering::Relaxed) + more as u64
            > self.network.transfer.0
    }
}

/// A connection to the outside, whose bytes count against the box's limit.
pub(crate) struct Metered {
    socket: TcpStream,
    shared: Arc<Shared>,
    destination: Destination,
    /// Runs once the client has no more to say, since it may have gone for good.
    abandoned: Option<Pin<Box<Sleep>>>,
}

impl Metered {
    fn count(&self, bytes: usize) -> io::Result<()> {
        if self.shared.is_spent(bytes) {
            self.shared
                .note_limit(spent(&self.shared, &self.destination));
            return Err(io::ErrorKind::QuotaExceeded.into());
        }
        Ok(())
    }
}

impl AsyncRead for Metered {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        into: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        let before = into.filled().len();
        if Pin::new(&mut self.socket)
            .poll_read(context, into)?
            .is_pending()
        {
            let Some(abandoned) = &mut self.abandoned else {
                return Poll::Pending;
            };
            return abandoned
                .as_mut()
                .poll(context)
                .map(|()| Err(io::ErrorKind::TimedOut.into()));
        }
        self.abandoned
            .iter_mut()
            .for_each(|timer| timer.as_mut().reset(Instant::now() + TIMEOUT));
        Poll::Ready(
            self.count(into.filled().len() - before)
                .inspect_err(|_| into.set_filled(before)),
        )
    }
}

impl AsyncWrite for Metered {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.count(0)?;
        let written = ready!(Pin::new(&mut self.socket).poll_write(context, bytes))?;
        Poll::Ready(self.count(written).map(|()| written))
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        self.abandoned
            .get_or_insert_with(|| Box::pin(tokio::time::sleep(TIMEOUT)));
        Pin::new(&mut self.socket).poll_shutdown(context)
    }
}
