//! Follows what an instance asks of the machine. Its monitor takes the samples, and only once someone watches.

use std::time::{Duration, Instant};

use shutfast_backends::DemandSample;

/// Most runs end sooner than this, and until then a run is taken to be busy and growing.
const FIRST_SAMPLE_DELAY: Duration = Duration::from_millis(20);
/// Samples are this close just after a change, and grow apart while nothing changes.
const MIN_SAMPLE_INTERVAL: Duration = Duration::from_millis(8);
const MAX_SAMPLE_INTERVAL: Duration = Duration::from_millis(200);
/// Between runs, only detached processes and an idle interpreter are left.
const IDLE_SAMPLE_INTERVAL: Duration = Duration::from_secs(1);
/// Sampling takes at most one part in this many of the monitor's time, however many threads there are.
const SAMPLE_COST_RATIO: u32 = 20;
const MIN_GROWTH_BYTES: u64 = 1 << 20;
/// How long memory must stay level before an instance is taken to have what it needs.
const SETTLE_TIME_ASLEEP: Duration = Duration::from_millis(50);
const SETTLE_TIME_BUSY: Duration = Duration::from_millis(500);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Demand {
    pub memory_bytes: u64,
    pub busy_threads: u32,
    /// A process has just started, or the memory was growing a moment ago.
    pub may_grow: bool,
}

impl Demand {
    /// What is assumed until there is a sample.
    pub const STARTING: Self = Self {
        memory_bytes: 0,
        busy_threads: 1,
        may_grow: true,
    };
}

pub(crate) struct DemandHistory {
    pub demand: Demand,
    pub is_watched: bool,
    /// The server wants the instance's memory back.
    pub is_evicted: bool,
    next_sample: Option<Instant>,
    /// When a process last started or the memory last grew, and how much memory there was then.
    changed_at: Instant,
    bytes_at_change: u64,
    last_busy_threads: u32,
}

impl DemandHistory {
    pub fn new() -> Self {
        Self {
            demand: Demand {
                busy_threads: 0,
                ..Demand::STARTING
            },
            is_watched: false,
            is_evicted: false,
            next_sample: Some(Instant::now() + IDLE_SAMPLE_INTERVAL),
            changed_at: Instant::now(),
            bytes_at_change: 0,
            last_busy_threads: 0,
        }
    }

    pub fn next_sample(&self) -> Option<Instant> {
        self.next_sample.filter(|_| self.is_watched)
    }

    pub fn note_process_start(&mut self) {
        self.changed_at = Instant::now();
        self.bytes_at_change = self.demand.memory_bytes;
        // A stream of short runs must not put off the sample that a long one is due.
        let first = self.changed_at + FIRST_SAMPLE_DELAY;
        self.next_sample = Some(self.next_sample().map_or(first, |due| due.min(first)));
        self.last_busy_threads = self.last_busy_threads.max(1);
        self.demand.busy_threads = self.demand.busy_threads.max(1);
        self.demand.may_grow = true;
    }

    /// Adds a sample whose taking began at `began`.
    pub fn record(&mut self, sample: DemandSample, began: Instant, activity: InstanceActivity) {
        if self.changed_at > began {
            // A process has started meanwhile, and the sample may have missed it.
            return;
        }
        if sample.memory_bytes >= self.bytes_at_change + MIN_GROWTH_BYTES {
            self.changed_at = began;
            self.bytes_at_change = sample.memory_bytes;
        }
        // One sample could catch a busy program in a short wait.
        let busy_threads = sample.busy_threads.max(self.last_busy_threads);
        self.last_busy_threads = sample.busy_threads;
        let level_for = began - self.changed_at;
        let settle_time = match busy_threads {
            0 => SETTLE_TIME_ASLEEP,
            _ => SETTLE_TIME_BUSY,
        };
        self.demand = Demand {
            memory_bytes: sample.memory_bytes,
            busy_threads,
            may_grow: level_for < settle_time,
        };
        let interval = match activity {
            InstanceActivity::Empty => {
                self.demand.busy_threads = 0;
                self.next_sample = None;
                return;
            }
            InstanceActivity::Paused => {
                self.demand.busy_threads = 0;
                self.demand.may_grow = false;
                self.next_sample = None;
                return;
            }
            InstanceActivity::Leftovers if level_for > SETTLE_TIME_ASLEEP => IDLE_SAMPLE_INTERVAL,
            _ => (level_for / 2).clamp(MIN_SAMPLE_INTERVAL, MAX_SAMPLE_INTERVAL),
        };
        let least = (began.elapsed() * SAMPLE_COST_RATIO).min(MAX_SAMPLE_INTERVAL);
        self.next_sample = Some(Instant::now() + interval.max(least));
    }

    /// Makes the next sample due at once.
    pub fn hasten(&mut self) {
        self.next_sample = Some(Instant::now());
    }

    /// Keeps the last figures, after a sample has failed.
    pub fn postpone(&mut self) {
        self.next_sample = Some(Instant::now() + IDLE_SAMPLE_INTERVAL);
    }
}

#[derive(Clone, Copy)]
pub(crate) enum InstanceActivity {
    Running,
    /// No run is in progress, but an earlier one has left a process.
    Leftovers,
    Empty,
    Paused,
}
