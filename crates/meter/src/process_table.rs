//! Which processes are a sandbox's: all that its own /proc shows, those on its tracer's roster, or the
//! descendants of a container's first process.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::FileExt;

use rustix::fs::{AtFlags, MemfdFlags, Mode, OFlags};
use rustix::process::Pid;
use shutfast_sys::procfs;
use shutfast_sys::procfs::ids_in;

const SLOT: usize = size_of::<i32>();

pub struct ProcessTable {
    proc: OwnedFd,
    roster: Option<File>,
    ancestor: Option<i32>,
}

impl ProcessTable {
    pub fn of(proc: OwnedFd) -> Self {
        Self {
            proc,
            roster: None,
            ancestor: None,
        }
    }

    pub fn on_host(roster: Option<OwnedFd>) -> io::Result<Self> {
        let proc = rustix::fs::open("/proc", OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
        Ok(Self {
            proc,
            roster: roster.map(File::from),
            ancestor: None,
        })
    }

    pub fn descendants_of(ancestor: i32) -> io::Result<Self> {
        Ok(Self {
            ancestor: Some(ancestor),
            ..Self::on_host(None)?
        })
    }

    /// The /proc in which the ids hold.
    pub fn folder(&self) -> BorrowedFd<'_> {
        self.proc.as_fd()
    }

    /// Then the ids are the workloads', and no others.
    pub fn is_tracers(&self) -> bool {
        self.roster.is_some()
    }

    pub fn ids(&self) -> io::Result<Vec<i32>> {
        if let Some(ancestor) = self.ancestor {
            return self.descendants(ancestor);
        }
        let Some(roster) = &self.roster else {
            return ids_in(self.folder(), ".");
        };
        let mut slots = vec![0; roster.metadata()?.len() as usize];
        roster.read_exact_at(&mut slots, 0)?;
        Ok(slots
            .as_chunks()
            .0
            .iter()
            .map(|slot| i32::from_ne_bytes(*slot))
            .filter(|id| *id > 0)
            .collect())
    }

    fn descendants(&self, ancestor: i32) -> io::Result<Vec<i32>> {
        let mut found = Vec::new();
        let mut parents = vec![ancestor];
        while let Some(parent) = parents.pop() {
            for thread in self.threads(parent)? {
                let children =
                    procfs::read_at(self.folder(), format!("{parent}/task/{thread}/children"));
                for child in procfs::gone_is_empty(children)?
                    .split_whitespace()
                    .flat_map(str::parse::<i32>)
                {
                    found.push(child);
                    parents.push(child);
                }
            }
        }
        Ok(found)
    }

    /// Empty if the process has ended.
    pub fn threads(&self, process: i32) -> io::Result<Vec<i32>> {
        procfs::gone_is_empty(ids_in(self.folder(), &format!("{process}/task")))
    }

    /// The id that each process has outside. `member` is any workload, and shows which namespace to look for.
    pub fn host_ids(&self, member: i32) -> io::Result<HashMap<i32, i32>> {
        if self.is_tracers() {
            return Ok(self.ids()?.into_iter().map(|id| (id, id)).collect());
        }
        let namespace = |proc, id| {
            rustix::fs::statat(proc, format!("{id}/ns/pid"), AtFlags::empty())
                .map(|found| found.st_ino)
        };
        let innermost = |proc, id| -> Option<i32> {
            let status = procfs::read_at(proc, format!("{id}/status")).unwrap_or_default();
            procfs::field(&status, "NSpid:")?
                .rsplit('\t')
                .next()?
                .parse()
                .ok()
        };
        let (host, wanted) = (Self::on_host(None)?, namespace(self.folder(), member)?);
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

/// The tracer's list, kept in a file of slots so that reading it never waits for the tracer.
pub struct Roster {
    file: File,
    slots: HashMap<Pid, usize>,
    free: Vec<usize>,
}

impl Roster {
    pub fn new() -> io::Result<Self> {
        let file = rustix::fs::memfd_create(c"roster", MemfdFlags::CLOEXEC)?.into();
        Ok(Self {
            file,
            slots: HashMap::new(),
            free: Vec::new(),
        })
    }

    pub fn has(&self, process: Pid) -> bool {
        self.slots.contains_key(&process)
    }

    pub fn ids(&self) -> impl Iterator<Item = Pid> {
        self.slots.keys().copied()
    }

    pub fn add(&mut self, process: Pid) -> io::Result<()> {
        let slot = self.free.pop().unwrap_or(self.slots.len());
        self.slots.insert(process, slot);
        self.write(slot, process.as_raw_pid())
    }

    pub fn remove(&mut self, process: Pid) -> io::Result<()> {
        let Some(slot) = self.slots.remove(&process) else {
            return Ok(());
        };
        self.free.push(slot);
        self.write(slot, 0)
    }

    fn write(&self, slot: usize, id: i32) -> io::Result<()> {
        self.file
            .write_all_at(&id.to_ne_bytes(), (slot * SLOT) as u64)
    }
}

impl AsFd for Roster {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}
