//! The handle with which other threads steer a run and look at its output so far.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};
use rustix::process::Signal;
use shutfast_protocol::TerminalSize;

use crate::capture::Capture;
use crate::gauge::DemandGauge;
use crate::process::ProcessControl;
use crate::usage_probe::UsageProbe;

/// Steers a run from any thread. It is made before the run, so that a cancel can come at any point.
#[derive(Clone, Default)]
pub struct RunControl(Arc<SharedRunState>);

#[derive(Default)]
struct SharedRunState {
    /// Input and the terminal belong to the first process.
    first: OnceLock<ProcessControl>,
    /// How long the instance had been paused when the first process started.
    paused_before: OnceLock<Duration>,
    processes: Mutex<RunProcesses>,
    capture: Mutex<Capture>,
}

#[derive(Default)]
struct RunProcesses {
    current: Option<ProcessControl>,
    takes_input: bool,
    is_input_closed: bool,
    /// The signal that the run was cancelled with.
    cancelled_by: Option<i32>,
}

impl RunControl {
    /// Makes this the process in progress, and kills it if the run has been cancelled.
    pub(crate) fn attach(&self, process: &ProcessControl, takes_input: bool) {
        let mut processes = self.0.processes.lock();
        if let Some(signal) = processes.cancelled_by {
            process.cancel(signal);
        }
        self.0
            .paused_before
            .get_or_init(|| process.link.pause.total());
        self.0.first.get_or_init(|| process.clone());
        processes.current = Some(process.clone());
        processes.takes_input |= takes_input;
    }

    fn first(&self) -> Option<&ProcessControl> {
        self.0.first.get()
    }

    fn current(&self) -> Option<ProcessControl> {
        self.0.processes.lock().current.clone()
    }

    /// The output so far, up to the output limit. The run waits while this is held.
    pub fn capture(&self) -> MutexGuard<'_, Capture> {
        self.0.capture.lock()
    }

    /// The id that the process in progress has inside a persistent sandbox. It is only a label.
    pub fn pid(&self) -> Option<u32> {
        self.current()?.pid()
    }

    /// Whether it has started, and its instance is paused.
    pub fn is_paused(&self) -> bool {
        self.first()
            .is_some_and(|first| first.link.pause.is_paused())
    }

    /// How long it has been paused since it started.
    pub fn paused_time(&self) -> Duration {
        match (self.first(), self.0.paused_before.get()) {
            (Some(first), Some(before)) => first.link.pause.total().saturating_sub(*before),
            _ => Duration::ZERO,
        }
    }

    pub fn has_started(&self) -> bool {
        self.0.first.get().is_some()
    }

    /// The gauge of the run's instance. `None` until the run has started a process.
    pub fn gauge(&self) -> Option<DemandGauge> {
        Some(self.0.first.get()?.gauge())
    }

    /// For the instance that the run is in. `None` until the run has started a process.
    pub fn usage_probe(&self) -> Option<UsageProbe> {
        Some(UsageProbe(self.current()?.link))
    }

    /// Whether the run has started, with its standard input left open.
    pub fn takes_input(&self) -> bool {
        self.0.processes.lock().takes_input
    }

    /// Blocks while the program is not reading. Returns false if the program is not running.
    pub fn write_input(&self, bytes: &[u8]) -> bool {
        self.first().is_some_and(|first| first.write_input(bytes))
    }

    /// As [`Self::write_input`], but holds no thread while the program is not reading.
    pub async fn send_input(&self, bytes: &[u8]) -> bool {
        match self.first() {
            Some(first) => first.send_input(bytes).await,
            None => false,
        }
    }

    pub fn is_input_closed(&self) -> bool {
        self.0.processes.lock().is_input_closed
    }

    pub fn close_input(&self) {
        self.0.processes.lock().is_input_closed = true;
        self.type_end_of_input();
    }

    /// For a terminal, whose input goes on after a Ctrl-D.
    pub fn type_end_of_input(&self) {
        if let Some(first) = self.first() {
            first.close_input();
        }
    }

    pub fn resize(&self, size: TerminalSize) {
        if let Some(first) = self.first() {
            first.resize(size);
        }
    }

    /// Reports that Ctrl-C was typed. The run is soon cancelled, unless its program manages the terminal itself.
    pub fn interrupt(&self) {
        if let Some(first) = self.first() {
            first.interrupt();
        }
    }

    /// Sends a signal to the process in progress, which may handle it and go on.
    pub fn signal(&self, signal: i32) {
        if let Some(current) = self.current() {
            current.signal(signal);
        }
    }

    pub fn kill(&self) {
        self.cancel(Signal::KILL.as_raw());
    }

    /// Kills every process of the run, and lets no more start. The exit code will be 128 plus `signal`.
    pub fn cancel(&self, signal: i32) {
        let mut processes = self.0.processes.lock();
        processes.cancelled_by.get_or_insert(signal);
        if let Some(current) = &processes.current {
            current.cancel(signal);
        }
    }

    /// The signal that the run was first cancelled with, if it was cancelled.
    pub fn cancelled_by(&self) -> Option<i32> {
        self.0.processes.lock().cancelled_by
    }
}
