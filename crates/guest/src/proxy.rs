//! Accepts the workloads' connections to the proxy, where the host cannot listen for them itself.

use std::io;
use std::net::TcpListener;
use std::os::fd::{AsFd, BorrowedFd};

use rustix::event::PollFlags;
use shutfast_protocol::{GuestMessage, TunnelFrame, TunnelId};

use crate::channel::HostChannel;
use crate::tunnels::Tunnels;

/// Makes a tunnel to the host for each connection.
pub(crate) struct ProxyForwarder {
    listener: TcpListener,
    tunnels: Tunnels,
    last_id: TunnelId,
}

impl ProxyForwarder {
    pub fn new(listener: TcpListener) -> Self {
        Self {
            listener,
            tunnels: Tunnels::default(),
            last_id: 0,
        }
    }

    pub fn set_nonblocking(&self) -> io::Result<()> {
        self.listener.set_nonblocking(true)
    }

    pub fn receive(&mut self, id: TunnelId, frame: TunnelFrame) -> io::Result<()> {
        self.tunnels.receive(id, frame)
    }

    /// Adds what to wait for before [`Self::advance`] can do more.
    pub fn add_interests<'a>(&'a self, interests: &mut Vec<(BorrowedFd<'a>, PollFlags)>) {
        interests.extend(self.tunnels.interests());
        if self.tunnels.has_room() {
            interests.push((self.listener.as_fd(), PollFlags::IN));
        }
    }

    /// Accepts connections and moves bytes, as far as it can without waiting.
    pub fn advance(&mut self, channel: &mut HostChannel) -> io::Result<()> {
        while self.tunnels.has_room() {
            // Usually no connection is waiting. One that is stays in the queue for the next call.
            let Ok((socket, _)) = self.listener.accept() else {
                break;
            };
            self.last_id = self.last_id.wrapping_add(1);
            socket.set_nodelay(true)?;
            self.tunnels.add(self.last_id, socket.into())?;
            channel.send(self.last_id, GuestMessage::Tunnel(TunnelFrame::Open));
        }
        self.tunnels
            .advance(|id, frame| channel.send(id, GuestMessage::Tunnel(frame)));
        Ok(())
    }
}
