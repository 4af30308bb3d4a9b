//! How much CPU time an instance wanted and how much it got, from the scheduler's figures for each thread.

use std::collections::{BTreeSet, HashMap};
use std::io;
use std::time::{Duration, Instant};

use shutfast_sys::procfs;

use crate::cpu_time;
use crate::workloads::Workloads;

/// Totals since an instance was first sampled.
#[derive(Clone, Copy, Debug, Default)]
pub struct CpuDemand {
    pub elapsed: Duration,
    /// The part of that in which some thread was running or ready to.
    pub busy: Duration,
    /// The CPU time that the instance would have had on an idle host, with no quota.
    pub wanted: Duration,
    pub received: Duration,
}

impl CpuDemand {
    pub fn since(self, earlier: Self) -> Self {
        Self {
            elapsed: self.elapsed - earlier.elapsed,
            busy: self.busy - earlier.busy,
            wanted: self.wanted - earlier.wanted,
            received: self.received - earlier.received,
        }
    }

    /// The part of the elapsed time, from 0 to 1, that was lost to work outside the instance. `quota` is the
    /// instance's own limit, in CPUs.
    pub fn share_lost(self, quota: Option<f64>) -> f64 {
        let allowed = quota.map_or(self.wanted, |cpus| self.wanted.min(self.busy.mul_f64(cpus)));
        if allowed <= self.received {
            return 0.0;
        }
        (1.0 - self.received.div_duration_f64(allowed)) * self.busy.div_duration_f64(self.elapsed)
    }
}

/// The first two fields of a thread's `schedstat`.
#[derive(Clone, Copy, Default)]
struct ThreadTimes {
    running: Duration,
    waiting: Duration,
}

#[derive(Default)]
pub(crate) struct DemandSampler {
    totals: CpuDemand,
    /// When the last sample was taken, and the instance's CPU time then.
    last: Option<(Instant, Duration)>,
    threads: HashMap<i32, ThreadTimes>,
}

impl DemandSampler {
    /// Adds the interval since the last call.
    pub fn sample(&mut self, workloads: &Workloads) -> io::Result<CpuDemand> {
        let now = Instant::now();
        let used = cpu_time::total(workloads)?;
        let (then, used_before) = self.last.replace((now, used)).unwrap_or((now, used));
        let interval = now - then;
        let before = std::mem::take(&mut self.threads);
        let mut ran = Duration::ZERO;
        let mut waited = Duration::ZERO;
        let mut masks = BTreeSet::new();
        for (thread, folder) in thread_folders(workloads)? {
            let times = ThreadTimes::parse(&workloads.read(&folder, "schedstat")?);
            self.threads.insert(thread, times);
            let earlier = before.get(&thread).copied().unwrap_or_default();
            let running = times.running.saturating_sub(earlier.running).min(interval);
            let status = workloads.read(&folder, "status")?;
            let is_ready =
                procfs::field(&status, "State:").is_some_and(|state| state.starts_with('R'));
            // The kernel counts a wait only once it is over. Without its figures, no time is known.
            let is_still_waiting = is_ready && running.is_zero() && !earlier.running.is_zero();
            let waiting = match is_still_waiting {
                true => interval,
                false => times
                    .waiting
                    .saturating_sub(earlier.waiting)
                    .min(interval - running),
            };
            ran += running;
            waited += waiting;
            // A thread that hardly wanted a CPU says nothing of where the others may run.
            if (running + waiting) * 4 >= interval {
                masks.extend(procfs::field(&status, "Cpus_allowed:").map(str::to_owned));
            }
        }
        // Threads that have ended show only in the instance's total.
        let received = ran.max(used.saturating_sub(used_before));
        // Threads that wait for each other could not have had more than all of their CPUs.
        let wanted = (received + waited).min(interval * count_cpus(&masks).max(1));
        self.totals.elapsed += interval;
        self.totals.busy += wanted.min(interval);
        self.totals.wanted += wanted;
        self.totals.received += received;
        Ok(self.totals)
    }
}

impl ThreadTimes {
    fn parse(schedstat: &str) -> Self {
        let mut fields = schedstat.split_whitespace();
        let mut next = || {
            Duration::from_nanos(
                fields
                    .next()
                    .and_then(|word| word.parse().ok())
                    .unwrap_or(0),
            )
        };
        Self {
            running: next(),
            waiting: next(),
        }
    }
}

pub(crate) fn thread_folders(workloads: &Workloads) -> io::Result<Vec<(i32, String)>> {
    let mut folders = Vec::new();
    for pid in workloads.ids_with_own()? {
        for thread in workloads.table.threads(pid)? {
            folders.push((thread, format!("{pid}/task/{thread}")));
        }
    }
    Ok(folders)
}

/// How many CPUs are in any of these masks, which are in hexadecimal and of one length.
fn count_cpus(masks: &BTreeSet<String>) -> u32 {
    let mut union: HashMap<usize, u32> = HashMap::new();
    for mask in masks {
        for (position, digit) in mask.chars().enumerate() {
            *union.entry(position).or_default() |= digit.to_digit(16).unwrap_or(0);
        }
    }
    union.values().map(|bits| bits.count_ones()).sum()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Over ten seconds.
    fn demand(busy: u64, wanted: u64, received: u64) -> CpuDemand {
        CpuDemand {
            elapsed: Duration::from_secs(10),
            busy: Duration::from_secs(busy),
            wanted: Duration::from_secs(wanted),
            received: Duration::from_secs(received),
        }
    }

    #[test]
    fn only_time_that_others_took_is_lost() {
        assert_eq!(demand(10, 20, 5).share_lost(None), 0.75);
        assert_eq!(demand(5, 10, 5).share_lost(None), 0.25);
        assert_eq!(demand(10, 20, 20).share_lost(None), 0.0);
        assert_eq!(demand(0, 0, 0).share_lost(None), 0.0);
    }

    #[test]
    fn a_quota_is_no_loss() {
        assert_eq!(demand(10, 10, 5).share_lost(Some(0.5)), 0.0);
        assert_eq!(demand(8, 8, 4).share_lost(Some(0.5)), 0.0);
        assert_eq!(demand(10, 10, 1).share_lost(Some(0.2)), 0.5);
    }

    #[test]
    fn a_cpu_in_two_masks_counts_once() {
        let masks = ["1,00000003".into(), "0,00000006".into()];
        assert_eq!(count_cpus(&masks.into()), 4);
    }
}
