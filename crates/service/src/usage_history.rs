//! The samples that are kept of one sandbox's usage.

use std::collections::VecDeque;

use parking_lot::Mutex;
use shutfast_api::LiveUsage;

/// However often a caller asks, the samples that are kept are this many milliseconds apart.
const MIN_SAMPLE_GAP_MS: i64 = 1000;
/// An hour of the periodic ones.
const MAX_SAMPLES: usize = 720;

/// Oldest first, and without their lists of processes.
#[derive(Default)]
pub(crate) struct UsageHistory(Mutex<VecDeque<LiveUsage>>);

impl UsageHistory {
    pub fn add(&self, usage: &LiveUsage) {
        let mut samples = self.0.lock();
        let last = samples.back().map(|last| last.measured_at);
        if last.is_some_and(|last| usage.measured_at.0 < last.0 + MIN_SAMPLE_GAP_MS) {
            return;
        }
        if samples.len() == MAX_SAMPLES {
            samples.pop_front();
        }
        samples.push_back(LiveUsage {
            processes: Vec::new(),
            ..usage.clone()
        });
    }

    pub fn matching(&self, is_wanted: impl Fn(&&LiveUsage) -> bool) -> Vec<LiveUsage> {
        self.0.lock().iter().filter(is_wanted).cloned().collect()
    }
}
