//! How far a pause or a resume of an instance has come. The caller's thread and the monitor share this.

use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};
use shutfast_backends::{PauseTarget, WorkloadHold};
use shutfast_protocol::ProcessId;

#[derive(Default)]
pub(crate) struct PauseState {
    /// Locked for the whole of a pause or a resume. The monitor empties it before it drops the instance's handle.
    pub holding: Mutex<Holding>,
    pub progress: Mutex<PauseProgress>,
    pub progressed: Condvar,
}

#[derive(Default)]
pub(crate) struct Holding {
    pub target: Option<PauseTarget>,
    pub hold: Option<WorkloadHold>,
}

#[derive(Default)]
pub(crate) struct PauseProgress {
    pub phase: PausePhase,
    /// The guest's last answer: which request it was to, and its file calls.
    pub answer: Option<(ProcessId, Vec<i32>)>,
    pub requests: ProcessId,
    alarm: Option<Arc<UnixStream>>,
    /// The length of the pauses that are over.
    total: Duration,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) enum PausePhase {
    #[default]
    Running,
    /// The guest acts on no message, and the workloads may still run.
    Pausing,
    Paused {
        since: Instant,
    },
    /// The monitor is to restart the clocks. `since` is absent after a pause that failed.
    Resuming {
        since: Option<Instant>,
    },
    Ended,
}

impl PauseState {
    pub fn set_target(&self, target: Option<PauseTarget>) {
        self.holding.lock().target = target;
    }

    pub fn phase(&self) -> PausePhase {
        self.progress.lock().phase
    }

    pub fn is_paused(&self) -> bool {
        matches!(self.phase(), PausePhase::Paused { .. })
    }

    /// All the time that the instance has spent paused.
    pub fn total(&self) -> Duration {
        let progress = self.progress.lock();
        match progress.phase {
            PausePhase::Paused { since } | PausePhase::Resuming { since: Some(since) } => {
                progress.total + since.elapsed()
            }
            _ => progress.total,
        }
    }

    /// See [`WorkloadHold::alarm`].
    pub fn alarm(&self) -> Option<Arc<UnixStream>> {
        self.progress.lock().alarm.clone()
    }

    pub fn note_answer(&self, request: ProcessId, file_calls: Vec<i32>) {
        self.progress.lock().answer = Some((request, file_calls));
        self.progressed.notify_all();
    }

    pub fn note_clocks_restarted(&self, paused_for: Duration) {
        let mut progress = self.progress.lock();
        progress.total += paused_for;
        progress.phase = PausePhase::Running;
        self.progressed.notify_all();
    }

    /// Call this once the workloads have been sent SIGKILL. They cannot be reaped while they are held.
    pub fn end(&self) {
        self.enter(PausePhase::Ended, None);
        *self.holding.lock() = Holding::default();
    }

    pub fn enter(&self, phase: PausePhase, alarm: Option<Arc<UnixStream>>) {
        let mut progress = self.progress.lock();
        if progress.phase != PausePhase::Ended {
            progress.phase = phase;
            progress.alarm = alarm;
        }
        self.progressed.notify_all();
    }
}
