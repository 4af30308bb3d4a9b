//! Asks the kernel how much memory each socket of a network namespace holds. See sock_diag(7).

use std::io;
use std::os::fd::OwnedFd;

use rustix::net::{RecvFlags, SendFlags};

const SOCK_DIAG_BY_FAMILY: u16 = 20;
const HEADER_BYTES: usize = 16;
/// The kernel puts at most this much in one reply.
const REPLY_BYTES: usize = 32 << 10;
/// Every state but TIME_WAIT, in which a socket has no buffers.
const STATES: u32 = 0xFFF & !(1 << 6);
const LISTENING: u8 = 10;

const UNIX_REQUEST_BYTES: usize = 24;
const UNIX_REPLY_BYTES: usize = 16;
/// The name, the peer, the queue's length and the memory.
const UNIX_SHOW: u32 = 0x01 | 0x04 | 0x10 | 0x20;
const UNIX_NAME: u16 = 0;
const UNIX_PEER: u16 = 2;
const UNIX_QUEUE: u16 = 4;
const UNIX_MEMORY: u16 = 5;
/// The default of `net.unix.max_dgram_qlen`, and one more.
const MAX_QUEUED_DATAGRAMS: u64 = 11;

const INET_REQUEST_BYTES: usize = 56;
const INET_REPLY_BYTES: usize = 72;
const INET_INODE_OFFSET: usize = 68;
const INET_MEMORY: u16 = 7;

// Positions in a socket's memory figures.
const RECEIVED: usize = 0;
const SENT: usize = 2;
const QUEUED_TO_SEND: usize = 5;

pub(super) struct Socket {
    pub inode: u64,
    pub is_unix: bool,
    pub bytes: u64,
    /// The kernel charges a Unix socket's data to its sender. This many senders that are in no list, because
    /// they may have been closed, can have data waiting here.
    pub unlisted_senders: u64,
}

/// It lists the sockets of the network namespace in which it was opened.
pub struct SocketTable(pub OwnedFd);

impl SocketTable {
    pub(super) fn unix_sockets(&self) -> io::Result<Vec<Socket>> {
        let mut request = [0; UNIX_REQUEST_BYTES];
        request[0] = libc::AF_UNIX as u8;
        request[4..8].copy_from_slice(&STATES.to_ne_bytes());
        request[12..16].copy_from_slice(&UNIX_SHOW.to_ne_bytes());
        self.list(&request, parse_unix)
    }

    pub(super) fn internet_sockets(&self) -> io::Result<Vec<Socket>> {
        let mut sockets = Vec::new();
        for family in [libc::AF_INET, libc::AF_INET6] {
            for protocol in [libc::IPPROTO_TCP, libc::IPPROTO_UDP] {
                let mut request = [0; INET_REQUEST_BYTES];
                request[0] = family as u8;
                request[1] = protocol as u8;
                request[2] = 1 << (INET_MEMORY - 1);
                request[4..8].copy_from_slice(&STATES.to_ne_bytes());
                sockets.extend(self.list(&request, parse_internet)?);
            }
        }
        Ok(sockets)
    }

    /// The list is empty if the kernel lacks the module for this kind of socket.
    fn list(&self, request: &[u8], parse: fn(&[u8]) -> Option<Socket>) -> io::Result<Vec<Socket>> {
        let mut message = Vec::new();
        message.extend(((HEADER_BYTES + request.len()) as u32).to_ne_bytes());
        message.extend(SOCK_DIAG_BY_FAMILY.to_ne_bytes());
        message.extend(((libc::NLM_F_REQUEST | libc::NLM_F_DUMP) as u16).to_ne_bytes());
        message.resize(HEADER_BYTES, 0);
        message.extend(request);
        rustix::net::send(&self.0, &message, SendFlags::empty())?;

        let malformed = || io::Error::other("the kernel's list of sockets is not understood");
        let mut sockets = Vec::new();
        let mut reply = vec![0; REPLY_BYTES];
        loop {
            // The kernel queues each part during the call before, so there is never a need to wait.
            let (length, _) = rustix::net::recv(&self.0, &mut reply[..], RecvFlags::DONTWAIT)?;
            let mut rest = &reply[..length];
            while !rest.is_empty() {
                let length = u32_at(rest, 0).ok_or_else(malformed)? as usize;
                let body = rest.get(HEADER_BYTES..length).ok_or_else(malformed)?;
                if u16_at(rest, 4) != Some(SOCK_DIAG_BY_FAMILY) {
                    let errno = -(u32_at(body, 0).ok_or_else(malformed)? as i32);
                    return match errno {
                        0 | libc::ENOENT => Ok(sockets),
                        _ => Err(io::Error::from_raw_os_error(errno)),
                    };
                }
                sockets.push(parse(body).ok_or_else(malformed)?);
                rest = rest.get(length.next_multiple_of(4)..).unwrap_or_default();
            }
        }
    }
}

fn parse_unix(body: &[u8]) -> Option<Socket> {
    let attributes = body.get(UNIX_REPLY_BYTES..)?;
    let number = |kind| attribute(attributes, kind).and_then(|value| u32_at(value, 0));
    let kind = i32::from(body[1]);
    let queued = number(UNIX_QUEUE)?;
    let is_peer_closed = number(UNIX_PEER) == Some(0);
    let unlisted_senders = if body[2] == LISTENING {
        u64::from(queued)
    } else if kind == libc::SOCK_DGRAM && attribute(attributes, UNIX_NAME).is_some() {
        MAX_QUEUED_DATAGRAMS
    } else {
        // Empty messages take memory too, and only a stream has none.
        u64::from(is_peer_closed && (queued > 0 || kind != libc::SOCK_STREAM))
    };
    let bytes = memory_figure(attribute(attributes, UNIX_MEMORY)?, SENT)?;
    Some(Socket {
        inode: u32_at(body, 4)?.into(),
        is_unix: true,
        bytes,
        unlisted_senders,
    })
}

fn parse_internet(body: &[u8]) -> Option<Socket> {
    // A connection that is still being made has no figures.
    let bytes = match attribute(body.get(INET_REPLY_BYTES..)?, INET_MEMORY) {
        Some(figures) => {
            memory_figure(figures, RECEIVED)? + memory_figure(figures, QUEUED_TO_SEND)?
        }
        None => 0,
    };
    let inode = u32_at(body, INET_INODE_OFFSET)?.into();
    Some(Socket {
        inode,
        is_unix: false,
        bytes,
        unlisted_senders: 0,
    })
}

fn attribute(mut attributes: &[u8], kind: u16) -> Option<&[u8]> {
    loop {
        let length = usize::from(u16_at(attributes, 0)?);
        let value = attributes.get(4..length)?;
        if u16_at(attributes, 2)? == kind {
            return Some(value);
        }
        attributes = attributes.get(length.next_multiple_of(4)..)?;
    }
}

fn memory_figure(figures: &[u8], position: usize) -> Option<u64> {
    u32_at(figures, 4 * position).map(u64::from)
}

fn u16_at(bytes: &[u8], offset: usize) -> Option<u16> {
    Some(u16::from_ne_bytes(*bytes.get(offset..)?.first_chunk()?))
}

fn u32_at(bytes: &[u8], offset: usize) -> Option<u32> {
    Some(u32::from_ne_bytes(*bytes.get(offset..)?.first_chunk()?))
}
