//! Frames on a sandbox's channel: a little-endian `u32` length, then a postcard value.
//!
//! The kernel restarts no call on a socket that has a timeout, even after a signal that has no handler.
//! So they are retried here, and their timeout counts from the last signal.

use std::io::{self, IoSlice, IoSliceMut, Read, Write};
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;

use rustix::io::retry_on_intr;
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags,
};
use serde::Serialize;
use serde::de::DeserializeOwned;

const HEADER_BYTES: usize = 4;
/// The kernel's limit on descriptors in one message.
const MAX_DESCRIPTORS: usize = 253;
const MAX_SETUP_BYTES: usize = 8 << 20;

/// Appends `value` to `out` as one frame.
pub fn encode(value: &impl Serialize, out: &mut Vec<u8>) {
    let start = out.len();
    out.extend([0; HEADER_BYTES]);
    postcard::to_io(value, &mut *out).expect("frames are plain data");
    let length =
        u32::try_from(out.len() - start - HEADER_BYTES).expect("senders bound their frames");
    out[start..start + HEADER_BYTES].copy_from_slice(&length.to_le_bytes());
}

fn body_length(header: [u8; HEADER_BYTES], max_bytes: usize) -> io::Result<usize> {
    match u32::from_le_bytes(header) as usize {
        length if length <= max_bytes => Ok(length),
        length => Err(io::Error::other(format!(
            "a frame of {length} bytes is over the limit of {max_bytes}"
        ))),
    }
}

/// Cuts a byte stream into frames, holding no more than one frame and one read.
pub struct Decoder {
    bytes: Vec<u8>,
    /// How many of `bytes` have been decoded.
    taken: usize,
    max_bytes: usize,
}

impl Decoder {
    pub fn new(max_bytes: usize) -> Self {
        Self {
            bytes: Vec::new(),
            taken: 0,
            max_bytes,
        }
    }

    /// Reads once. Returns false at the end of the stream.
    pub fn fill(&mut self, source: BorrowedFd) -> io::Result<bool> {
        const READ_BYTES: usize = 128 << 10;
        self.discard_decoded();
        if self.bytes.is_empty() {
            self.bytes.shrink_to(2 * READ_BYTES);
        }
        self.bytes.reserve(READ_BYTES);
        let count = retry_on_intr(|| {
            rustix::io::read(source, rustix::buffer::spare_capacity(&mut self.bytes))
        })?;
        Ok(count > 0)
    }

    /// Adds bytes that came some other way.
    pub fn push(&mut self, bytes: &[u8]) {
        self.discard_decoded();
        self.bytes.extend_from_slice(bytes);
    }

    fn discard_decoded(&mut self) {
        self.bytes.drain(..self.taken);
        self.taken = 0;
    }

    /// Decodes the next frame. Returns `None` if it has not all arrived.
    pub fn next_frame<T: DeserializeOwned>(&mut self) -> io::Result<Option<T>> {
        let Some((header, rest)) = self.bytes[self.taken..].split_first_chunk() else {
            return Ok(None);
        };
        let length = body_length(*header, self.max_bytes)?;
        let Some(body) = rest.get(..length) else {
            return Ok(None);
        };
        self.taken += HEADER_BYTES + body.len();
        postcard::from_bytes(body)
            .map(Some)
            .map_err(io::Error::other)
    }
}

/// Sends one set-up frame, with descriptors.
pub fn send(to: &UnixStream, value: &impl Serialize, files: &[BorrowedFd]) -> io::Result<()> {
    let mut frame = Vec::new();
    encode(value, &mut frame);
    send_bytes(to, &frame, files)
}

/// Sends a frame that is already encoded, with descriptors.
pub fn send_bytes(mut to: &UnixStream, frame: &[u8], files: &[BorrowedFd]) -> io::Result<()> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS))];
    let mut attached = SendAncillaryBuffer::new(&mut space);
    if !files.is_empty() && !attached.push(SendAncillaryMessage::ScmRights(files)) {
        return Err(io::Error::other("too many descriptors for one message"));
    }
    let sent = retry_on_intr(|| {
        rustix::net::sendmsg(
            to,
            &[IoSlice::new(frame)],
            &mut attached,
            SendFlags::NOSIGNAL,
        )
    })?;
    if sent == 0 {
        return Err(io::ErrorKind::WriteZero.into());
    }
    to.write_all(&frame[sent..])
}

/// Receives one set-up frame and its descriptors, and not a byte more.
pub fn receive<T: DeserializeOwned>(from: &UnixStream) -> io::Result<(T, Vec<OwnedFd>)> {
    let (body, files) = receive_bytes(from, MAX_SETUP_BYTES)?;
    let value = postcard::from_bytes(&body).map_err(io::Error::other)?;
    Ok((value, files))
}

/// Receives one frame's body, without decoding it, and its descriptors.
pub fn receive_bytes(
    mut from: &UnixStream,
    max_bytes: usize,
) -> io::Result<(Vec<u8>, Vec<OwnedFd>)> {
    let mut header = [0; HEADER_BYTES];
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS))];
    let mut attached = RecvAncillaryBuffer::new(&mut space);
    let into = &mut [IoSliceMut::new(&mut header)];
    let received =
        retry_on_intr(|| rustix::net::recvmsg(from, into, &mut attached, RecvFlags::CMSG_CLOEXEC))?;
    if received.flags.contains(ReturnFlags::CTRUNC) {
        return Err(rustix::io::Errno::MFILE.into());
    }
    let mut files = Vec::new();
    for message in attached.drain() {
        if let RecvAncillaryMessage::ScmRights(rights) = message {
            files.extend(rights);
        }
    }
    from.read_exact(&mut header[received.bytes..])?;
    let mut body = vec![0; body_length(header, max_bytes)?];
    from.read_exact(&mut body)?;
    Ok((body, files))
}

#[cfg(test)]
mod tests {
    use std::os::fd::AsFd;

    use super::*;

    #[test]
    fn frames_survive_arriving_a_byte_at_a_time() {
        let (mut writer, reader) = UnixStream::pair().unwrap();
        let mut bytes = Vec::new();
        encode(&"one", &mut bytes);
        encode(&"two", &mut bytes);
        let mut decoder = Decoder::new(16);
        let mut seen: Vec<String> = Vec::new();
        for byte in bytes {
            writer.write_all(&[byte]).unwrap();
            assert!(decoder.fill(reader.as_fd()).unwrap());
            if let Some(frame) = decoder.next_frame().unwrap() {
                seen.push(frame);
            }
        }
        assert_eq!(seen, ["one", "two"]);
    }

    #[test]
    fn an_oversized_frame_is_refused_from_its_header() {
        let (mut writer, reader) = UnixStream::pair().unwrap();
        writer.write_all(&u32::MAX.to_le_bytes()).unwrap();
        let mut decoder = Decoder::new(16);
        decoder.fill(reader.as_fd()).unwrap();
        assert!(decoder.next_frame::<String>().is_err());
    }
}
