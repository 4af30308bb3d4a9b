//! An instance's live usage. Its monitor measures it from outside, and only when someone asks.

use std::cmp::Reverse;
use std::io;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};
use shutfast_api::{LiveUsage, Time};
use shutfast_backends::InstanceHandle;

/// CPU time is counted in ticks of 10 ms, so a shorter period gives no useful rate.
pub(crate) const MIN_PERIOD: Duration = Duration::from_millis(200);
/// The rate over a longer period would not be the present one.
const MAX_PERIOD: Duration = Duration::from_secs(5);
const MAX_LISTED_PROCESSES: usize = 50;

#[derive(Default)]
pub(crate) struct UsageGauge {
    state: Mutex<GaugeState>,
    measured: Condvar,
}

#[derive(Default)]
struct GaugeState {
    is_wanted: bool,
    last: Option<(Instant, LiveUsage)>,
}

impl UsageGauge {
    /// Returns whether the monitor must be woken. However often this is called, it measures once in a period.
    pub fn request(&self) -> bool {
        let mut state = self.state.lock();
        let last = state.last.as_ref();
        state.is_wanted = last.is_none_or(|(at, _)| at.elapsed() >= MIN_PERIOD);
        state.is_wanted
    }

    /// The requested measurement, or the one before it if the monitor has not answered by the deadline.
    pub fn read(&self, deadline: Instant) -> Option<LiveUsage> {
        let mut state = self.state.lock();
        self.measured
            .wait_while_until(&mut state, |state| state.is_wanted, deadline);
        state.last.as_ref().map(|(_, usage)| usage.clone())
    }

    pub fn measure_if_wanted(&self, handle: &mut dyn InstanceHandle) {
        if !self.state.lock().is_wanted {
            return;
        }
        let measured = measure(handle);
        let now = Instant::now();
        let mut state = self.state.lock();
        state.is_wanted = false;
        match measured {
            Ok(mut usage) => {
                if let Some((at, earlier)) = &state.last {
                    usage.cpu_percent = cpu_percent(earlier, &usage, now - *at);
                }
                state.last = Some((now, usage));
            }
            // Looking at an instance must not end it.
            Err(error) => tracing::warn!("could not measure a sandbox: {error}"),
        }
        self.measured.notify_all();
    }
}

fn cpu_percent(earlier: &LiveUsage, later: &LiveUsage, period: Duration) -> Option<u32> {
    let used_ms = later.cpu_ms?.saturating_sub(earlier.cpu_ms?);
    let percent = u128::from(used_ms) * 100 / period.as_millis().max(1);
    (period <= MAX_PERIOD).then_some(percent as u32)
}

fn measure(handle: &mut dyn InstanceHandle) -> io::Result<LiveUsage> {
    let mut usage = LiveUsage {
        measured_at: Time::now(),
        cpu_ms: None,
        cpu_percent: None,
        memory_bytes: None,
        disk_bytes: handle.current_disk_use()?,
        process_count: None,
        processes: Vec::new(),
    };
    if let Some(footprint) = handle.footprint()? {
        usage.memory_bytes = Some(footprint.memory_bytes);
        usage.disk_bytes.get_or_insert(footprint.root_bytes);
        usage.process_count = Some(footprint.processes.len());
        usage.processes = footprint.processes;
        usage
            .processes
            .sort_by_key(|process| (Reverse(process.memory_bytes), process.pid));
        usage.processes.truncate(MAX_LISTED_PROCESSES);
    }
    usage.cpu_ms = handle.cpu_time()?.map(|time| time.as_millis() as u64);
    Ok(usage)
}
