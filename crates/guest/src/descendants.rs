//! Finds and ends the processes that descend from one that the host started, however they have detached.
//!
//! Each started process has a tag: a number that is stored as the hard value of a resource limit which Linux
//! does not enforce. Its descendants inherit the tag, even through `setsid` and a double fork.

use std::io;
use std::ops::RangeInclusive;

use rustix::io::Errno;
use rustix::process::{Pid, Signal};
use shutfast_meter::{ProcessTable, ProcessTimes};
use shutfast_protocol::ProcessId;
use shutfast_sys::exec::tag_of;
use shutfast_sys::procfs;

pub(crate) struct Descendants {
    processes: ProcessTable,
    /// Tags count down from here, since a hard limit can only be lowered.
    highest_tag: u64,
    /// The highest id that the host has given a process.
    last_id: ProcessId,
    is_init: bool,
}

impl Descendants {
    pub fn new(processes: ProcessTable) -> Self {
        let own = rustix::process::getpid();
        let inherited = rustix::process::getrlimit(shutfast_sys::exec::tag_resource())
            .maximum
            .unwrap_or(u64::MAX);
        // Guests that share the host's /proc must not share tags.
        let offset = if own.is_init() {
            0
        } else {
            (own.as_raw_pid() as u64) << ProcessId::BITS
        };
        Self {
            processes,
            highest_tag: inherited.saturating_sub(offset + 1),
            last_id: 0,
            is_init: own.is_init(),
        }
    }

    pub fn tag(&self, id: ProcessId) -> io::Result<u64> {
        self.highest_tag
            .checked_sub(id.into())
            .ok_or_else(|| Errno::NOLCK.into())
    }

    pub fn note_start(&mut self, id: ProcessId) {
        self.last_id = self.last_id.max(id);
    }

    /// Whether the tag is lower than any that has been given out.
    pub fn is_forged(&self, tag: u64) -> bool {
        tag < self.highest_tag.saturating_sub(self.last_id.into())
    }

    pub fn owner_of_tag(&self, tag: u64) -> Option<ProcessId> {
        self.highest_tag.checked_sub(tag)?.try_into().ok()
    }

    /// Kills what has the tag of process `id`, and says whether there was anything.
    pub fn kill(&self, id: ProcessId, spared: Option<Pid>) -> io::Result<bool> {
        let tag = self.tag(id)?;
        self.kill_tagged(tag..=tag, spared)
    }

    /// A number that names no signal is ignored.
    pub fn signal(&self, id: ProcessId, number: i32) -> io::Result<()> {
        if let Some(signal) = Signal::from_named_raw(number) {
            let tag = self.tag(id)?;
            self.signal_tagged(tag..=tag, None, signal)?;
        }
        Ok(())
    }

    /// Every process of the workloads.
    pub fn all(&self) -> io::Result<Vec<Pid>> {
        let all = self.processes.ids()?.into_iter().filter_map(Pid::from_raw);
        let belongs = |pid: &Pid| {
            if self.is_init || self.has_tracer() {
                !pid.is_init()
            } else {
                tag_of(*pid).is_ok_and(|tag| self.owner_of_tag(tag).is_some())
            }
        };
        Ok(all.filter(belongs).collect())
    }

    /// Every process in the table but the guest, whatever its tag.
    pub fn others(&self) -> io::Result<Vec<Pid>> {
        let own = rustix::process::getpid();
        let all = self.processes.ids()?.into_iter().filter_map(Pid::from_raw);
        Ok(all.filter(|pid| *pid != own).collect())
    }

    /// The text of /proc/PID/stat. It is empty if the process has gone, or if a tracer does not show it.
    pub fn stat(&self, pid: Pid) -> io::Result<String> {
        // A tracer shows a process only by its whole path.
        let proc = if self.has_tracer() { "/proc/" } else { "" };
        let path = format!("{proc}{}/stat", pid.as_raw_pid());
        match procfs::read_at(self.processes.folder(), path) {
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => Ok(String::new()),
            text => procfs::gone_is_empty(text),
        }
    }

    pub fn has_tracer(&self) -> bool {
        self.processes.has_tracer()
    }

    /// Whether nothing is left but processes that are freeing their memory, and have used no time to account for.
    pub fn are_only_exiting(&self) -> io::Result<bool> {
        for pid in self.others()? {
            let times = ProcessTimes::parse(&self.stat(pid)?);
            if !(times.is_exiting && (times.own + times.children).is_zero()) {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Kills every workload, and says whether there was any.
    pub fn kill_all(&self) -> io::Result<bool> {
        if self.has_tracer() {
            return self.kill_tagged(0..=u64::MAX, None);
        }
        if !self.is_init {
            return self.kill_tagged(
                self.highest_tag.saturating_sub(ProcessId::MAX.into())..=self.highest_tag,
                None,
            );
        }
        // To init, group 1 means every other process in its namespace.
        match rustix::process::kill_process_group(Pid::INIT, Signal::KILL) {
            Err(Errno::SRCH) => Ok(false),
            Err(errno) => Err(errno.into()),
            Ok(()) => Ok(true),
        }
    }

    fn status(&self, pid: Pid) -> io::Result<String> {
        procfs::read_at(
            self.processes.folder(),
            format!("{}/status", pid.as_raw_pid()),
        )
    }

    /// The interpreter's dead children stay until it waits for them, which may be never.
    fn is_zombie(&self, pid: Pid) -> bool {
        self.status(pid).is_ok_and(|status| {
            status.contains("\nState:\tZ") && status.contains("\nThreads:\t1\n")
        })
    }

    /// A killed process keeps its sockets open until its memory is freed, so a program could still be sent to it.
    pub fn is_dying(&self, pid: Pid) -> bool {
        self.status(pid)
            .is_ok_and(|status| has_fatal_signal(&status))
    }

    fn kill_tagged(&self, tags: RangeInclusive<u64>, spared: Option<Pid>) -> io::Result<bool> {
        self.signal_tagged(tags, spared, Signal::KILL)
    }

    fn signal_tagged(
        &self,
        tags: RangeInclusive<u64>,
        spared: Option<Pid>,
        signal: Signal,
    ) -> io::Result<bool> {
        let mut found = false;
        for pid in self.processes.ids()?.into_iter().filter_map(Pid::from_raw) {
            if Some(pid) != spared
                && tag_of(pid).is_ok_and(|tag| tags.contains(&tag))
                && !self.is_zombie(pid)
            {
                // The process may have ended since it was listed.
                found |= rustix::process::kill_process(pid, signal).is_ok();
            }
        }
        Ok(found)
    }
}

/// Whether a signal that ends the process is pending, going by the text of /proc/PID/status.
fn has_fatal_signal(status: &str) -> bool {
    // The kernel always prints these masks. One that was missing would hold no signal.
    let mask = |key| {
        let digits = procfs::field(status, key).unwrap_or("0");
        u64::from_str_radix(digits, 16).unwrap_or(0)
    };
    let pending = mask("SigPnd:") | mask("ShdPnd:");
    let handled = mask("SigBlk:") | mask("SigIgn:") | mask("SigCgt:");
    let unhandled = pending & !handled;
    [Signal::KILL, Signal::TERM, Signal::HUP]
        .iter()
        .any(|signal| unhandled & (1 << (signal.as_raw() - 1)) != 0)
}
