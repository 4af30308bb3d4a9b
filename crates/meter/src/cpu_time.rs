//! The CPU time that an instance has used, read from /proc so that no process has to answer.

use std::io;
use std::time::Duration;

use crate::proc_text::stat_field;
use crate::workloads::Workloads;

/// Positions in /proc/PID/stat: the time in user mode and in the kernel, of the process and then of the children
/// that it has waited for.
const TIME_FIELDS: [usize; 4] = [14, 15, 16, 17];

/// The time of every living process, with that of the ended ones that were waited for. The guest and the tracer
/// work for the workloads, so they count too.
pub(crate) fn total(workloads: &Workloads) -> io::Result<Duration> {
    let tracer = workloads.traced.as_ref().map(|traced| traced.tracer);
    // Parents come first, so that a child that is reaped meanwhile is missed and not counted twice.
    let mut processes = Vec::from_iter(tracer.map(|tracer| tracer.as_raw_pid()));
    processes.push(workloads.guest);
    processes.extend(workloads.ids()?);
    let mut ticks = 0;
    for pid in processes {
        let stat = workloads.read(&pid.to_string(), "stat")?;
        for position in TIME_FIELDS {
            ticks += stat_field(&stat, position);
        }
    }
    Ok(from_ticks(ticks))
}

fn from_ticks(ticks: u64) -> Duration {
    Duration::from_millis(ticks * 1000 / rustix::param::clock_ticks_per_second())
}
