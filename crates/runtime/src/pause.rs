//! Pauses and resumes an instance. The guest stops first, and then the back end holds the workloads.
//!
//! The caller's thread does that work, so the monitor keeps the limits until the pause is proved. From then on the
//! monitor keeps no timer.

use std::fmt::Display;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};
use shutfast_api::{Code, Error};
use shutfast_backends::{PauseTarget, WorkloadHold};
use shutfast_protocol::{HostMessage, ProcessId};

use crate::instance::{Instance, PING_TIMEOUT};

#[derive(Default)]
pub(crate) struct PauseState {
    /// Locked for the whole of a pause or a resume. The monitor empties it before it drops the instance's handle.
    holding: Mutex<Holding>,
    progress: Mutex<PauseProgress>,
    progressed: Condvar,
}

#[derive(Default)]
struct Holding {
    target: Option<PauseTarget>,
    hold: Option<WorkloadHold>,
}

#[derive(Default)]
struct PauseProgress {
    phase: PausePhase,
    /// The guest's last answer: which request it was to, and its file calls.
    answer: Option<(ProcessId, Vec<i32>)>,
    requests: ProcessId,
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

    fn enter(&self, phase: PausePhase, alarm: Option<Arc<UnixStream>>) {
        let mut progress = self.progress.lock();
        if progress.phase != PausePhase::Ended {
            progress.phase = phase;
            progress.alarm = alarm;
        }
        self.progressed.notify_all();
    }
}

impl Instance {
    /// Returns, with the name of the mechanism, once no workload can run. After an error they all run on.
    ///
    /// Until the resume, no deadline comes nearer, and whatever is sent to a process waits.
    pub fn pause(&self) -> Result<&'static str, Error> {
        let state = &self.link.pause;
        let mut holding = state.holding.lock();
        if let Some(hold) = &holding.hold {
            return Ok(hold.mechanism());
        }
        let Some(target) = holding.target else {
            return Err(match self.is_alive() {
                true => cannot_pause(format_args!(
                    "the `{}` back end cannot hold processes still",
                    self.enforcement.backend
                )),
                false => cannot_pause("it has ended"),
            });
        };
        state.enter(PausePhase::Pausing, None);
        let held = self
            .pause_guest()
            .and_then(|file_calls| target.hold(file_calls).map_err(cannot_pause));
        match held {
            Ok(hold) => {
                let since = Instant::now();
                state.enter(PausePhase::Paused { since }, hold.alarm());
                self.link.demand.lock().hasten();
                self.link.wake_monitor();
                Ok(holding.hold.insert(hold).mechanism())
            }
            Err(error) => {
                self.restart_clocks(None);
                self.link.send(0, &HostMessage::Resume);
                Err(error)
            }
        }
    }

    /// Does nothing unless it is paused.
    pub fn resume(&self) {
        let mut holding = self.link.pause.holding.lock();
        if let PausePhase::Paused { since } = self.link.pause.phase() {
            self.restart_clocks(Some(since));
            holding.hold = None;
            self.link.send(0, &HostMessage::Resume);
        }
    }

    pub fn is_paused(&self) -> bool {
        self.link.pause.is_paused()
    }

    /// All the time that it has spent paused.
    pub fn paused_time(&self) -> Duration {
        self.link.pause.total()
    }

    /// Returns the guest's file calls.
    fn pause_guest(&self) -> Result<Vec<i32>, Error> {
        let state = &self.link.pause;
        let request = {
            let mut progress = state.progress.lock();
            progress.requests += 1;
            progress.requests
        };
        self.link.send(request, &HostMessage::Pause);
        let is_waiting = |progress: &mut PauseProgress| {
            let is_answered = matches!(progress.answer, Some((to, _)) if to == request);
            progress.phase == PausePhase::Pausing && !is_answered
        };
        let mut progress = state.progress.lock();
        state
            .progressed
            .wait_while_for(&mut progress, is_waiting, PING_TIMEOUT);
        match progress.answer.take() {
            Some((to, file_calls)) if to == request => Ok(file_calls),
            _ => Err(cannot_pause("it does not answer")),
        }
    }

    fn restart_clocks(&self, since: Option<Instant>) {
        let state = &self.link.pause;
        state.enter(PausePhase::Resuming { since }, None);
        self.link.wake_monitor();
        let is_waiting =
            |progress: &mut PauseProgress| matches!(progress.phase, PausePhase::Resuming { .. });
        state
            .progressed
            .wait_while(&mut state.progress.lock(), is_waiting);
    }
}

fn cannot_pause(cause: impl Display) -> Error {
    Error::new(
        Code::Conflict,
        format!("the sandbox was not paused: {cause}"),
        "pause it with `keep_processes` set to false, which keeps only its files",
    )
}
