//! Tells a workload its sockets' addresses as it gave them, and not the names that stand for them.

use std::os::fd::OwnedFd;

use rustix::io::{Errno, Result};
use rustix::net::{SocketAddrAny, SocketAddrUnix};

use super::socket_address::SocketAddress;
use super::tracee::{Answer, Tracee};

/// Answers `getsockname` and `getpeername`.
pub(super) fn answer(tracee: &mut Tracee) -> Result<Answer> {
    if tracee.thread().is_err() {
        return Ok(Answer::Proceed);
    }
    let socket = tracee.take_file(tracee.call.int(0))?;
    let address = match (tracee.call.number, bound_address(&socket)) {
        (libc::SYS_getpeername, _) => peer_address(&socket)?,
        (_, Ok(Some(own))) if rustix::net::getpeername(&socket).is_ok() => own.connected(),
        (_, Ok(Some(own))) => own,
        _ => return Ok(Answer::Proceed),
    };
    write_address(tracee, &address)?;
    Ok(Answer::Return(Ok(0)))
}

/// Completes an `accept` that has given this descriptor.
pub(super) fn give_peer_address(tracee: &mut Tracee, accepted: i32) -> Result<Answer> {
    // The caller has the connection even if it has no descriptor to spare for finding the address.
    let address = tracee
        .take_file(accepted)
        .and_then(|socket| peer_address(&socket));
    write_address(tracee, &address.unwrap_or(SocketAddress::Unix(Vec::new())))?;
    Ok(Answer::Return(Ok(accepted as u64)))
}

/// The address that the tracer gave this socket. A name from anywhere else is an error.
pub(super) fn bound_address(socket: &OwnedFd) -> Result<Option<SocketAddress>> {
    decode(rustix::net::getsockname(socket)?)
}

fn peer_address(socket: &OwnedFd) -> Result<SocketAddress> {
    let real = rustix::net::getpeername(socket)?;
    let peer = real.and_then(|real| decode(real).ok()?);
    let peer = peer.unwrap_or(SocketAddress::Unix(Vec::new())).connected();
    Ok(match bound_address(socket) {
        Ok(Some(SocketAddress::Internet(own))) => peer.in_family_of(own.ip()),
        _ => peer,
    })
}

fn decode(real: SocketAddrAny) -> Result<Option<SocketAddress>> {
    if real.addr_len() as usize <= size_of::<libc::sa_family_t>() {
        return Ok(None);
    }
    let real = SocketAddrUnix::try_from(real)?;
    let name = real.path_bytes().ok_or(Errno::INVAL)?;
    SocketAddress::from_file_name(name)
        .map(Some)
        .ok_or(Errno::INVAL)
}

fn write_address(tracee: &Tracee, address: &SocketAddress) -> Result<()> {
    let thread = tracee.thread()?;
    let [_, buffer, length, ..] = tracee.call.arguments;
    let room = u32::from_ne_bytes(thread.read(length, 4)?.as_chunks().0[0]) as usize;
    let bytes = address.to_bytes();
    thread.write(buffer, &bytes[..bytes.len().min(room)])?;
    thread.write(length, &(bytes.len() as u32).to_ne_bytes())
}
