//! Connections that are carried over the channel. The guest and the host each run one end of this.

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::event::PollFlags;
use rustix::io::Errno;
use rustix::net::{SendFlags, Shutdown};
use shutfast_protocol::{CHUNK, TunnelFrame, TunnelId};

/// The most unacknowledged bytes in each direction of a connection.
const WINDOW: usize = 4 * CHUNK;
/// This is a little over what the proxy serves, so that it can tell the excess why they are refused.
const MAX_OPEN: usize = 288;

#[derive(Default)]
pub struct Tunnels {
    open: BTreeMap<TunnelId, Tunnel>,
}

struct Tunnel {
    socket: OwnedFd,
    unwritten: VecDeque<u8>,
    /// The bytes that the other end has yet to acknowledge.
    unacknowledged: usize,
    /// The socket has reached the end of its input.
    is_drained: bool,
    /// The other end of the tunnel will send no more data.
    has_peer_ended: bool,
    /// All of that data has been written, and the socket is shut down for writing.
    is_shut_down: bool,
}

impl Tunnels {
    pub fn has_room(&self) -> bool {
        self.open.len() < MAX_OPEN
    }

    pub fn count(&self) -> usize {
        self.open.len()
    }

    /// Closes a tunnel without telling the other end. Returns whether it was open.
    pub fn remove(&mut self, id: TunnelId) -> bool {
        self.open.remove(&id).is_some()
    }

    pub fn add(&mut self, id: TunnelId, socket: OwnedFd) -> io::Result<()> {
        rustix::io::ioctl_fionbio(&socket, true)?;
        let tunnel = Tunnel {
            socket,
            unwritten: VecDeque::new(),
            unacknowledged: 0,
            is_drained: false,
            has_peer_ended: false,
            is_shut_down: false,
        };
        self.open.insert(id, tunnel);
        Ok(())
    }

    /// Handles a frame from the other end. An error means that the other end has broken the protocol.
    pub fn receive(&mut self, id: TunnelId, frame: TunnelFrame) -> io::Result<()> {
        // The tunnel may have been closed here while the frame was on its way.
        let Some(tunnel) = self.open.get_mut(&id) else {
            return Ok(());
        };
        match frame {
            TunnelFrame::Data(bytes) if tunnel.unwritten.len() + bytes.len() <= WINDOW => {
                tunnel.unwritten.extend(bytes)
            }
            TunnelFrame::Data(_) | TunnelFrame::Open => {
                return Err(io::Error::other("a tunnel's protocol was broken"));
            }
            TunnelFrame::Ack(bytes) => {
                tunnel.unacknowledged = tunnel.unacknowledged.saturating_sub(bytes)
            }
            TunnelFrame::End => tunnel.has_peer_ended = true,
            TunnelFrame::Reset => {
                // A peer may answer and then hang up, so what came before the reset is passed on if it fits.
                tunnel.unwritten.make_contiguous();
                tunnel.write(&mut drop).ok();
                self.open.remove(&id);
            }
        }
        Ok(())
    }

    /// What to wait for before [`Self::advance`] can do more.
    pub fn interests(&self) -> impl Iterator<Item = (BorrowedFd<'_>, PollFlags)> {
        self.open.values().filter_map(|tunnel| {
            let mut flags = PollFlags::empty();
            flags.set(
                PollFlags::IN,
                !tunnel.is_drained && tunnel.unacknowledged < WINDOW,
            );
            flags.set(PollFlags::OUT, !tunnel.unwritten.is_empty());
            (!flags.is_empty()).then(|| (tunnel.socket.as_fd(), flags))
        })
    }

    /// Moves what bytes it can without waiting.
    pub fn advance(&mut self, mut send: impl FnMut(TunnelId, TunnelFrame)) {
        self.open.retain(|id, tunnel| {
            let mut send = |frame| send(*id, frame);
            // Reading comes first, since a peer that has answered and hung up makes a write fail.
            tunnel.read(&mut send);
            match tunnel.write(&mut send) {
                Ok(()) => !(tunnel.is_drained && tunnel.is_shut_down),
                Err(_) => {
                    send(TunnelFrame::Reset);
                    false
                }
            }
        });
    }
}

impl Tunnel {
    fn read(&mut self, send: &mut impl FnMut(TunnelFrame)) {
        while !self.is_drained && self.unacknowledged < WINDOW {
            let mut bytes = Vec::with_capacity(CHUNK.min(WINDOW - self.unacknowledged));
            match rustix::io::read(&self.socket, rustix::buffer::spare_capacity(&mut bytes)) {
                Err(Errno::AGAIN | Errno::INTR) => break,
                // A failure ends the stream in order, so that what was read before a reset is still delivered.
                Ok(0) | Err(_) => {
                    self.is_drained = true;
                    send(TunnelFrame::End);
                }
                Ok(count) => {
                    self.unacknowledged += count;
                    send(TunnelFrame::Data(bytes));
                }
            }
        }
    }

    fn write(&mut self, send: &mut impl FnMut(TunnelFrame)) -> Result<(), Errno> {
        if !self.unwritten.is_empty() {
            match rustix::net::send(
                &self.socket,
                self.unwritten.as_slices().0,
                SendFlags::NOSIGNAL,
            ) {
                Err(Errno::AGAIN | Errno::INTR) => {}
                sent => {
                    let count = sent?;
                    self.unwritten.drain(..count);
                    send(TunnelFrame::Ack(count));
                }
            }
        }
        if self.unwritten.is_empty() && self.has_peer_ended && !self.is_shut_down {
            self.is_shut_down = true;
            rustix::net::shutdown(&self.socket, Shutdown::Write)?;
        }
        Ok(())
    }
}
