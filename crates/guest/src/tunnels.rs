//! Connections to the proxy, carried over the channel. The guest and the host each run one end of this.

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::event::PollFlags;
use rustix::io::Errno;
use rustix::net::{SendFlags, Shutdown};
use shutfast_protocol::{CHUNK, TunnelFrame, TunnelId};

/// Each way, for each connection.
const WINDOW: usize = 4 * CHUNK;
/// A little over what the proxy serves, so that it can tell the excess why they are refused.
const MAX_OPEN: usize = 288;

#[derive(Default)]
pub struct Tunnels {
    open: BTreeMap<TunnelId, Tunnel>,
}

struct Tunnel {
    socket: OwnedFd,
    unwritten: VecDeque<u8>,
    /// Sent, and not yet taken by the other end.
    untaken: usize,
    /// The socket has no more to say.
    is_drained: bool,
    /// The other end has no more, and whether the socket has been told.
    their_end: Option<bool>,
}

impl Tunnels {
    pub fn has_room(&self) -> bool {
        self.open.len() < MAX_OPEN
    }

    pub fn add(&mut self, id: TunnelId, socket: OwnedFd) -> io::Result<()> {
        rustix::io::ioctl_fionbio(&socket, true)?;
        let tunnel = Tunnel {
            socket,
            unwritten: VecDeque::new(),
            untaken: 0,
            is_drained: false,
            their_end: None,
        };
        self.open.insert(id, tunnel);
        Ok(())
    }

    /// The error is that the other end has broken the protocol.
    pub fn receive(&mut self, id: TunnelId, passage: TunnelFrame) -> io::Result<()> {
        // It may have been closed here while this was on its way.
        let Some(tunnel) = self.open.get_mut(&id) else {
            return Ok(());
        };
        match passage {
            TunnelFrame::Data(bytes) if tunnel.unwritten.len() + bytes.len() <= WINDOW => {
                tunnel.unwritten.extend(bytes)
            }
            TunnelFrame::Data(_) | TunnelFrame::Open => {
                return Err(io::Error::other("a tunnel's protocol was broken"));
            }
            TunnelFrame::Ack(bytes) => tunnel.untaken = tunnel.untaken.saturating_sub(bytes),
            TunnelFrame::End => drop(tunnel.their_end.get_or_insert(false)),
            TunnelFrame::Reset => drop(self.open.remove(&id)),
        }
        Ok(())
    }

    /// What to wait for before [`Self::advance`] can do more.
    pub fn interests(&self) -> impl Iterator<Item = (BorrowedFd<'_>, PollFlags)> {
        self.open.values().filter_map(|tunnel| {
            let mut flags = PollFlags::empty();
            flags.set(PollFlags::IN, !tunnel.is_drained && tunnel.untaken < WINDOW);
            flags.set(PollFlags::OUT, !tunnel.unwritten.is_empty());
            (!flags.is_empty()).then(|| (tunnel.socket.as_fd(), flags))
        })
    }

    /// Moves what bytes it can without waiting.
    pub fn advance(&mut self, mut tell: impl FnMut(TunnelId, TunnelFrame)) {
        self.open.retain(|id, tunnel| {
            let mut tell = |passage| tell(*id, passage);
            // Reading first, since a peer that has answered and hung up makes a write fail.
            tunnel.read(&mut tell);
            match tunnel.write(&mut tell) {
                Ok(()) => !(tunnel.is_drained && tunnel.their_end == Some(true)),
                Err(_) => {
                    tell(TunnelFrame::Reset);
                    false
                }
            }
        });
    }
}

impl Tunnel {
    fn read(&mut self, tell: &mut impl FnMut(TunnelFrame)) {
        while !self.is_drained && self.untaken < WINDOW {
            let mut bytes = Vec::with_capacity(CHUNK.min(WINDOW - self.untaken));
            match rustix::io::read(&self.socket, rustix::buffer::spare_capacity(&mut bytes)) {
                Err(Errno::AGAIN | Errno::INTR) => break,
                // Ending in order, so that what was read before a reset is still delivered.
                Ok(0) | Err(_) => {
                    self.is_drained = true;
                    tell(TunnelFrame::End);
                }
                Ok(count) => {
                    self.untaken += count;
                    tell(TunnelFrame::Data(bytes));
                }
            }
        }
    }

    fn write(&mut self, tell: &mut impl FnMut(TunnelFrame)) -> Result<(), Errno> {
        if !self.unwritten.is_empty() {
            match rustix::net::send(
                &self.socket,
                self.unwritten.as_slices().0,
                SendFlags::NOSIGNAL,
            ) {
                Err(Errno::AGAIN | Errno::INTR) => {}
                sent => {
                    self.unwritten.drain(..sent?);
                    tell(TunnelFrame::Ack(sent?));
                }
            }
        }
        if self.unwritten.is_empty() && self.their_end == Some(false) {
            self.their_end = Some(true);
            rustix::net::shutdown(&self.socket, Shutdown::Write)?;
        }
        Ok(())
    }
}
