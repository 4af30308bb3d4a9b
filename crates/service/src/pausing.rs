//! Pauses and resumes sandboxes.
//!
//! That a sandbox is paused is part of its stored lifetime, and so outlasts its instance and its server. Its state
//! is `Paused` only while an instance holds its processes.

use std::time::Duration;

use serde_json::json;
use shutfast_api::{Code, Error, HumanDuration, Time};
use shutfast_backends::capabilities_for;
use shutfast_policy::Policy;
use shutfast_store::{Actor, ExpiryAction, SandboxExpiry, SandboxState, Token};

use crate::errors::{log_error, log_if_failed};
use crate::lifetimes::at_most;
use crate::sandbox::{Halt, Sandbox};
use crate::sandboxes::{SandboxInfo, Sandboxes};
use crate::sweep::sweep;
use crate::transitions::Transition;

/// A resumed sandbox lives for at least this long, however little time it had left.
const MIN_RESUMED_TTL: HumanDuration = HumanDuration(Duration::from_secs(300));

impl Sandboxes {
    /// Returns once nothing in the sandbox can run. Without `keep_processes`, its runs and processes are ended.
    /// A sandbox that is paused already stays so.
    pub fn pause(&self, who: &Token, id: &str, keep_processes: bool) -> Result<SandboxInfo, Error> {
        let sandbox = self.find(who, id)?;
        let _permit = self.quotas.begin_file_call(who)?;
        let _pausing = sandbox.pausing.lock();
        self.pause_locked(&sandbox, keep_processes, who.actor(), "requested")?;
        Ok(self.describe(&sandbox))
    }

    /// Lets the sandbox's processes go on, or starts it if it has none. It then lives for `ttl`, or else for the
    /// time that it had left. The life of one that was not paused is never shortened.
    pub fn resume(
        &self,
        who: &Token,
        id: &str,
        ttl: Option<HumanDuration>,
    ) -> Result<SandboxInfo, Error> {
        let sandbox = self.find(who, id)?;
        let settings = self.settings.get();
        at_most("ttl", ttl, settings.config.server.sandbox_ttl)?;
        let _permit = self.quotas.begin_file_call(who)?;
        let _in_use = sandbox.mark_in_use();
        let (_, policy) = sandbox.policy(&settings)?;
        let pausing = sandbox.pausing.lock();
        if sandbox.is_paused() {
            self.resume_locked(&sandbox, who, ttl, "requested")?;
        } else if let Some(ttl) = ttl {
            self.change_lifetime(who, id, |old| old.lasting_at_least(ttl))?;
        }
        drop(pausing);
        // It has been resumed, even if its new life runs out or another caller pauses it meanwhile.
        self.ready_or_paused(&sandbox, who, &policy)?;
        Ok(self.describe(&sandbox))
    }

    /// Call this before any use of a sandbox's processes. If the sandbox is paused, this resumes it or fails, as
    /// its creator chose. It does not start a sandbox that is stopped.
    pub fn wake(&self, who: &Token, id: &str) -> Result<(), Error> {
        self.resume_for_use(&*self.find(who, id)?, who)
    }

    /// This waits for a pause that is in progress.
    pub(crate) fn resume_for_use(&self, sandbox: &Sandbox, who: &Token) -> Result<(), Error> {
        let _pausing = sandbox.pausing.lock();
        sandbox.check_usable()?;
        if sandbox.is_paused() {
            self.resume_locked(sandbox, who, None, "used")?;
        }
        Ok(())
    }

    /// Pauses the sandboxes that have asked for that in place of their removal, and whose time has come.
    pub(crate) fn pause_expired(&self) {
        sweep(self.matching(Sandbox::is_due_to_pause), |sandbox| {
            let Some(_pausing) = sandbox.pausing.try_lock() else {
                return;
            };
            // An extension may be on its way to the disk.
            drop(sandbox.recording.lock());
            if !sandbox.is_due_to_pause() || !sandbox.state.is_created() {
                return;
            }
            let actor = Actor::server_for(&sandbox.record.tenant);
            if sandbox.lifetime().on_expiry == ExpiryAction::Pause {
                match self.pause_locked(&sandbox, true, actor, "ttl") {
                    Ok(()) => return,
                    Err(error) => log_error(&error),
                }
            }
            // Nothing may run on past its time, even if the pause cannot be recorded.
            self.end_processes(&sandbox);
            log_if_failed(self.record_pause(&sandbox, None, actor, "ttl"));
        });
    }

    fn pause_locked(
        &self,
        sandbox: &Sandbox,
        keep_processes: bool,
        actor: Actor,
        reason: &str,
    ) -> Result<(), Error> {
        let current = sandbox.state.instance();
        // One whose profile has been taken away has no instance, and may still have files to keep.
        if let Ok((_, policy)) = sandbox.policy(&self.settings.get()) {
            check_pausable(&policy)?;
        }
        let Some(current) = current.filter(|current| current.instance.is_alive()) else {
            // Whoever is starting it looks for a pause before anything runs.
            return self.record_pause(sandbox, None, actor, reason);
        };
        if !keep_processes {
            self.record_pause(sandbox, None, actor, reason)?;
            self.end_processes(sandbox);
            return Ok(());
        }
        if sandbox.is_paused() {
            return Ok(());
        }
        let mechanism = current.instance.pause()?;
        if let Err(error) = self.record_pause(sandbox, Some(mechanism), actor, reason) {
            current.instance.resume();
            return Err(error);
        }
        if sandbox.state.change(Transition::Pause, &current) {
            log_if_failed(self.record_state(sandbox, None));
        }
        Ok(())
    }

    fn end_processes(&self, sandbox: &Sandbox) {
        let stop = self.halt(sandbox, Halt::Paused);
        stop.hang_up_after_cancelled_runs();
        self.finish_stops(vec![stop]);
    }

    /// `held_by` is what holds its processes, if it keeps them.
    fn record_pause(
        &self,
        sandbox: &Sandbox,
        held_by: Option<&str>,
        actor: Actor,
        reason: &str,
    ) -> Result<(), Error> {
        if sandbox.is_paused() && sandbox.state.state() != SandboxState::Paused {
            return Ok(());
        }
        let kept_for = self.settings.get().config.server.paused_ttl;
        let details = json!({ "reason": reason, "held_by": held_by });
        self.store_lifetime(sandbox, "sandbox_paused", actor, details, |old| {
            let now = Time::now();
            let left = Duration::from_millis((old.expires.0 - now.0).max(0) as u64);
            SandboxExpiry {
                // A pause never brings a removal forward.
                expires: now.plus(kept_for).max(old.expires),
                paused_with: old.paused_with.or(Some(HumanDuration(left))),
                ..old
            }
        })
    }

    fn resume_locked(
        &self,
        sandbox: &Sandbox,
        who: &Token,
        ttl: Option<HumanDuration>,
        reason: &str,
    ) -> Result<(), Error> {
        self.quotas.check_open()?;
        // No process may go on with something that a reload has withdrawn.
        self.stop_if_outdated(sandbox);
        let max_ttl = self.settings.get().config.server.sandbox_ttl;
        let details = json!({ "reason": reason });
        self.store_lifetime(sandbox, "sandbox_resumed", who.actor(), details, |old| {
            let left = old.paused_with.unwrap_or(max_ttl).max(MIN_RESUMED_TTL);
            SandboxExpiry {
                expires: Time::now().plus(ttl.unwrap_or(left).min(max_ttl)),
                paused_with: None,
                ..old
            }
        })?;
        // The time that it was paused does not count as idle.
        let _in_use = sandbox.mark_in_use();
        if let Some(current) = sandbox.state.instance() {
            current.instance.resume();
            if sandbox.state.change(Transition::Resume, &current) {
                log_if_failed(self.record_state(sandbox, None));
            }
        }
        Ok(())
    }
}

/// A pause promises the files, so they must be able to outlive an instance.
pub(crate) fn check_pausable(policy: &Policy) -> Result<(), Error> {
    if capabilities_for(policy).is_local {
        return Ok(());
    }
    Err(Error::new(
        Code::Conflict,
        format!(
            "a sandbox on the `{}` back end cannot be paused, since its files would not outlive its processes",
            policy.backend
        ),
        "take a snapshot, and delete the sandbox",
    ))
}
