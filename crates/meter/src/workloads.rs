//! What /proc shows of an instance's processes.

use std::collections::HashMap;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};

use rustix::fs::{Gid, Mode, OFlags, Uid};
use rustix::io::Errno;
use rustix::process::{Pid, Signal};
use shutfast_sys::procfs::gone_is_empty;
use shutfast_sys::{credentials, procfs};

use crate::proc_text::{context_switches, kilobytes, stat_field};
use crate::process_table::ProcessTable;
use crate::write_counter::{self, Written};

/// Positions in /proc/PID/stat: the time spent in user mode and in the kernel.
const CPU_TIME_FIELDS: [usize; 2] = [14, 15];
const FOLDER_FLAGS: OFlags = OFlags::DIRECTORY.union(OFlags::CLOEXEC);

/// A number for each task that changes whenever the task runs.
pub(crate) type Activity = HashMap<i32, u64>;

/// Identifies an instance that has a tracer, and whose processes are in the host's /proc.
pub struct TracedInstance {
    pub tracer: Pid,
    pub guest: i32,
    /// The workload's ids, where they are not ours.
    pub user: Option<(Uid, Gid)>,
}

/// What /proc/PID/status says of one process. Sizes are in bytes, and count a shared page in full.
#[derive(Clone)]
pub(crate) struct ProcessMemory {
    pub pid: i32,
    /// The folder in /proc that shows its memory: its own, or a thread's if its first thread has ended.
    pub folder: String,
    pub parent: i32,
    pub private: u64,
    pub shared: u64,
    pub page_tables: u64,
    pub peak_address_space: u64,
    pub descriptor_slots: u64,
    pub ignores_children: bool,
    /// Its context switches, if it has one thread and that is asleep.
    pub switches_while_asleep: Option<u64>,
}

/// The processes of one instance. A workload is any of them but the guest.
pub(crate) struct Workloads {
    pub table: ProcessTable,
    /// The guest's id in `table`.
    pub guest: i32,
    pub traced: Option<TracedInstance>,
}

impl Workloads {
    /// The /proc in which the ids hold.
    pub fn proc(&self) -> BorrowedFd<'_> {
        self.table.folder()
    }

    /// Runs `inspect` with the workload's file-system ids. Root in a container may not look into another
    /// user's processes, but may look as that user.
    pub fn as_their_user<T>(&self, inspect: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
        let Some(user) = self.traced.as_ref().and_then(|traced| traced.user) else {
            return inspect();
        };
        let own = credentials::swap_file_ids(user)?;
        let result = inspect();
        credentials::swap_file_ids(own)?;
        result
    }

    pub fn ids(&self) -> io::Result<Vec<i32>> {
        let mut ids = self.table.ids()?;
        ids.retain(|pid| *pid != self.guest);
        Ok(ids)
    }

    /// The tracer and the guest, which work for the workloads, and then the workloads.
    pub fn ids_with_own(&self) -> io::Result<Vec<i32>> {
        let tracer = self.traced.as_ref().map(|traced| traced.tracer);
        let mut ids = Vec::from_iter(tracer.map(|tracer| tracer.as_raw_pid()));
        ids.push(self.guest);
        ids.extend(self.ids()?);
        Ok(ids)
    }

    /// For each workload, the folder in /proc that shows its files and mappings.
    pub fn folders(&self) -> io::Result<Vec<String>> {
        let mut sizes = self.sizes()?;
        sizes.remove(&self.guest);
        Ok(sizes.into_values().map(|size| size.folder).collect())
    }

    /// An undumpable process shows neither its open files nor its count of bytes written.
    pub fn any_is_undumpable(&self) -> io::Result<bool> {
        let mut sizes = self.sizes()?;
        sizes.remove(&self.guest);
        for size in sizes.into_values() {
            let path = format!("{}/fd", size.folder);
            let is_denied = self.as_their_user(|| {
                let listing = rustix::fs::openat(self.proc(), path, FOLDER_FLAGS, Mode::empty());
                Ok(matches!(listing, Err(Errno::ACCESS)))
            })?;
            // A process that has just ended is denied too.
            if is_denied && self.read_size(size.pid, size.folder)?.is_some() {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// The counts of a child that no one waits for are lost when it exits.
    pub fn any_ignores_children(&self) -> io::Result<bool> {
        Ok(self.sizes()?.values().any(|size| size.ignores_children))
    }

    pub fn written(&self) -> io::Result<Option<Written>> {
        let ids = self.ids()?;
        self.as_their_user(|| Ok(write_counter::read(self.proc(), self.guest, &ids)))
    }

    pub fn activity(&self) -> io::Result<Activity> {
        let mut activity = Activity::new();
        for pid in self.ids()? {
            for thread in self.table.threads(pid)? {
                let folder = format!("{pid}/task/{thread}");
                let stat = self.read(&folder, "stat")?;
                let ticks: u64 = CPU_TIME_FIELDS
                    .into_iter()
                    .map(|position| stat_field(&stat, position))
                    .sum();
                let status = self.read(&folder, "status")?;
                activity.insert(thread, ticks + context_switches(&status));
            }
        }
        Ok(activity)
    }

    /// Kills a process, unless it has ended or its id has passed to a process outside the instance.
    pub fn kill(&self, pid: i32) -> io::Result<()> {
        let kill = || {
            // A folder in /proc serves as a handle for signals.
            let process =
                rustix::fs::openat(self.proc(), pid.to_string(), FOLDER_FLAGS, Mode::empty())?;
            let status = procfs::read_at(process.as_fd(), "status")?;
            if self.is_inside(&status) {
                rustix::process::pidfd_send_signal(process, Signal::KILL)?;
            }
            Ok(())
        };
        gone_is_empty(kill())
    }

    /// The memory of every process in the table, which can include the guest.
    pub fn sizes(&self) -> io::Result<HashMap<i32, ProcessMemory>> {
        let mut sizes = HashMap::new();
        for pid in self.table.ids()? {
            if let Some(size) = self.size_of(pid)? {
                sizes.insert(pid, size);
            }
        }
        Ok(sizes)
    }

    fn size_of(&self, pid: i32) -> io::Result<Option<ProcessMemory>> {
        if let Some(size) = self.read_size(pid, pid.to_string())? {
            return Ok(Some(size));
        }
        // A process whose first thread has ended shows its memory only through the others.
        for thread in self.table.threads(pid)? {
            if let Some(size) = self.read_size(pid, format!("{pid}/task/{thread}"))? {
                return Ok(Some(size));
            }
        }
        Ok(None)
    }

    fn read_size(&self, pid: i32, folder: String) -> io::Result<Option<ProcessMemory>> {
        let status = self.read(&folder, "status")?;
        if procfs::field(&status, "RssAnon:").is_none() || !self.is_inside(&status) {
            return Ok(None);
        }
        let bytes = |key| kilobytes(&status, key);
        let ignores_children = procfs::field(&status, "SigIgn:").is_some_and(|digits| {
            u64::from_str_radix(digits, 16).is_ok_and(|mask| mask & (1 << (libc::SIGCHLD - 1)) != 0)
        });
        let is_asleep = procfs::number(&status, "Threads:") == Some(1)
            && procfs::field(&status, "State:").is_some_and(|state| state.starts_with('S'));
        Ok(Some(ProcessMemory {
            pid,
            folder,
            parent: procfs::number(&status, "PPid:").unwrap_or(0) as i32,
            private: bytes("RssAnon:") + bytes("VmSwap:") + bytes("VmPTE:"),
            shared: bytes("RssShmem:"),
            page_tables: bytes("VmPTE:"),
            peak_address_space: bytes("VmPeak:"),
            descriptor_slots: procfs::number(&status, "FDSize:").unwrap_or(0),
            ignores_children,
            switches_while_asleep: is_asleep.then(|| context_switches(&status)),
        }))
    }

    /// An id on a tracer's roster can be reused just after it was read.
    fn is_inside(&self, status: &str) -> bool {
        let tracer = procfs::number(status, "TracerPid:");
        self.traced
            .as_ref()
            .is_none_or(|traced| tracer == Some(traced.tracer.as_raw_pid() as u64))
    }

    /// Reads a file in a process's folder. The text is empty if the process has ended.
    pub fn read(&self, folder: &str, file: &str) -> io::Result<String> {
        gone_is_empty(procfs::read_at(self.proc(), format!("{folder}/{file}")))
    }
}
