//! Finds and ends the processes that descend from a job, however they have detached.

use std::io;
use std::ops::RangeInclusive;

use rustix::io::Errno;
use rustix::process::{Pid, Signal};
use shutfast_meter::ProcessTable;
use shutfast_protocol::ProcessId;
use shutfast_sys::exec::tag_of;

pub(crate) struct Families {
    processes: ProcessTable,
    /// Tags count down from here, since a hard limit can only be lowered.
    top: u64,
    is_init: bool,
}

impl Families {
    pub fn new(processes: ProcessTable) -> Self {
        let own = rustix::process::getpid();
        let inherited = rustix::process::getrlimit(shutfast_sys::exec::tag_resource())
            .maximum
            .unwrap_or(u64::MAX);
        // Guests that share the host's /proc must not share tags.
        let apart = if own.is_init() {
            0
        } else {
            (own.as_raw_pid() as u64) << ProcessId::BITS
        };
        Self {
            processes,
            top: inherited.saturating_sub(apart + 1),
            is_init: own.is_init(),
        }
    }

    pub fn tag(&self, job: ProcessId) -> io::Result<u64> {
        self.top
            .checked_sub(job.into())
            .ok_or_else(|| Errno::NOLCK.into())
    }

    pub fn job(&self, tag: u64) -> Option<ProcessId> {
        self.top.checked_sub(tag)?.try_into().ok()
    }

    /// Signals the job's processes, and says whether there were any.
    pub fn kill(&self, job: ProcessId, spared: Option<Pid>) -> io::Result<bool> {
        let tag = self.tag(job)?;
        self.kill_tagged(tag..=tag, spared)
    }

    /// A number that names no signal is ignored.
    pub fn signal(&self, job: ProcessId, number: i32) -> io::Result<()> {
        if let Some(signal) = Signal::from_named_raw(number) {
            let tag = self.tag(job)?;
            self.signal_tagged(tag..=tag, None, signal)?;
        }
        Ok(())
    }

    /// The processes of every job.
    pub fn members(&self) -> io::Result<Vec<Pid>> {
        let all = self.processes.ids()?.into_iter().filter_map(Pid::from_raw);
        let belongs = |pid: &Pid| {
            if self.is_init || self.is_warded() {
                !pid.is_init()
            } else {
                tag_of(*pid).is_ok_and(|tag| self.job(tag).is_some())
            }
        };
        Ok(all.filter(belongs).collect())
    }

    pub fn is_warded(&self) -> bool {
        self.processes.is_tracers()
    }

    pub fn kill_all(&self) -> io::Result<bool> {
        if self.is_warded() {
            return self.kill_tagged(0..=u64::MAX, None);
        }
        if !self.is_init {
            return self.kill_tagged(
                self.top.saturating_sub(ProcessId::MAX.into())..=self.top,
                None,
            );
        }
        // To init, group 1 means every other process in its namespace.
        match rustix::process::kill_process_group(Pid::INIT, Signal::KILL) {
            Err(Errno::SRCH) => Ok(false),
            result => Ok(result.map(|()| true)?),
        }
    }

    fn status(&self, pid: Pid) -> io::Result<String> {
        shutfast_sys::procfs::read_at(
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

    /// A killed process keeps its sockets open until its memory is freed, so a job could still be sent to it.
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
                found |= rustix::process::kill_process(pid, signal).is_ok();
            }
        }
        Ok(found)
    }
}

fn has_fatal_signal(status: &str) -> bool {
    let set = |key| {
        let masks = status.lines().filter_map(|line| line.strip_prefix(key));
        masks
            .flat_map(|mask| u64::from_str_radix(mask.trim(), 16))
            .next()
            .unwrap_or(0)
    };
    let unhandled =
        (set("SigPnd:") | set("ShdPnd:")) & !(set("SigBlk:") | set("SigIgn:") | set("SigCgt:"));
    [Signal::KILL, Signal::TERM, Signal::HUP]
        .iter()
        .any(|signal| unhandled >> (signal.as_raw() - 1) & 1 == 1)
}
