//! The host's end of the connections that reach the proxy through the guest's channel.

use std::io;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::sync::mpsc::{self, Sender};

use rustix::event::PollFlags;
use shutfast_egress::Proxy;
use shutfast_guest::Tunnels;
use shutfast_protocol::{HostMessage, ProcessId, TunnelFrame, TunnelId};

use crate::link::Link;

pub struct ProxyTunnels {
    proxy: Arc<Proxy>,
    tunnels: Tunnels,
    /// An engine's relay may take nothing until its own output is read, so another thread does the sending.
    outbox: Sender<(ProcessId, HostMessage)>,
}

impl ProxyTunnels {
    pub fn new(proxy: Arc<Proxy>, link: Arc<Link>) -> io::Result<Self> {
        let (outbox, queued) = mpsc::channel();
        std::thread::Builder::new()
            .spawn(move || queued.iter().for_each(|(id, order)| link.send(id, &order)))?;
        Ok(Self {
            proxy,
            tunnels: Tunnels::default(),
            outbox,
        })
    }

    pub fn send(&self, id: ProcessId, order: HostMessage) {
        self.outbox
            .send((id, order))
            .expect("the thread lasts as long as its sender");
    }

    pub fn receive(&mut self, id: TunnelId, passage: TunnelFrame) -> io::Result<()> {
        if !matches!(passage, TunnelFrame::Open) {
            return self.tunnels.receive(id, passage);
        }
        match self.tunnels.has_room().then(|| self.proxy.connect()) {
            Some(Ok(socket)) => self.tunnels.add(id, socket)?,
            _ => self.send(id, HostMessage::Tunnel(TunnelFrame::Reset)),
        }
        Ok(())
    }

    pub fn interests(&self) -> impl Iterator<Item = (BorrowedFd<'_>, PollFlags)> {
        self.tunnels.interests()
    }

    pub fn advance(&mut self) {
        let mut told = Vec::new();
        self.tunnels
            .advance(|id, passage| told.push((id, HostMessage::Tunnel(passage))));
        told.into_iter()
            .for_each(|(id, order)| self.send(id, order));
    }
}
