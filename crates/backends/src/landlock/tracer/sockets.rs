//! A network of the sandbox's own, with no namespace.
//!
//! Every socket is a Unix stream socket, even one that a workload takes for TCP, so none can reach a network. The
//! workload's own `bind`, `listen` and `connect` are never made. The tracer makes them, and only ever on files in
//! one folder that no workload and no other user can enter. An address just chooses a name in that folder.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::ops::RangeInclusive;
use std::os::fd::OwnedFd;

use libc::*;
use rustix::fs::{AtFlags, Dir, FileType, Mode, OFlags};
use rustix::io::{Errno, Result};
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use shutfast_sys::procfs;
use shutfast_sys::signals;

use super::lookup::{FileFinder, GivenPath};
use super::socket_address::{MAX_ADDRESS_BYTES, SocketAddress, escaped, loopback_like};
use super::socket_names::{self, bound_address};
use super::tracee::{Answer, FollowUp, Tracee};
use super::view::View;
use super::zones::{Zones, inode_of};

const EPHEMERAL_PORTS: RangeInclusive<u16> = 32768..=60999;
/// TCP retries a connection that finds the queue full, and a Unix socket does not, so every queue is this long.
const BACKLOG: i32 = 4096;
const MAX_CONNECT_SECONDS: u32 = 10;
const BINDS_BETWEEN_SWEEPS: u32 = 256;

pub(crate) struct Sockets {
    folder: OwnedFd,
    last_port: u16,
    binds: u32,
}

impl Sockets {
    /// The folder becomes the tracer's working folder, since `bind` takes only a short path.
    pub fn new(folder: OwnedFd) -> Result<Self> {
        rustix::process::fchdir(&folder)?;
        Ok(Self {
            folder,
            last_port: *EPHEMERAL_PORTS.start(),
            binds: 0,
        })
    }

    /// `None` if the call is of another kind.
    #[allow(non_upper_case_globals)]
    pub(super) fn answer(
        &mut self,
        tracee: &mut Tracee,
        view: &View,
        zones: &Zones,
    ) -> Option<Result<Answer>> {
        let mut call = tracee.call;
        Some(match call.number {
            SYS_socket => {
                call.arguments[0] = AF_UNIX as u64;
                call.arguments[2] = 0;
                Ok(Answer::Replace(call, FollowUp::Nothing))
            }
            SYS_bind => self
                .answer_bind(tracee, view, zones)
                .map(|()| Answer::Return(Ok(0))),
            SYS_listen => self.answer_listen(tracee).map(|()| Answer::Return(Ok(0))),
            SYS_connect => self.answer_connect(tracee, view),
            SYS_getsockname | SYS_getpeername => socket_names::answer(tracee),
            SYS_accept | SYS_accept4 if tracee.thread().is_err() => Ok(Answer::Proceed),
            SYS_accept | SYS_accept4 => {
                call.arguments[1] = 0;
                Ok(Answer::Replace(call, FollowUp::GivePeerAddress))
            }
            SYS_getsockopt => answer_tcp_option(tracee),
            _ => return None,
        })
    }

    fn answer_bind(&mut self, tracee: &mut Tracee, view: &View, zones: &Zones) -> Result<()> {
        let address = read_address(tracee)?;
        let socket = tracee.take_file(tracee.call.int(0))?;
        if bound_address(&socket)?.is_some() {
            return Err(Errno::INVAL);
        }
        match address {
            SocketAddress::Internet(address) => self.bind_port(&socket, address),
            SocketAddress::Unix(ref name) if name.starts_with(&[0]) => {
                let key = abstract_key(name);
                if self.is_bound(&key)? {
                    return Err(Errno::ADDRINUSE);
                }
                self.bind(&socket, &address, Some(&key))
            }
            SocketAddress::Unix(ref path) => {
                let lookup = FileFinder {
                    thread: tracee.thread()?,
                    view,
                };
                let key = make_socket_file(path, &lookup, zones)?;
                self.bind(&socket, &address, Some(&key))
            }
        }
    }

    fn bind_port(&mut self, socket: &OwnedFd, mut address: SocketAddr) -> Result<()> {
        if !is_local(address.ip()) {
            return Err(Errno::ADDRNOTAVAIL);
        }
        if address.port() == 0 {
            address.set_port(self.free_port()?);
        }
        let [key, _] = port_keys(address);
        if self.is_bound(&key)? {
            return Err(Errno::ADDRINUSE);
        }
        self.bind(socket, &SocketAddress::Internet(address), Some(&key))
    }

    fn free_port(&mut self) -> Result<u16> {
        for _ in EPHEMERAL_PORTS {
            self.last_port += 1;
            if !EPHEMERAL_PORTS.contains(&self.last_port) {
                self.last_port = *EPHEMERAL_PORTS.start();
            }
            let [first, second] = port_keys((Ipv4Addr::LOCALHOST, self.last_port).into());
            if !self.is_bound(&first)? && !self.is_bound(&second)? {
                return Ok(self.last_port);
            }
        }
        Err(Errno::ADDRINUSE)
    }

    /// Gives the socket its address. With a `key`, it can be connected to by that name.
    fn bind(
        &mut self,
        socket: &OwnedFd,
        address: &SocketAddress,
        key: Option<&[u8]>,
    ) -> Result<()> {
        self.binds += 1;
        if self.binds.is_multiple_of(BINDS_BETWEEN_SWEEPS) {
            self.remove_closed()?;
        }
        let name = address.to_file_name();
        rustix::process::umask(Mode::RWXG | Mode::RWXO);
        rustix::net::bind(socket, &SocketAddrUnix::new(&name)?)?;
        match key {
            Some(key) => rustix::fs::renameat(&self.folder, &name, &self.folder, key),
            None => rustix::fs::unlinkat(&self.folder, &name, AtFlags::empty()),
        }
    }

    fn answer_listen(&mut self, tracee: &mut Tracee) -> Result<()> {
        let socket = tracee.take_file(tracee.call.int(0))?;
        // This fails for a socket to which the kernel has given an abstract name, which the host could reach.
        if bound_address(&socket)?.is_none() {
            self.bind_port(&socket, (Ipv4Addr::UNSPECIFIED, 0).into())?;
        }
        rustix::net::listen(socket, BACKLOG)
    }

    fn answer_connect(&mut self, tracee: &mut Tracee, view: &View) -> Result<Answer> {
        let address = read_address(tracee)?;
        let keys = match &address {
            SocketAddress::Internet(address) if !is_local(address.ip()) => {
                return Err(Errno::NETUNREACH);
            }
            SocketAddress::Internet(address) => port_keys(*address).into(),
            SocketAddress::Unix(name) if name.starts_with(&[0]) => vec![abstract_key(name)],
            SocketAddress::Unix(path) => {
                let lookup = FileFinder {
                    thread: tracee.thread()?,
                    view,
                };
                vec![file_key(&lookup.file(&in_working_folder(path), true)?)?]
            }
        };
        let mut listener = None;
        for key in keys {
            if listener.is_none() && self.is_bound(&key)? {
                listener = Some(self.address_of(&key)?);
            }
        }
        let (listener, _file) = listener.ok_or(Errno::CONNREFUSED)?;
        let socket = tracee.take_file(tracee.call.int(0))?;
        if let SocketAddress::Internet(address) = address
            && bound_address(&socket)?.is_none()
        {
            let own = SocketAddr::new(loopback_like(address.ip()), self.free_port()?);
            self.bind(&socket, &SocketAddress::Internet(own), None)?;
        }
        // The tracer must not wait for room in the listener's queue.
        let flags = rustix::fs::fcntl_getfl(&socket)?;
        rustix::fs::fcntl_setfl(&socket, flags | OFlags::NONBLOCK)?;
        // The workload shares that flag, and could clear it. Then it ends with the tracer, and does not outlive it.
        signals::end_process_after(MAX_CONNECT_SECONDS);
        let connected = rustix::net::connect(&socket, &listener);
        signals::end_process_after(0);
        rustix::fs::fcntl_setfl(&socket, flags)?;
        match connected {
            Err(Errno::AGAIN) if !flags.contains(OFlags::NONBLOCK) => Ok(Answer::Repeat),
            connected => Ok(Answer::Return(connected.map(|()| 0))),
        }
    }

    /// An address for a key, which may be too long to be one itself. It holds while the file is open.
    fn address_of(&self, key: &[u8]) -> Result<(SocketAddrUnix, OwnedFd)> {
        let file = rustix::fs::openat(
            &self.folder,
            key,
            OFlags::PATH | OFlags::CLOEXEC,
            Mode::empty(),
        )?;
        Ok((SocketAddrUnix::new(procfs::path_of(&file))?, file))
    }

    /// Whether an open socket has this key. A datagram socket finds that out, and leaves the other undisturbed.
    fn is_bound(&self, key: &[u8]) -> Result<bool> {
        let (address, _file) = match self.address_of(key) {
            Err(Errno::NOENT) => return Ok(false),
            found => found?,
        };
        let probe = rustix::net::socket_with(
            AddressFamily::UNIX,
            SocketType::DGRAM,
            SocketFlags::CLOEXEC,
            None,
        )?;
        Ok(rustix::net::connect(probe, &address) == Err(Errno::PROTOTYPE))
    }

    fn remove_closed(&self) -> Result<()> {
        for entry in Dir::read_from(&self.folder)? {
            let entry = entry?;
            let key = entry.file_name().to_bytes();
            if !key.starts_with(b".") && !self.is_bound(key)? {
                rustix::fs::unlinkat(&self.folder, key, AtFlags::empty())?;
            }
        }
        Ok(())
    }
}

fn is_local(ip: IpAddr) -> bool {
    ip.to_canonical().is_loopback() || ip.to_canonical().is_unspecified()
}

/// The key of a port in the address's own family, and then in the other. `localhost` means both.
fn port_keys(address: SocketAddr) -> [Vec<u8>; 2] {
    let families = if address.ip().to_canonical().is_ipv4() {
        [4, 6]
    } else {
        [6, 4]
    };
    families.map(|family| format!("tcp{family}-{}", address.port()).into_bytes())
}

fn abstract_key(name: &[u8]) -> Vec<u8> {
    [b"@", &escaped(name)[..]].concat()
}

/// The file at a socket's path is only a marker, so a host's socket there leads to no key.
fn file_key(file: &OwnedFd) -> Result<Vec<u8>> {
    let (device, number) = inode_of(&rustix::fs::fstat(file)?);
    Ok(format!("file-{device}-{number}").into_bytes())
}

fn make_socket_file(path: &[u8], lookup: &FileFinder, zones: &Zones) -> Result<Vec<u8>> {
    let (folder, name) = lookup.entry(&in_working_folder(path))?;
    zones.check_entry(&folder, &name)?;
    lookup.adopt_umask()?;
    match rustix::fs::mknodat(
        &folder,
        &name,
        FileType::Socket,
        Mode::from_raw_mode(0o777),
        0,
    ) {
        Err(Errno::EXIST) => return Err(Errno::ADDRINUSE),
        made => made?,
    }
    let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    file_key(&rustix::fs::openat(folder, name, flags, Mode::empty())?)
}

fn in_working_folder(path: &[u8]) -> GivenPath {
    GivenPath {
        folder: AT_FDCWD,
        path: path.into(),
    }
}

fn read_address(tracee: &Tracee) -> Result<SocketAddress> {
    let length = usize::try_from(tracee.call.int(2)).or(Err(Errno::INVAL))?;
    SocketAddress::parse(
        &tracee
            .thread()?
            .read(tracee.call.arguments[1], length.min(MAX_ADDRESS_BYTES))?,
    )
}

/// The options of TCP and IP have no effect here. Each reads as zero, but data is never delayed.
fn answer_tcp_option(tracee: &Tracee) -> Result<Answer> {
    let [_, level, option, value, length, _] = tracee.call.arguments;
    let thread = tracee.thread()?;
    let room = u32::from_ne_bytes(thread.read(length, 4)?.as_chunks().0[0]).min(256);
    let mut bytes = vec![0; room as usize];
    if (level as i32, option as i32) == (IPPROTO_TCP, TCP_NODELAY) && room > 0 {
        bytes[0] = 1;
    }
    thread.write(value, &bytes)?;
    thread.write(length, &room.to_ne_bytes())?;
    Ok(Answer::Return(Ok(0)))
}
