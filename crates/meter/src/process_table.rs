//! Which processes are a sandbox's: all that its own /proc shows, those on its tracer's roster, or the
//! descendants of a container's first process.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::fs::{AtFlags, Mode, OFlags};
use shutfast_sys::procfs;
use shutfast_sys::procfs::ids_in;

use crate::roster;

/// Lists the processes of one instance.
pub struct ProcessTable {
    proc: OwnedFd,
    membership: Membership,
}

/// Which of the processes in a /proc belong to the instance.
enum Membership {
    All,
    OnRoster(File),
    DescendantsOf(i32),
}

impl ProcessTable {
    /// Every process in the given /proc.
    pub fn of(proc: OwnedFd) -> Self {
        Self {
            proc,
            membership: Membership::All,
        }
    }

    /// The processes on a tracer's roster, or else every process in the caller's /proc.
    pub fn on_host(roster: Option<OwnedFd>) -> io::Result<Self> {
        let proc = rustix::fs::open("/proc", OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
        let membership = match roster {
            Some(roster) => Membership::OnRoster(roster.into()),
            None => Membership::All,
        };
        Ok(Self { proc, membership })
    }

    pub fn descendants_of(ancestor: i32) -> io::Result<Self> {
        Ok(Self {
            membership: Membership::DescendantsOf(ancestor),
            ..Self::on_host(None)?
        })
    }

    /// The /proc in which the ids hold.
    pub fn folder(&self) -> BorrowedFd<'_> {
        self.proc.as_fd()
    }

    /// Whether a tracer keeps the list. The ids are then the workloads', and no others.
    pub fn has_tracer(&self) -> bool {
        matches!(self.membership, Membership::OnRoster(_))
    }

    pub fn ids(&self) -> io::Result<Vec<i32>> {
        match &self.membership {
            Membership::All => ids_in(self.folder(), "."),
            Membership::OnRoster(file) => roster::read(file),
            Membership::DescendantsOf(ancestor) => self.descendants(*ancestor),
        }
    }

    fn descendants(&self, ancestor: i32) -> io::Result<Vec<i32>> {
        let mut found = Vec::new();
        let mut parents = vec![ancestor];
        while let Some(parent) = parents.pop() {
            for thread in self.threads(parent)? {
                let children =
                    procfs::read_at(self.folder(), format!("{parent}/task/{thread}/children"));
                let children = procfs::gone_is_empty(children)?;
                for child in children.split_whitespace() {
                    let child = child.parse().map_err(io::Error::other)?;
                    found.push(child);
                    parents.push(child);
                }
            }
        }
        Ok(found)
    }

    /// The threads of a process. The list is empty if the process has ended.
    pub fn threads(&self, process: i32) -> io::Result<Vec<i32>> {
        procfs::gone_is_empty(ids_in(self.folder(), &format!("{process}/task")))
    }

    /// The id that each process has outside. `member` is any workload, and shows which namespace to look for.
    pub fn host_ids(&self, member: i32) -> io::Result<HashMap<i32, i32>> {
        if self.has_tracer() {
            return Ok(self.ids()?.into_iter().map(|id| (id, id)).collect());
        }
        let namespace = |proc, id| {
            rustix::fs::statat(proc, format!("{id}/ns/pid"), AtFlags::empty())
                .map(|found| found.st_ino)
        };
        // A process whose status cannot be read has ended, and is left out.
        let innermost = |proc, id| -> Option<i32> {
            let status = procfs::read_at(proc, format!("{id}/status")).unwrap_or_default();
            procfs::field(&status, "NSpid:")?
                .rsplit('\t')
                .next()?
                .parse()
                .ok()
        };
        let host = Self::on_host(None)?;
        let wanted = namespace(self.folder(), member)?;
        // With `syscalls` waived, a workload can be in a namespace of its own, where the numbers mean others.
        let status = procfs::read_at(self.folder(), format!("{member}/status"))?;
        if procfs::field(&status, "NSpid:") != Some(&member.to_string()) {
            return Ok(HashMap::new());
        }
        let inside = host
            .ids()?
            .into_iter()
            .filter(|id| namespace(host.folder(), *id) == Ok(wanted));
        Ok(inside
            .filter_map(|id| Some((innermost(host.folder(), id)?, id)))
            .collect())
    }
}
