//! The host's end of the connections that reach the proxy through the guest's channel.

use std::io;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::sync::mpsc::{self, Sender};

use rustix::event::PollFlags;
use shutfast_egress::Proxy;
use shutfast_guest::Tunnels;
use shutfast_protocol::{HostMessage, ProcessId, TunnelFrame, TunnelId};

use crate::link::GuestLink;

pub struct ProxyTunnels {
    proxy: Arc<Proxy>,
    tunnels: Tunnels,
    /// An engine's relay may take nothing until its own output is read, so another thread does the sending.
    outbox: Sender<(ProcessId, HostMessage)>,
}

impl ProxyTunnels {
    pub fn new(proxy: Arc<Proxy>, link: Arc<GuestLink>) -> io::Result<Self> {
        let (outbox, queued) = mpsc::channel();
        std::thread::Builder::new().spawn(move || {
            for (id, message) in queued {
                link.send(id, &message);
            }
        })?;
        Ok(Self {
            proxy,
            tunnels: Tunnels::default(),
            outbox,
        })
    }

    pub fn send(&self, id: ProcessId, message: HostMessage) {
        self.outbox
            .send((id, message))
            .expect("the thread lasts as long as its sender");
    }

    pub fn receive(&mut self, id: TunnelId, frame: TunnelFrame) -> io::Result<()> {
        if !matches!(frame, TunnelFrame::Open) {
            return self.tunnels.receive(id, frame);
        }
        match self.tunnels.has_room().then(|| self.proxy.connect()) {
            Some(Ok(socket)) => self.tunnels.add(id, socket)?,
            // The workload sees the failure as a reset connection.
            Some(Err(_)) | None => self.send(id, HostMessage::Tunnel(TunnelFrame::Reset)),
        }
        Ok(())
    }

    pub fn interests(&self) -> impl Iterator<Item = (BorrowedFd<'_>, PollFlags)> {
        self.tunnels.interests()
    }

    pub fn advance(&mut self) {
        let mut frames = Vec::new();
        self.tunnels
            .advance(|id, frame| frames.push((id, HostMessage::Tunnel(frame))));
        for (id, message) in frames {
            self.send(id, message);
        }
    }
}
