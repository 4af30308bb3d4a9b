//! Stops and removes sandboxes.
//!
//! A stop always closes the instance before it writes to the store. So a store that is slow, or cannot be
//! written, never keeps an instance alive.

use std::sync::Arc;
use std::time::Duration;

use serde_json::json;
use shutfast_api::{Code, Error};
use shutfast_backends::capabilities_for;
use shutfast_store::{Actor, AuditEvent, SandboxState, StopReason, Token};

use crate::errors::{log_error, log_if_failed};
use crate::lifecycle::StopTicket;
use crate::sandbox::{Halt, Sandbox, SandboxInstance};
use crate::sandboxes::Sandboxes;
use crate::sweep::sweep;

/// How long cancelled runs have to report what they used. A Python cell may take a second to give way.
const USAGE_REPORT_TIMEOUT: Duration = Duration::from_secs(2);

/// A sandbox that is marked stopped, and whose instance may still be ending.
pub(crate) struct PendingStop<'a> {
    pub sandbox: &'a Sandbox,
    pub ticket: StopTicket<'a, Arc<SandboxInstance>>,
}

impl<'a> PendingStop<'a> {
    pub fn begin(sandbox: &'a Sandbox, reason: StopReason) -> Self {
        Self {
            sandbox,
            ticket: sandbox.state.stop(reason),
        }
    }

    /// Starts to end the instance, and does not wait for that.
    pub fn hang_up(&self) {
        if let Some(current) = self.ticket.instance() {
            current.instance.hang_up();
        }
    }

    /// Only the guest knows what a run has used, and it cannot say so once the instance is gone.
    pub fn hang_up_after_cancelled_runs(&self) {
        if let Some(current) = self.ticket.instance() {
            current.instance.wait_for_runs(USAGE_REPORT_TIMEOUT);
        }
        self.hang_up();
    }
}

impl Sandboxes {
    /// Ends the sandbox's runs and processes, and keeps its workspace. Its next use starts it again.
    pub fn stop(&self, who: &Token, id: &str) -> Result<(), Error> {
        let sandbox = self.find(who, id)?;
        let stop = self.halt(&sandbox, Halt::Stopped);
        stop.hang_up_after_cancelled_runs();
        self.finish_stops(vec![stop]);
        Ok(())
    }

    pub fn delete(&self, who: &Token, id: &str) -> Result<(), Error> {
        let sandbox = self.find(who, id)?;
        let stop = self.halt(&sandbox, Halt::Deleted);
        stop.hang_up_after_cancelled_runs();
        self.remove(&stop, who.actor(), "deleted")
    }

    /// Stops each sandbox that has been unused for too long, and each unused one whose instance has died.
    pub(crate) fn stop_idle(&self) {
        let all = self.all();
        let mut stops = Vec::new();
        for sandbox in &all {
            if let Some(ticket) = sandbox
                .state
                .stop_if(|current| reason_to_stop_unused(sandbox, current))
            {
                stops.push(PendingStop { sandbox, ticket });
            }
        }
        sweep(stops, |stop| self.finish_stops(vec![stop]));
    }

    /// Stops each sandbox from which the settings withdraw something. It does not wait for a start that is in
    /// progress, since whoever finishes one then calls [`Self::stop_if_outdated`].
    pub(crate) fn stop_outdated(&self) {
        sweep(self.all(), |sandbox| {
            self.stop_if_outdated(&sandbox);
        });
    }

    /// Returns whether it was outdated. The caller must hold no start ticket.
    pub(crate) fn stop_if_outdated(&self, sandbox: &Sandbox) -> bool {
        let Some(current) = sandbox.state.instance() else {
            return false;
        };
        let allowed = sandbox.allowed_policy(&self.settings.get());
        if allowed.is_ok_and(|(_, policy)| current.can_serve(&policy)) {
            return false;
        }
        self.stop_faulty(sandbox, &current, StopReason::ProfileChanged);
        true
    }

    /// Stops the sandbox, unless another caller has already replaced the `faulty` instance.
    pub(crate) fn stop_faulty(
        &self,
        sandbox: &Sandbox,
        faulty: &Arc<SandboxInstance>,
        fault: StopReason,
    ) {
        let ticket = sandbox
            .state
            .stop_if(|current| Arc::ptr_eq(current, faulty).then_some(fault));
        if let Some(ticket) = ticket {
            self.finish_stops(vec![PendingStop { sandbox, ticket }]);
        }
    }

    /// Marks the sandbox stopped, and cancels its runs.
    pub(crate) fn halt<'a>(&self, sandbox: &'a Sandbox, why: Halt) -> PendingStop<'a> {
        let stop = PendingStop::begin(sandbox, why.stop_reason());
        let id = Some(&sandbox.record.id);
        for run in self.runs.matching(|run| run.summary.sandbox.as_ref() == id) {
            run.halt(why);
        }
        stop
    }

    /// Waits until every instance is closed, and then records the stops.
    pub(crate) fn finish_stops(&self, stops: Vec<PendingStop>) {
        for stop in &stops {
            stop.ticket.wait_until_closed();
        }
        for stop in stops {
            if let Err(error) = self.record_stop(&stop) {
                log_error(&error);
                // Each further write could wait for seconds, only to fail as well. The row is put right
                // by the sandbox's next transition, or by the next server.
                if error.code == Code::AuditUnavailable {
                    break;
                }
            }
        }
    }

    fn record_stop(&self, stop: &PendingStop) -> Result<(), Error> {
        if !stop.ticket.changed_state {
            return Ok(());
        }
        let record = &stop.sandbox.record;
        // The audit log has the other stops in the entry of the removal, reload or rebuild.
        let was_idle = stop.sandbox.state.state() == SandboxState::Stopped(StopReason::Idle);
        let event = was_idle.then(|| AuditEvent {
            name: "sandbox_stopped",
            actor: Actor::server_for(&record.tenant),
            details: json!({ "sandbox": record.id, "reason": StopReason::Idle }),
        });
        self.record_state(stop.sandbox, event)
    }

    /// Its files go only once its removal is recorded. If that fails, the sandbox is left stopped.
    pub(crate) fn remove(
        &self,
        stop: &PendingStop,
        actor: Actor,
        audit_reason: &str,
    ) -> Result<(), Error> {
        let sandbox = stop.sandbox;
        let id = &sandbox.record.id;
        stop.ticket.wait_until_closed();
        let recording = sandbox.recording.lock();
        if sandbox.state.state() == SandboxState::Removed {
            return Ok(());
        }
        let event = AuditEvent {
            name: "sandbox_removed",
            actor,
            details: json!({ "sandbox": id, "reason": audit_reason }),
        };
        let recorded =
            self.store
                .set_sandbox_state(id, &self.owner, SandboxState::Removed, Some(event));
        if recorded.is_err() {
            drop(recording);
            log_if_failed(self.record_stop(stop));
            return recorded;
        }
        stop.ticket.mark_removed();
        self.lock().remove(id);
        drop(recording);
        self.remove_files(sandbox)
    }
}

fn reason_to_stop_unused(sandbox: &Sandbox, current: &SandboxInstance) -> Option<StopReason> {
    let unused_for = sandbox.unused_for()?;
    if !current.instance.is_alive() {
        return Some(StopReason::Unhealthy);
    }
    if current.instance.is_paused() {
        return None;
    }
    // An instance that holds the only copy of its workspace is left running.
    let keeps_files = capabilities_for(&current.policy).is_local;
    let is_idle = unused_for >= sandbox.lifetime().idle;
    (keeps_files && is_idle).then_some(StopReason::Idle)
}
