//! Network namespaces: making one that has only loopback, and listing the sockets in one.

use std::ffi::c_int;
use std::io;
use std::net::SocketAddrV4;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};

use rustix::io::Errno;
use rustix::net::{AddressFamily, Protocol, SocketFlags, SocketType, netlink};
use rustix::process::WaitOptions;
use rustix::thread::LinkNameSpaceType;

use crate::process::{unshare, vfork};
use crate::result::{check, new_descriptor};

const BACKLOG: i32 = 256;

/// Makes a network namespace in which loopback is up and nothing else exists. Returns it and, with
/// `listen_at`, a TCP socket that listens inside it.
///
/// The namespace belongs to the user namespace `owner`, so that a process there may enter it. A helper that
/// shares our descriptors does the work, since a process cannot leave a user namespace that it has entered.
pub fn make_namespace(
    owner: BorrowedFd,
    listen_at: Option<SocketAddrV4>,
) -> io::Result<(OwnedFd, Option<OwnedFd>)> {
    let make = || {
        rustix::thread::move_into_link_name_space(owner, Some(LinkNameSpaceType::User))?;
        let namespace = enter_new_namespace()?;
        let listener = listen_at.map(listen).transpose()?;
        Ok((namespace, listener))
    };
    // This error stands if the helper is killed.
    let mut made = Err(io::ErrorKind::Interrupted.into());
    let mut body = || {
        made = make();
        0
    };
    // SAFETY: the body makes system calls only, and its errors are plain numbers.
    let helper = unsafe { vfork(libc::CLONE_FILES, &mut body) }?;
    rustix::process::waitpid(Some(helper), WaitOptions::empty())?;
    made
}

/// Moves the caller into a new network namespace in which loopback is up, and returns that namespace.
pub fn enter_new_namespace() -> io::Result<OwnedFd> {
    unshare(libc::CLONE_NEWNET)?;
    let socket = open_socket(AddressFamily::UNIX, SocketType::DGRAM, None)?;
    let fd = socket.as_raw_fd();
    // SAFETY: all zeroes is a valid `ifreq`.
    let mut request: libc::ifreq = unsafe { std::mem::zeroed() };
    request.ifr_name[..2].copy_from_slice(&[b'l' as _, b'o' as _]);
    // SAFETY: the request reads the name and fills the flags.
    check(unsafe { libc::ioctl(fd, libc::SIOCGIFFLAGS as _, &mut request) })?;
    // SAFETY: the union holds the flags, as filled above.
    let flags = unsafe { request.ifr_ifru.ifru_flags };
    // In a new namespace loopback is down. One that is up is the host's, and not ours to change.
    if c_int::from(flags) != libc::IFF_LOOPBACK {
        return Err(io::ErrorKind::InvalidData.into());
    }
    request.ifr_ifru.ifru_flags = flags | libc::IFF_UP as libc::c_short;
    // SAFETY: the request reads the name and the flags.
    check(unsafe { libc::ioctl(fd, libc::SIOCSIFFLAGS as _, &request) })?;
    // SAFETY: the request takes nothing, and returns a new descriptor.
    unsafe { new_descriptor(libc::ioctl(fd, libc::SIOCGSKNS as _)) }
}

fn listen(address: SocketAddrV4) -> io::Result<OwnedFd> {
    let socket = open_socket(AddressFamily::INET, SocketType::STREAM, None)?;
    rustix::net::bind(&socket, &address)?;
    rustix::net::listen(&socket, BACKLOG)?;
    Ok(socket)
}

/// Opens a sock_diag(7) socket, which lists the sockets of the caller's network namespace. Returns `None` where
/// the kernel or a filter does not offer it.
pub fn open_socket_table() -> io::Result<Option<OwnedFd>> {
    let protocol = Some(netlink::SOCK_DIAG);
    match open_socket(AddressFamily::NETLINK, SocketType::RAW, protocol) {
        Ok(socket) => Ok(Some(socket)),
        Err(Errno::PROTONOSUPPORT | Errno::AFNOSUPPORT | Errno::PERM | Errno::ACCESS) => Ok(None),
        Err(errno) => Err(errno.into()),
    }
}

fn open_socket(
    family: AddressFamily,
    kind: SocketType,
    protocol: Option<Protocol>,
) -> Result<OwnedFd, Errno> {
    rustix::net::socket_with(family, kind, SocketFlags::CLOEXEC, protocol)
}
