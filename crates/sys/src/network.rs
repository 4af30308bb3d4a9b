//! A network namespace with nothing but loopback. It is the slowest thing to make, so the launcher
//! makes it on another CPU while the first process builds its root.

use std::ffi::c_int;
use std::io;
use std::net::SocketAddrV4;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};

use rustix::net::{AddressFamily, SocketFlags, SocketType, netlink};
use rustix::process::WaitOptions;
use rustix::thread::LinkNameSpaceType;

use crate::process::{unshare, vfork};
use crate::result::{check, new_descriptor};

const BACKLOG: i32 = 256;

/// `owner` is the sandbox's user namespace, so that its first process may move in. Also returns a socket that
/// listens inside, if there is to be a proxy.
pub fn make_namespace(
    owner: BorrowedFd,
    listen_at: Option<SocketAddrV4>,
) -> io::Result<(OwnedFd, Option<OwnedFd>)> {
    let mut made = Err(io::ErrorKind::Interrupted.into());
    let mut body = || {
        made = enter_and_make(owner)
            .and_then(|network| Ok((network, listen_at.map(listen).transpose()?)));
        0
    };
    // SAFETY: the body makes system calls only, and its errors are plain numbers.
    let helper = unsafe { vfork(libc::CLONE_FILES, &mut body) }?;
    rustix::process::waitpid(Some(helper), WaitOptions::empty())?;
    made
}

fn listen(address: SocketAddrV4) -> io::Result<OwnedFd> {
    let socket = rustix::net::socket_with(
        AddressFamily::INET,
        SocketType::STREAM,
        SocketFlags::CLOEXEC,
        None,
    )?;
    rustix::net::bind(&socket, &address)?;
    Ok(rustix::net::listen(&socket, BACKLOG).map(|()| socket)?)
}

fn enter_and_make(owner: BorrowedFd) -> io::Result<OwnedFd> {
    rustix::thread::move_into_link_name_space(owner, Some(LinkNameSpaceType::User))?;
    unshare(libc::CLONE_NEWNET)?;
    let socket = rustix::net::socket_with(
        AddressFamily::UNIX,
        SocketType::DGRAM,
        SocketFlags::CLOEXEC,
        None,
    )?;
    // SAFETY: all zeroes is a valid `ifreq`, of which the first two requests use the name and flags.
    // The third returns a new descriptor.
    unsafe {
        let mut request: libc::ifreq = std::mem::zeroed();
        request.ifr_name[..2].copy_from_slice(&[b'l' as _, b'o' as _]);
        check(libc::ioctl(
            socket.as_raw_fd(),
            libc::SIOCGIFFLAGS as _,
            &mut request,
        ))?;
        // In a new namespace it is down. One that is up is the host's, and not ours to change.
        if c_int::from(request.ifr_ifru.ifru_flags) != libc::IFF_LOOPBACK {
            return Err(io::ErrorKind::InvalidData.into());
        }
        request.ifr_ifru.ifru_flags |= libc::IFF_UP as libc::c_short;
        check(libc::ioctl(
            socket.as_raw_fd(),
            libc::SIOCSIFFLAGS as _,
            &request,
        ))?;
        new_descriptor(libc::ioctl(socket.as_raw_fd(), libc::SIOCGSKNS as _))
    }
}

/// Opens a sock_diag(7) socket, which lists the sockets of the caller's network namespace.
/// `None` where the kernel or a filter does not offer it.
pub fn open_socket_table() -> io::Result<Option<OwnedFd>> {
    use rustix::io::Errno;
    let protocol = Some(netlink::SOCK_DIAG);
    match rustix::net::socket_with(
        AddressFamily::NETLINK,
        SocketType::RAW,
        SocketFlags::CLOEXEC,
        protocol,
    ) {
        Ok(socket) => Ok(Some(socket)),
        Err(Errno::PROTONOSUPPORT | Errno::AFNOSUPPORT | Errno::PERM | Errno::ACCESS) => Ok(None),
        Err(errno) => Err(errno.into()),
    }
}
