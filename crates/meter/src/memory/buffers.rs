//! The kernel memory behind a sandbox's pipes and sockets, which is in no process's size.
//!
//! What can be read is counted as it is. The rest is taken to be full, and the filter keeps a workload from
//! enlarging it.

use std::collections::{HashMap, HashSet};
use std::io;
use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};

use rustix::fs::{AtFlags, CWD, FileType, Mode, OFlags};
use shutfast_sys::procfs;
use shutfast_sys::procfs::gone_is_empty;

use super::sockets::{Socket, SocketTable};
use crate::open_files::{self, FileId, OpenFile, file_id};
use crate::workloads::ProcessMemory;

const PAGES_IN_A_PIPE: u64 = 16;
/// A drained pipe keeps this many for reuse.
const PAGES_IN_AN_EMPTY_PIPE: u64 = 2;
const EMPTY_SOCKET_BYTES: u64 = 4096;
/// The last write to a socket can pass its buffer's size by about this much.
const SOCKET_OVERRUN_BYTES: u64 = 64 << 10;
/// The kernel's own default, for where the setting cannot be read.
const DEFAULT_SOCKET_BUFFER_BYTES: u64 = 212_992;
/// Processes that have not been looked at by then are treated as if they hid their descriptors.
const MAX_LISTING_TIME: Duration = Duration::from_secs(1);

/// Where a sandbox's sockets are.
pub enum SocketScope {
    /// In a namespace of its own, which also shows those that no process has open.
    Private(Option<SocketTable>),
    Host {
        has_internet_sockets: bool,
    },
}

#[derive(Clone, Copy, Default)]
pub(super) struct Buffered {
    pub measured: u64,
    /// The most that the rest can hold.
    pub assumed: u64,
}

/// One descriptor for each pipe and socket.
#[derive(Default)]
struct Descriptors {
    pipes: HashMap<FileId, OpenFile>,
    sockets: HashMap<u64, OpenFile>,
    /// What those that could not be listed can hold.
    hidden_bytes: u64,
}

/// Amounts up to `negligible` are assumed, because measuring them is not worth the time.
pub(super) fn measure(
    proc: BorrowedFd,
    workloads: &[&ProcessMemory],
    network: &SocketScope,
    negligible: u64,
) -> io::Result<Buffered> {
    let descriptors = list_descriptors(proc, workloads)?;
    let mut buffered = Buffered {
        measured: 0,
        assumed: descriptors.hidden_bytes,
    };
    let are_pipes_negligible = descriptors.pipes.len() as u64 * full_pipe_bytes() <= negligible;
    for pipe in descriptors.pipes.values() {
        // A pipe that cannot be looked at is taken to be full.
        if !are_pipes_negligible && is_empty_pipe(proc, pipe) == Ok(true) {
            buffered.measured += PAGES_IN_AN_EMPTY_PIPE * rustix::param::page_size() as u64;
        } else {
            buffered.assumed += full_pipe_bytes();
        }
    }

    let listed = list_sockets(proc, &descriptors, network, negligible)?;
    let mut full_sockets = 0;
    for socket in &listed {
        buffered.measured += EMPTY_SOCKET_BYTES + socket.bytes;
        full_sockets += socket.unlisted_senders;
    }
    let is_unix: HashMap<_, _> = listed
        .iter()
        .map(|socket| (socket.inode, socket.is_unix))
        .collect();
    for (inode, socket) in &descriptors.sockets {
        let is_unix = is_unix.get(inode);
        if is_unix.is_none() {
            full_sockets += 1;
        }
        if is_unix != Some(&false) {
            full_sockets += descriptors_in_flight(proc, socket)?;
        }
    }
    if full_sockets > 0 {
        buffered.assumed += full_sockets * full_socket_bytes();
    }
    Ok(buffered)
}

/// What the TCP and UDP sockets of a private network hold.
pub(super) fn loopback_bytes(proc: BorrowedFd, network: &SocketScope) -> io::Result<u64> {
    match network {
        SocketScope::Private(Some(table)) if has_internet_sockets(proc)? => Ok(table
            .internet_sockets()?
            .iter()
            .map(|socket| socket.bytes)
            .sum()),
        _ => Ok(0),
    }
}

fn list_descriptors(proc: BorrowedFd, workloads: &[&ProcessMemory]) -> io::Result<Descriptors> {
    let deadline = Instant::now() + MAX_LISTING_TIME;
    let mut descriptors = Descriptors::default();
    for process in workloads {
        let files = if Instant::now() < deadline {
            open_files::open_in(proc, &process.folder)
        } else {
            Err(io::ErrorKind::PermissionDenied.into())
        };
        let files = match files {
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {
                descriptors.hidden_bytes += hidden_bytes(proc, process)?;
                continue;
            }
            files => files?,
        };
        for file in files {
            match file.kind() {
                FileType::Fifo => {
                    descriptors.pipes.insert(file_id(&file.status), file);
                }
                FileType::Socket => {
                    descriptors.sockets.insert(file.status.stx_ino, file);
                }
                _ => {}
            }
        }
    }
    Ok(descriptors)
}

fn hidden_bytes(proc: BorrowedFd, process: &ProcessMemory) -> io::Result<u64> {
    let folder = rustix::fs::statat(proc, format!("{}/fd", process.folder), AtFlags::empty());
    let size = folder.map(|folder| folder.st_size as u64);
    // From Linux 6.2 the folder's size is the number of descriptors. Before, only the table's size is known.
    match gone_is_empty(size.map_err(Into::into))? {
        0 => Ok(process.descriptor_slots * full_pipe_bytes()),
        count => Ok(count * full_socket_bytes()),
    }
}

fn list_sockets(
    proc: BorrowedFd,
    descriptors: &Descriptors,
    network: &SocketScope,
    negligible: u64,
) -> io::Result<Vec<Socket>> {
    let mut sockets = Vec::new();
    match network {
        SocketScope::Private(None) => {}
        SocketScope::Private(Some(table)) => {
            if !descriptors.sockets.is_empty() || descriptors.hidden_bytes > 0 {
                sockets.extend(table.unix_sockets()?);
            }
            if has_internet_sockets(proc)? {
                sockets.extend(table.internet_sockets()?);
            }
        }
        SocketScope::Host { .. } if descriptors.sockets.is_empty() => {}
        SocketScope::Host {
            has_internet_sockets: false,
        } if descriptors.sockets.len() as u64 * full_socket_bytes() <= negligible => {}
        SocketScope::Host {
            has_internet_sockets,
        } => {
            let Some(table) = shutfast_sys::network::open_socket_table()?.map(SocketTable) else {
                return Ok(sockets);
            };
            sockets.extend(table.unix_sockets()?);
            if *has_internet_sockets {
                sockets.extend(table.internet_sockets()?);
            }
            sockets.retain(|socket| descriptors.sockets.contains_key(&socket.inode));
        }
    }
    // A socket that moves in the kernel's table during a listing can appear twice.
    let mut seen = HashSet::new();
    sockets.retain(|socket| socket.inode == 0 || seen.insert(socket.inode));
    Ok(sockets)
}

/// Listing them walks a table that the whole host shares, so these counts are read first.
fn has_internet_sockets(proc: BorrowedFd) -> io::Result<bool> {
    let mut counts = gone_is_empty(procfs::read_at(proc, "1/net/sockstat"))?;
    // If the kernel hides the counts, only a listing can tell.
    if counts.is_empty() {
        return Ok(true);
    }
    counts += &gone_is_empty(procfs::read_at(proc, "1/net/sockstat6"))?;
    let keys = ["TCP: inuse", "UDP: inuse", "TCP6: inuse", "UDP6: inuse"];
    Ok(keys
        .into_iter()
        .any(|key| procfs::number(&counts, key) > Some(0)))
}

/// Descriptors that were sent to this socket and have not been received. Each could be a pipe or a socket.
fn descriptors_in_flight(proc: BorrowedFd, socket: &OpenFile) -> io::Result<u64> {
    let path = socket.link.replace("/fd/", "/fdinfo/");
    let details = open_files::hidden_is_empty(gone_is_empty(procfs::read_at(proc, path)))?;
    Ok(procfs::number(&details, "scm_fds:").unwrap_or(0))
}

fn is_empty_pipe(proc: BorrowedFd, pipe: &OpenFile) -> rustix::io::Result<bool> {
    const PIPEFS: u32 = 0x5049_5045;
    // The workload may have replaced the descriptor, and opening a FIFO or a device has effects.
    let handle = rustix::fs::openat(
        proc,
        &pipe.link,
        OFlags::PATH | OFlags::CLOEXEC,
        Mode::empty(),
    )?;
    let is_unnamed = rustix::fs::fstatfs(&handle)?.f_type as u32 == PIPEFS;
    if !is_unnamed || rustix::fs::fstat(&handle)?.st_ino != pipe.status.stx_ino {
        return Ok(false);
    }
    let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::CLOEXEC;
    let reader = rustix::fs::open(procfs::path_of(&handle), flags, Mode::empty())?;
    Ok(rustix::io::ioctl_fionread(reader)? == 0)
}

fn full_pipe_bytes() -> u64 {
    PAGES_IN_A_PIPE * rustix::param::page_size() as u64
}

fn full_socket_bytes() -> u64 {
    static BYTES: std::sync::LazyLock<u64> = std::sync::LazyLock::new(|| {
        let setting = |name| {
            procfs::read_at(CWD, format!("/proc/sys/net/core/{name}"))
                .ok()?
                .trim()
                .parse()
                .ok()
        };
        let buffer = setting("wmem_default").max(setting("rmem_default"));
        // A workload may ask for the usual default, even where the host's is lower.
        (buffer.unwrap_or(0).max(DEFAULT_SOCKET_BUFFER_BYTES) + SOCKET_OVERRUN_BYTES)
            .max(full_pipe_bytes())
    });
    *BYTES
}
