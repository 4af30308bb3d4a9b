//! The host's end of the connections that reach the proxy through the guest's channel.

use std::io;
use std::os::fd::BorrowedFd;
use std::sync::Arc;

use rustix::event::PollFlags;
use shutfast_egress::Proxy;
use shutfast_guest::Tunnels;
use shutfast_protocol::{HostMessage, TunnelFrame, TunnelId};

use crate::link::GuestLink;
use crate::outbox::Outbox;

pub struct ProxyTunnels {
    proxy: Arc<Proxy>,
    tunnels: Tunnels,
    pub outbox: Outbox,
}

impl ProxyTunnels {
    pub fn new(proxy: Arc<Proxy>, link: Arc<GuestLink>) -> io::Result<Self> {
        Ok(Self {
            proxy,
            tunnels: Tunnels::default(),
            outbox: Outbox::start(link)?,
        })
    }

    pub fn receive(&mut self, id: TunnelId, frame: TunnelFrame) -> io::Result<()> {
        if !matches!(frame, TunnelFrame::Open) {
            return self.tunnels.receive(id, frame);
        }
        match self.tunnels.has_room().then(|| self.proxy.connect()) {
            Some(Ok(socket)) => self.tunnels.add(id, socket)?,
            // The workload sees the failure as a reset connection.
            Some(Err(_)) | None => self
                .outbox
                .send(id, HostMessage::Tunnel(TunnelFrame::Reset)),
        }
        Ok(())
    }

    pub fn interests(&self) -> impl Iterator<Item = (BorrowedFd<'_>, PollFlags)> {
        self.tunnels.interests()
    }

    pub fn advance(&mut self) {
        self.tunnels
            .advance(|id, frame| self.outbox.send(id, HostMessage::Tunnel(frame)));
    }
}
