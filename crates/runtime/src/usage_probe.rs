//! Reads the live usage of many instances at once, in a bounded time.

use std::sync::Arc;
use std::time::{Duration, Instant};

use shutfast_api::LiveUsage;

use crate::link::GuestLink;
use crate::usage_gauge::MIN_PERIOD;

/// How long all the monitors together have to answer. One that is late is left with its earlier figures.
const ANSWER_TIMEOUT: Duration = Duration::from_millis(300);

/// Stands for an instance, without keeping it alive.
pub struct UsageProbe(pub(crate) Arc<GuestLink>);

/// The usage behind each probe, in the same order. No guest is asked.
pub fn live_usage(probes: &[Option<UsageProbe>]) -> Vec<Option<LiveUsage>> {
    let first = measure_each(probes);
    let lacks_rate = |usage: &LiveUsage| usage.cpu_ms.is_some() && usage.cpu_percent.is_none();
    if !first.iter().flatten().any(lacks_rate) {
        return first;
    }
    std::thread::sleep(MIN_PERIOD);
    measure_each(probes)
}

fn measure_each(probes: &[Option<UsageProbe>]) -> Vec<Option<LiveUsage>> {
    for UsageProbe(link) in probes.iter().flatten() {
        if link.usage.request() {
            link.wake_monitor();
        }
    }
    let deadline = Instant::now() + ANSWER_TIMEOUT;
    probes
        .iter()
        .map(|probe| probe.as_ref()?.0.usage.read(deadline))
        .collect()
}
