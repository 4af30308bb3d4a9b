//! Spares a proportional count while nothing can have changed its result.
//!
//! A process gains memory by growing, or by a page fault that copies a shared page. The few other ways, such as
//! `MADV_COLLAPSE`, show in the host's total of anonymous memory, whose growth is added to the result.

use std::collections::HashMap;
use std::io;
use std::time::{Duration, Instant};

use rustix::fs::CWD;
use shutfast_sys::procfs;

use super::proportional::CountedBytes;
use super::shared_mappings::faulted_bytes;
use crate::proc_text::kilobytes;
use crate::workloads::{ProcessMemory, Workloads};

/// Another program that frees memory can hide the host's growth, so no count serves for longer than this.
const MAX_AGE: Duration = Duration::from_millis(250);

/// The cheap figures that move when a count's result does.
#[derive(Default, PartialEq)]
pub(crate) struct CountInputs {
    /// Each process's private and shared bytes.
    sizes: HashMap<i32, (u64, u64)>,
    faulted: u64,
}

impl CountInputs {
    pub fn read(workloads: &Workloads, sizes: &HashMap<i32, ProcessMemory>) -> io::Result<Self> {
        let is_workload = |size: &&ProcessMemory| size.pid != workloads.guest;
        let processes: Vec<_> = sizes.values().filter(is_workload).collect();
        let plain_size = |size: &ProcessMemory| (size.pid, (size.private, size.shared));
        Ok(Self {
            sizes: sizes.values().map(plain_size).collect(),
            faulted: faulted_bytes(workloads.proc(), workloads.guest, &processes)?,
        })
    }
}

pub(crate) fn host_anonymous_bytes() -> io::Result<u64> {
    let text = procfs::read_at(CWD, "/proc/meminfo")?;
    Ok(kilobytes(&text, "AnonPages:"))
}

#[derive(Default)]
pub(crate) struct LastCount {
    /// These two were read before the count began.
    inputs: CountInputs,
    host_bytes: u64,
    /// When it ended, and what it found.
    result: Option<(Instant, CountedBytes)>,
}

impl LastCount {
    pub fn begin(inputs: CountInputs, host_bytes: u64) -> Self {
        Self {
            inputs,
            host_bytes,
            result: None,
        }
    }

    pub fn finish(&mut self, counted: CountedBytes, now: Instant) {
        self.result = Some((now, counted));
    }

    /// The most that a count could find now, or `None` if that is not known.
    pub fn upper_bound(
        &self,
        inputs: &CountInputs,
        host_bytes: u64,
        now: Instant,
    ) -> Option<CountedBytes> {
        let (ended, mut counted) = self.result?;
        if *inputs != self.inputs || now - ended > MAX_AGE {
            return None;
        }
        counted.private += host_bytes.saturating_sub(self.host_bytes);
        Some(counted)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_count_serves_only_while_nothing_can_have_grown_unseen() {
        let now = Instant::now();
        let same = CountInputs::default();
        let copied = CountInputs {
            faulted: 4096,
            ..CountInputs::default()
        };
        let mut count = LastCount::begin(CountInputs::default(), 1000);
        assert!(count.upper_bound(&same, 1000, now).is_none());
        count.finish(CountedBytes::default(), now);
        let bound =
            |inputs, host_bytes, at| Some(count.upper_bound(inputs, host_bytes, at)?.total(0));
        assert_eq!(bound(&same, 900, now), Some(0));
        assert_eq!(bound(&same, 1020, now), Some(20));
        assert_eq!(bound(&same, 1000, now + 2 * MAX_AGE), None);
        assert_eq!(bound(&copied, 1000, now), None);
    }
}
