//! A process's wall clock: when it began to count, and how much CPU time the instance was denied since.

use std::time::{Duration, Instant};

use shutfast_backends::CpuDemand;

/// How long a new interpreter may take to start before the cell's own time is used.
const INTERPRETER_START_TIME: Duration = Duration::from_secs(10);
/// The demand for CPU is sampled this many times in a timeout, so a run that ends early is seldom sampled.
const SAMPLES_PER_TIMEOUT: u32 = 16;
const MIN_SAMPLE_INTERVAL: Duration = Duration::from_millis(50);
const MAX_SAMPLE_INTERVAL: Duration = Duration::from_secs(1);

pub(crate) struct ProcessClock {
    timeout: Duration,
    sent: Instant,
    interpreter: InterpreterWait,
    /// How long the process waited for its interpreter, which is not part of its time.
    pub start_delay: Duration,
    pub next_sample: Instant,
    first_sample: Option<CpuDemand>,
    /// The instance's demand between the first sample and the last.
    pub demand: Option<CpuDemand>,
}

/// The guest is not trusted, so only a cell's clock can be moved, and only once.
#[derive(PartialEq)]
enum InterpreterWait {
    Possible,
    Begun,
    Over,
}

impl ProcessClock {
    pub fn start(timeout: Duration, is_cell: bool) -> Self {
        let sent = Instant::now();
        Self {
            timeout,
            sent,
            interpreter: match is_cell {
                true => InterpreterWait::Possible,
                false => InterpreterWait::Over,
            },
            start_delay: Duration::ZERO,
            next_sample: sent + sample_interval(timeout),
            first_sample: None,
            demand: None,
        }
    }

    pub fn deadline(&self) -> Instant {
        match self.interpreter {
            InterpreterWait::Begun => self.sent + INTERPRETER_START_TIME + self.timeout,
            _ => self.sent + self.start_delay + self.timeout,
        }
    }

    /// Leaves out of its time a pause that has just ended.
    pub fn skip_pause(&mut self, began: Instant) {
        let length = began.max(self.sent).elapsed();
        self.sent += length;
        self.next_sample += length;
    }

    pub fn note_interpreter_starting(&mut self) {
        if self.interpreter == InterpreterWait::Possible {
            self.interpreter = InterpreterWait::Begun;
        }
    }

    pub fn note_interpreter_ready(&mut self) {
        if self.interpreter == InterpreterWait::Begun {
            self.interpreter = InterpreterWait::Over;
            self.start_delay = self.sent.elapsed().min(INTERPRETER_START_TIME);
            self.first_sample = None;
            self.demand = None;
        }
    }

    /// `totals` is `None` where the back end has no figures.
    pub fn add_sample(&mut self, totals: Option<CpuDemand>) {
        self.next_sample = Instant::now() + sample_interval(self.timeout);
        if let Some(totals) = totals {
            self.demand = Some(totals.since(*self.first_sample.get_or_insert(totals)));
        }
    }
}

fn sample_interval(timeout: Duration) -> Duration {
    (timeout / SAMPLES_PER_TIMEOUT).clamp(MIN_SAMPLE_INTERVAL, MAX_SAMPLE_INTERVAL)
}
