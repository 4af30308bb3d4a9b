//! Counts the CPU time of one run's processes against its limit.
//!
//! There are two counts, and neither can be too high, so the greater holds. The first adds what the guest has
//! reaped to what the living processes and their reaped children have used. It is exact unless a parent ignores
//! SIGCHLD, when the kernel forgets its children. The second adds up what each process was seen to use.

use std::collections::HashMap;
use std::io;
use std::time::{Duration, Instant};

use rustix::process::Pid;
use shutfast_meter::ProcessTimes;
use shutfast_protocol::{CpuLimit, ProcessId};
use shutfast_sys::clock::cpu_time_of;
use shutfast_sys::exec::{Reaped, tag_of};

use crate::descendants::Descendants;

const PAUSE: Duration = Duration::from_millis(10);
/// While a parent ignores SIGCHLD, a child counts only for as much as it is seen to use.
const SHORT_PAUSE: Duration = Duration::from_millis(2);
/// A pause is at least this many times as long as a count took.
const PAUSE_PER_COUNT: u32 = 10;

/// One process, when it was last looked at.
#[derive(Clone, Copy)]
struct Sighting {
    tag: u64,
    parent: Option<Pid>,
    own: Duration,
    children: Duration,
    ignores_children: bool,
}

pub(crate) struct CpuBudget {
    max: Duration,
    /// The tags of the run's steps.
    tags: Vec<u64>,
    /// The process that the guest started for the run, or gave it to.
    pub first: Option<Pid>,
    /// What each process had used before the run. An entry moves to `not_charged` once it is found to be the run's.
    before: HashMap<Pid, Duration>,
    last_seen: HashMap<Pid, Sighting>,
    reaped: Duration,
    /// What the first count includes, but was not used for this run.
    not_charged: Duration,
    /// The second count.
    seen: Duration,
    pub used: Duration,
    /// `None` while the interpreter starts, and once the limit has been passed.
    pub next_count: Option<Instant>,
}

impl CpuBudget {
    /// Counts from now on, for process `id`.
    pub fn begin(id: ProcessId, limit: &CpuLimit, descendants: &Descendants) -> io::Result<Self> {
        // A kernel without this clock would make every process seem to have ended.
        cpu_time_of(rustix::process::getpid())?;
        let steps = limit.earlier_steps.iter().chain([&id]);
        let mut budget = Self {
            max: limit.max(),
            tags: steps
                .map(|step| descendants.tag(*step))
                .collect::<io::Result<_>>()?,
            first: None,
            before: HashMap::new(),
            last_seen: HashMap::new(),
            reaped: Duration::ZERO,
            not_charged: Duration::ZERO,
            seen: Duration::ZERO,
            used: Duration::ZERO,
            next_count: None,
        };
        budget.restart(descendants)?;
        Ok(budget)
    }

    /// Forgets all that has been used so far.
    pub fn restart(&mut self, descendants: &Descendants) -> io::Result<()> {
        self.last_seen = look(descendants)?;
        let totals = self.last_seen.iter();
        self.before = totals
            .map(|(pid, seen)| (*pid, seen.own + seen.children))
            .collect();
        self.reaped = Duration::ZERO;
        self.not_charged = Duration::ZERO;
        self.seen = Duration::ZERO;
        self.used = Duration::ZERO;
        self.next_count = Some(Instant::now() + SHORT_PAUSE);
        Ok(())
    }

    /// A new process that has lowered its tag to one that was never given out is charged to every run.
    fn is_charged(&self, pid: Pid, tag: u64, descendants: &Descendants) -> bool {
        Some(pid) == self.first
            || self.tags.contains(&tag)
            || descendants.is_forged(tag) && !self.before.contains_key(&pid)
    }

    pub fn record_reaped(&mut self, child: &Reaped, descendants: &Descendants) {
        if self.is_charged(child.pid, child.tag, descendants) {
            self.reaped += child.cpu;
            self.not_charged += self.before.remove(&child.pid).unwrap_or_default();
        }
    }

    /// Counts again. Returns true the first time that it finds the limit passed.
    pub fn count(&mut self, descendants: &Descendants) -> io::Result<bool> {
        let guest = rustix::process::getpid();
        let started = cpu_time_of(guest)?;
        let last_seen = std::mem::take(&mut self.last_seen);
        let sightings = look(descendants)?;
        let mut living = Duration::ZERO;
        let mut pause = PAUSE;
        for (pid, now) in &sightings {
            if !self.is_charged(*pid, now.tag, descendants) {
                continue;
            }
            living += now.own + now.children;
            self.not_charged += self.before.remove(pid).unwrap_or_default();
            let earlier = last_seen.get(pid).map_or(Duration::ZERO, |seen| seen.own);
            self.seen += now.own.saturating_sub(earlier);
            if now.ignores_children {
                pause = SHORT_PAUSE;
            }
        }
        // The interpreter may have reaped a child that an earlier cell started.
        for (pid, gone) in &last_seen {
            if !sightings.contains_key(pid)
                && gone.parent == self.first
                && !self.is_charged(*pid, gone.tag, descendants)
            {
                self.not_charged += gone.own + gone.children;
            }
        }
        self.last_seen = sightings;
        let waited_for = (self.reaped + living).saturating_sub(self.not_charged);
        self.used = self.used.max(waited_for).max(self.seen);

        if self.used > self.max {
            return Ok(self.next_count.take().is_some());
        }
        let cost = cpu_time_of(guest)? - started;
        self.next_count = Some(Instant::now() + pause.max(cost * PAUSE_PER_COUNT));
        Ok(false)
    }
}

/// Every process but the guest.
fn look(descendants: &Descendants) -> io::Result<HashMap<Pid, Sighting>> {
    // The children's times are all read before any process's own. So a process that is reaped meanwhile is
    // missed this time, and is never counted both by itself and in its parent.
    let mut listed = Vec::new();
    for pid in descendants.others()? {
        listed.push((pid, ProcessTimes::parse(&descendants.stat(pid)?)));
    }
    let mut sightings = HashMap::new();
    for (pid, times) in listed {
        // These fail for a process that has gone, or that is another user's and so no workload.
        let (Ok(tag), Ok(own)) = (tag_of(pid), cpu_time_of(pid)) else {
            continue;
        };
        let sighting = Sighting {
            tag,
            parent: Pid::from_raw(times.parent),
            own,
            children: times.children,
            ignores_children: times.ignores_children,
        };
        sightings.insert(pid, sighting);
    }
    Ok(sightings)
}
