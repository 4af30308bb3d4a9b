//! CPU time as /proc shows it, so that no process has to answer.

use std::io;
use std::time::Duration;

use crate::proc_text::stat_field;
use crate::workloads::Workloads;

// Positions in /proc/PID/stat. A time has two: in user mode and in the kernel.
const PARENT_FIELD: usize = 4;
const FLAGS_FIELD: usize = 9;
const OWN_TIME_FIELDS: [usize; 2] = [14, 15];
const CHILDREN_TIME_FIELDS: [usize; 2] = [16, 17];
const THREADS_FIELD: usize = 20;
const IGNORED_SIGNALS_FIELD: usize = 33;

/// What /proc/PID/stat says of a process's CPU time. Times are rounded down to clock ticks.
pub struct ProcessTimes {
    pub parent: i32,
    pub own: Duration,
    /// Of the ended children that it has waited for, with those that they waited for.
    pub children: Duration,
    /// It ignores SIGCHLD, so the kernel forgets its children's time when they end.
    pub ignores_children: bool,
    /// Its only thread has begun to exit, so it will make no more system calls.
    pub is_exiting: bool,
}

impl ProcessTimes {
    /// An empty text, as of a process that has ended, gives no time.
    pub fn parse(stat: &str) -> Self {
        let time = |fields: [usize; 2]| {
            let ticks = stat_field(stat, fields[0]) + stat_field(stat, fields[1]);
            Duration::from_millis(ticks * 1000 / rustix::param::clock_ticks_per_second())
        };
        Self {
            parent: stat_field(stat, PARENT_FIELD) as i32,
            own: time(OWN_TIME_FIELDS),
            children: time(CHILDREN_TIME_FIELDS),
            ignores_children: stat_field(stat, IGNORED_SIGNALS_FIELD) & (1 << (libc::SIGCHLD - 1))
                != 0,
            is_exiting: stat_field(stat, FLAGS_FIELD) & libc::PF_EXITING as u64 != 0
                && stat_field(stat, THREADS_FIELD) == 1,
        }
    }
}

/// The time of every living process of an instance, with that of the ended ones that were waited for.
pub(crate) fn total(workloads: &Workloads) -> io::Result<Duration> {
    let mut total = Duration::ZERO;
    for pid in workloads.ids_with_own()? {
        let times = ProcessTimes::parse(&workloads.read(&pid.to_string(), "stat")?);
        total += times.own + times.children;
    }
    Ok(total)
}
