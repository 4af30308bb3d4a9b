//! What the host needs to measure a sandbox. Only init can open these, since each shows the namespaces of the
//! process that opened it.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::fs::OFlags;
use shutfast_sys::{network, procfs};

use crate::handshake::{FdName, NamedFds};
use crate::plan::LaunchPlan;

pub struct MeterFiles {
    /// The sandbox's /proc, from which no workload can hide.
    pub proc: OwnedFd,
    pub root: OwnedFd,
    /// Each of these is here if the plan needs it and the kernel has it.
    pub socket_table: Option<OwnedFd>,
    pub ipc_tables: Option<[OwnedFd; 3]>,
}

impl MeterFiles {
    pub(crate) fn open(plan: &LaunchPlan, proc: OwnedFd) -> io::Result<Self> {
        let mut files = Self {
            proc,
            root: procfs::open("/", OFlags::PATH)?,
            socket_table: None,
            ipc_tables: None,
        };
        if plan.measures_sockets {
            files.socket_table = network::open_socket_table()?;
        }
        if plan.limits.supervised_memory.is_some() {
            files.ipc_tables = procfs::open_ipc_tables()?;
        }
        Ok(files)
    }

    pub(crate) fn named(&self) -> Vec<(FdName, BorrowedFd<'_>)> {
        let mut fds = vec![
            (FdName::Proc, self.proc.as_fd()),
            (FdName::Root, self.root.as_fd()),
        ];
        if let Some(table) = &self.socket_table {
            fds.push((FdName::SocketTable, table.as_fd()));
        }
        if let Some(tables) = &self.ipc_tables {
            fds.extend(tables.iter().map(|table| (FdName::IpcTable, table.as_fd())));
        }
        fds
    }

    pub(crate) fn from_named(mut fds: NamedFds) -> io::Result<Self> {
        let ipc_tables = match <[OwnedFd; 3]>::try_from(fds.take_all(FdName::IpcTable)) {
            Ok(tables) => Some(tables),
            Err(tables) if tables.is_empty() => None,
            Err(_) => return Err(io::ErrorKind::InvalidData.into()),
        };
        Ok(Self {
            proc: fds.take(FdName::Proc)?,
            root: fds.take(FdName::Root)?,
            socket_table: fds.take_all(FdName::SocketTable).pop(),
            ipc_tables,
        })
    }
}
