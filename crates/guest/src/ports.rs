//! Connects to ports on the instance's own loopback for the host, and carries those connections over the channel.

use std::collections::BTreeMap;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use rustix::event::PollFlags;
use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketFlags, SocketType, sockopt};
use shutfast_protocol::{GuestMessage, PortFrame, TunnelFrame, TunnelId};

use crate::channel::HostChannel;
use crate::tunnels::Tunnels;

/// The host bounds the number of connections.
#[derive(Default)]
pub(crate) struct PortForwarder {
    connecting: BTreeMap<TunnelId, ConnectAttempt>,
    tunnels: Tunnels,
    was_used: bool,
}

struct ConnectAttempt {
    socket: OwnedFd,
    address: SocketAddr,
}

impl PortForwarder {
    pub fn was_used(&self) -> bool {
        self.was_used
    }

    pub fn receive(
        &mut self,
        id: TunnelId,
        frame: PortFrame,
        channel: &mut HostChannel,
    ) -> io::Result<()> {
        match frame {
            PortFrame::Connect(port) => {
                self.was_used = true;
                self.connect(id, (Ipv4Addr::LOCALHOST, port).into(), channel);
                Ok(())
            }
            PortFrame::Tunnel(frame) => {
                // Before the answer, the host sends nothing but a reset.
                self.connecting.remove(&id);
                self.tunnels.receive(id, frame)
            }
            PortFrame::Connected | PortFrame::Failed(_) => {
                Err(io::Error::other("the host sent a guest's frame"))
            }
        }
    }

    /// Adds what to wait for before [`Self::advance`] can do more.
    pub fn add_interests<'a>(&'a self, interests: &mut Vec<(BorrowedFd<'a>, PollFlags)>) {
        interests.extend(self.tunnels.interests());
        for attempt in self.connecting.values() {
            interests.push((attempt.socket.as_fd(), PollFlags::OUT));
        }
    }

    /// Completes connections and moves bytes, as far as it can without waiting.
    pub fn advance(&mut self, channel: &mut HostChannel) -> io::Result<()> {
        for (id, attempt) in std::mem::take(&mut self.connecting) {
            if !shutfast_sys::is_ready(&attempt.socket, PollFlags::OUT, Duration::ZERO)? {
                self.connecting.insert(id, attempt);
                continue;
            }
            match attempt.outcome() {
                Ok(()) => {
                    self.tunnels.add(id, attempt.socket)?;
                    channel.send(id, GuestMessage::Port(PortFrame::Connected));
                }
                Err(errno) => self.fail(id, attempt.address, errno, channel),
            }
        }
        self.tunnels.advance(|id, frame: TunnelFrame| {
            channel.send(id, GuestMessage::Port(PortFrame::Tunnel(frame)));
        });
        Ok(())
    }

    fn connect(&mut self, id: TunnelId, address: SocketAddr, channel: &mut HostChannel) {
        match ConnectAttempt::begin(address) {
            Ok(attempt) => drop(self.connecting.insert(id, attempt)),
            Err(errno) => self.fail(id, address, errno, channel),
        }
    }

    /// A server that was told to listen on `localhost` may have taken only `::1`, so that is tried next.
    fn fail(&mut self, id: TunnelId, address: SocketAddr, errno: Errno, channel: &mut HostChannel) {
        let errno = match (address.ip(), errno) {
            (IpAddr::V4(_), Errno::CONNREFUSED) => {
                return self.connect(id, (Ipv6Addr::LOCALHOST, address.port()).into(), channel);
            }
            (IpAddr::V4(_), errno) => errno,
            // The instance may have no IPv6 at all.
            (IpAddr::V6(_), _) => Errno::CONNREFUSED,
        };
        let failed = PortFrame::Failed(errno.raw_os_error());
        channel.send(id, GuestMessage::Port(failed));
    }
}

impl ConnectAttempt {
    fn begin(address: SocketAddr) -> Result<Self, Errno> {
        let family = match address {
            SocketAddr::V4(_) => AddressFamily::INET,
            SocketAddr::V6(_) => AddressFamily::INET6,
        };
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let socket = rustix::net::socket_with(family, SocketType::STREAM, flags, None)?;
        sockopt::set_tcp_nodelay(&socket, true)?;
        match rustix::net::connect(&socket, &address) {
            Ok(()) | Err(Errno::INPROGRESS) => Ok(Self { socket, address }),
            Err(errno) => Err(errno),
        }
    }

    /// Call this once the socket can be written.
    fn outcome(&self) -> Result<(), Errno> {
        sockopt::socket_error(&self.socket)??;
        // With nothing listening, a socket that was given the same port as its own connects to itself.
        let own_address = SocketAddr::try_from(rustix::net::getsockname(&self.socket)?);
        if own_address == Ok(self.address) {
            return Err(Errno::CONNREFUSED);
        }
        Ok(())
    }
}
