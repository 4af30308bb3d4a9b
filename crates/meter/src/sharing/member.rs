//! Keeps one instance's threads to their part of the CPUs, and gives the rest back when no one wants it.

use std::collections::HashMap;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use rustix::io::Errno;
use rustix::process::Pid;
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use shutfast_sys::procfs;

use super::board::{CpuBoard, Posting};
use super::division::{CpuClaim, part_for};
use crate::process_table::ProcessTable;

/// The time between two looks at an instance's threads, while another sandbox wants to run.
const CONTENDED_INTERVAL: Duration = Duration::from_millis(100);
/// The same while none does. These looks only let another sandbox find that this one is busy.
const QUIET_INTERVAL: Duration = Duration::from_secs(1);
/// How soon a crowd notices a rival.
const CROWD_PAUSE: Duration = Duration::from_millis(20);
/// The server claims a CPU as a tenant and sandbox that no other can be.
const SERVER_TENANT: &str = "";
const SERVER_SANDBOX: u64 = u64::MAX;

/// One instance's place on a [`CpuBoard`].
pub struct CpuShare {
    board: Arc<CpuBoard>,
    tenant: Arc<str>,
    sandbox: u64,
    /// The guest's id on the host. It is never narrowed, so new programs start with all of their CPUs.
    guest: Pid,
    last_look: Instant,
    runnable: usize,
    narrowing: Option<Narrowing>,
}

struct Narrowing {
    /// The CPUs that the instance's threads would use, and the part that they were last kept to.
    whole: CpuSet,
    part: CpuSet,
    threads: HashMap<Pid, ThreadMasks>,
}

#[derive(Clone, Copy)]
struct ThreadMasks {
    /// What the thread inherited or set itself.
    chosen: CpuSet,
    actual: CpuSet,
}

impl CpuShare {
    /// `None` if the instance's threads cannot be found or moved, or have only one CPU.
    pub fn join(board: &Arc<CpuBoard>, tenant: &Arc<str>, guest: Pid) -> Option<Self> {
        static COUNT: AtomicU64 = AtomicU64::new(0);
        let pid = guest.as_raw_pid();
        rustix::fs::stat(format!("/proc/{pid}/task/{pid}/children")).ok()?;
        sched_setaffinity(Some(guest), &sched_getaffinity(Some(guest)).ok()?).ok()?;
        if sched_getaffinity(None).ok()?.count() < 2 {
            return None;
        }
        let share = Self {
            board: board.clone(),
            tenant: tenant.clone(),
            sandbox: COUNT.fetch_add(1, Ordering::Relaxed),
            guest,
            last_look: Instant::now(),
            runnable: 0,
            narrowing: None,
        };
        share.note_beginning();
        Some(share)
    }

    /// Has crowds make room for work that is about to begin in this instance.
    pub fn note_beginning(&self) {
        self.board.note_beginning(&self.tenant, self.sandbox);
    }

    /// Has every crowd, this instance's included, make room for the server's own work.
    pub fn note_server_is_slow(&self) {
        self.board
            .note_beginning(&SERVER_TENANT.into(), SERVER_SANDBOX);
    }

    /// Narrows or widens the instance's threads, if a look is due. Returns the longest pause until the next call.
    pub fn adjust(&mut self) -> io::Result<Duration> {
        let since = self.last_look.elapsed();
        if since >= CONTENDED_INTERVAL {
            let rivals = self.board.rivals_of(self.sandbox);
            if !rivals.is_empty() || self.narrowing.is_some() || since >= QUIET_INTERVAL {
                self.look(&rivals)?;
                self.last_look = Instant::now();
            }
        }
        Ok(match (self.runnable, &self.narrowing) {
            (0, None) => QUIET_INTERVAL,
            (3.., None) => CROWD_PAUSE,
            _ => CONTENDED_INTERVAL,
        })
    }

    fn look(&mut self, rivals: &[Posting]) -> io::Result<()> {
        let table = ProcessTable::descendants_of(self.guest.as_raw_pid())?;
        let mut threads = HashMap::new();
        self.runnable = 0;
        for process in table.ids()? {
            for thread in table
                .threads(process)?
                .into_iter()
                .filter_map(Pid::from_raw)
            {
                // This fails only for a thread that has ended.
                let Ok(actual) = sched_getaffinity(Some(thread)) else {
                    continue;
                };
                let chosen = self.chosen_mask(thread, actual);
                threads.insert(thread, ThreadMasks { chosen, actual });
                self.runnable += usize::from(is_runnable(&table, process, thread)?);
            }
        }
        let whole = cpus_in_any(threads.values().map(|masks| masks.chosen));
        let part = self.claim(&whole, rivals);
        let is_narrowed = part.len() < whole.len();
        let has_changed = apply(&mut threads, &part)?;
        // A child that was forked while its parent was being widened is found by one more look.
        let earlier = self.narrowing.take().filter(|_| has_changed);
        let last_part = match is_narrowed {
            true => Some(mask_of(&part)),
            false => earlier.map(|earlier| earlier.part),
        };
        self.narrowing = last_part.map(|part| Narrowing {
            whole: mask_of(&whole),
            part,
            threads,
        });
        Ok(())
    }

    /// The mask that a thread would have if nothing had been narrowed.
    fn chosen_mask(&self, thread: Pid, actual: CpuSet) -> CpuSet {
        let Some(narrowing) = &self.narrowing else {
            return actual;
        };
        match narrowing.threads.get(&thread) {
            Some(known) if known.actual == actual => known.chosen,
            // It has inherited the part from a thread that was narrowed.
            None if actual == narrowing.part => narrowing.whole,
            _ => actual,
        }
    }

    /// Posts what the instance wants, and returns its part of `whole`.
    fn claim(&self, whole: &[usize], rivals: &[Posting]) -> Vec<usize> {
        if self.runnable == 0 {
            return whole.to_vec();
        }
        let own = CpuClaim {
            tenant: self.tenant.clone(),
            sandbox: self.sandbox,
            runnable: self.runnable,
        };
        self.board.post(own.clone(), whole.into());
        let may_use = |rival: &Posting, cpu: &usize| {
            rival.cpus.as_ref().is_none_or(|cpus| cpus.contains(cpu))
        };
        let overlaps = |rival: &&Posting| whole.iter().any(|cpu| may_use(rival, cpu));
        let claims: Vec<_> = rivals
            .iter()
            .filter(overlaps)
            .map(|rival| rival.claim.clone())
            .collect();
        // Crowds take CPUs from the front, so those that the fewest rivals can use come first.
        let mut cpus = whole.to_vec();
        cpus.sort_by_cached_key(|cpu| rivals.iter().filter(|rival| may_use(rival, cpu)).count());
        part_for(&cpus, &own, &claims).to_vec()
    }
}

impl Drop for CpuShare {
    fn drop(&mut self) {
        self.board.withdraw(self.sandbox);
    }
}

fn is_runnable(table: &ProcessTable, process: i32, thread: Pid) -> io::Result<bool> {
    let path = format!("{process}/task/{}/stat", thread.as_raw_pid());
    let stat = procfs::gone_is_empty(procfs::read_at(table.folder(), path))?;
    // The state follows the program's name, which can hold brackets.
    Ok(stat
        .rsplit_once(')')
        .is_some_and(|(_, rest)| rest.starts_with(" R")))
}

/// Keeps each thread to the CPUs in `part` that it chose, or to all of them if it chose none. Returns whether any
/// thread had to be moved.
fn apply(threads: &mut HashMap<Pid, ThreadMasks>, part: &[usize]) -> io::Result<bool> {
    let mut has_changed = false;
    for (thread, masks) in threads {
        let mut cpus = part.to_vec();
        cpus.retain(|cpu| masks.chosen.is_set(*cpu));
        let wanted = mask_of(if cpus.is_empty() { part } else { &cpus });
        if wanted == masks.actual {
            continue;
        }
        has_changed = true;
        match sched_setaffinity(Some(*thread), &wanted) {
            Ok(()) => masks.actual = wanted,
            // The thread has ended, or the host has taken these CPUs away and moved the thread itself.
            Err(Errno::SRCH | Errno::INVAL) => {}
            Err(errno) => return Err(errno.into()),
        }
    }
    Ok(has_changed)
}

fn cpus_in_any(masks: impl Iterator<Item = CpuSet>) -> Vec<usize> {
    let mut masks: Vec<_> = masks.collect();
    masks.dedup();
    let is_in_any = |cpu: &usize| masks.iter().any(|mask| mask.is_set(*cpu));
    (0..CpuSet::MAX_CPU).filter(is_in_any).collect()
}

fn mask_of(cpus: &[usize]) -> CpuSet {
    let mut mask = CpuSet::new();
    for cpu in cpus {
        mask.set(*cpu);
    }
    mask
}
