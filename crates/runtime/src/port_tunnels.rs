//! The monitor's end of the connections from the host to an instance's ports.

use std::collections::HashMap;
use std::io;
use std::os::fd::BorrowedFd;

use rustix::event::PollFlags;
use shutfast_guest::Tunnels;
use shutfast_protocol::{HostMessage, PortFrame, TunnelFrame, TunnelId};

use crate::outbox::Outbox;
use crate::port_orders::{ConnectFailure, PendingConnection, PortOrder};

/// The most connections to one instance's ports.
pub(crate) const MAX_PORT_CONNECTIONS: usize = 256;

pub(crate) struct PortTunnels {
    connecting: HashMap<TunnelId, PendingConnection>,
    tunnels: Tunnels,
    outbox: Outbox,
}

impl PortTunnels {
    pub fn new(outbox: Outbox) -> Self {
        Self {
            connecting: HashMap::new(),
            tunnels: Tunnels::default(),
            outbox,
        }
    }

    /// An answer that cannot be given has lost its caller, whose reset is on its way.
    pub fn carry_out(&mut self, id: TunnelId, order: PortOrder) {
        if self.is_full() {
            // The order may follow at once on the end of another connection, which has yet to be read.
            self.advance();
        }
        match order {
            PortOrder::Connect(_, pending) if self.is_full() => {
                drop(pending.answer.send(Err(ConnectFailure::TooMany)));
            }
            PortOrder::Connect(port, pending) => {
                self.connecting.insert(id, pending);
                self.send(id, PortFrame::Connect(port));
            }
            PortOrder::Reset => {
                if self.connecting.remove(&id).is_some() || self.tunnels.remove(id) {
                    self.send(id, PortFrame::Tunnel(TunnelFrame::Reset));
                }
            }
        }
    }

    /// An error means that the guest has broken the protocol. A frame may cross with a reset, and is then dropped.
    pub fn receive(&mut self, id: TunnelId, frame: PortFrame) -> io::Result<()> {
        match frame {
            PortFrame::Tunnel(frame) => self.tunnels.receive(id, frame)?,
            PortFrame::Connected => {
                if let Some(pending) = self.connecting.remove(&id) {
                    self.tunnels.add(id, pending.socket)?;
                    drop(pending.answer.send(Ok(())));
                }
            }
            PortFrame::Failed(errno) => {
                if let Some(pending) = self.connecting.remove(&id) {
                    drop(pending.answer.send(Err(ConnectFailure::Errno(errno))));
                }
            }
            PortFrame::Connect(_) => return Err(io::Error::other("the guest sent a host's frame")),
        }
        Ok(())
    }

    pub fn interests(&self) -> impl Iterator<Item = (BorrowedFd<'_>, PollFlags)> {
        self.tunnels.interests()
    }

    pub fn advance(&mut self) {
        self.tunnels.advance(|id, frame| {
            let message = HostMessage::Port(PortFrame::Tunnel(frame));
            self.outbox.send(id, message);
        });
    }

    fn is_full(&self) -> bool {
        self.connecting.len() + self.tunnels.count() >= MAX_PORT_CONNECTIONS
    }

    fn send(&self, id: TunnelId, frame: PortFrame) {
        self.outbox.send(id, HostMessage::Port(frame));
    }
}
