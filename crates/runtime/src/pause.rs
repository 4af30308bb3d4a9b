//! Pauses and resumes an instance. The guest stops first, and then the back end holds the workloads.
//!
//! The caller's thread does that work, so the monitor keeps the limits until the pause is proved. From then on the
//! monitor keeps no timer.

use std::fmt::Display;
use std::time::{Duration, Instant};

use shutfast_api::{Code, Error};
use shutfast_protocol::HostMessage;

use crate::instance::{Instance, PING_TIMEOUT};
use crate::pause_state::{PausePhase, PauseProgress};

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
