//! How a lasting sandbox's life is extended, and how it stops or ends.

use std::sync::Arc;
use std::time::Duration;

use serde::Deserialize;
use serde_json::json;
use shutfast_api::{Error, HumanDuration, Time};
use shutfast_runtime::instance::Instance;
use shutfast_store::{Actor, Lifetime, Token};
use utoipa::ToSchema;

use crate::handle::RunHandle;
use crate::lasting::{Halt, Sandbox, State};
use crate::sandboxes::{SandboxInfo, at_most};
use crate::{Service, not_found, report};

/// How long cancelled runs have to report what they used. A Python cell may take a second to give way.
const REPORT_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct SandboxExtension {
    /// How long it is to live from now. The server's `sandbox_ttl` is the default and the most.
    pub ttl: Option<HumanDuration>,
}

impl Service {
    /// Never shortens its life, and does not start it if it is stopped.
    pub fn extend_sandbox(
        &self,
        who: &Token,
        id: &str,
        asked: SandboxExtension,
    ) -> Result<SandboxInfo, Error> {
        let ttl = at_most("ttl", asked.ttl, self.server_settings().sandbox_ttl)?;
        self.change_lifetime(who, id, |old| Lifetime {
            expires: old.expires.max(Time::now().plus(ttl)),
            ..old
        })
    }

    /// Counts as a use of the sandbox.
    pub(crate) fn change_lifetime(
        &self,
        who: &Token,
        id: &str,
        change: impl FnOnce(Lifetime) -> Lifetime,
    ) -> Result<SandboxInfo, Error> {
        let lasting = self.find(who, id)?;
        let _in_use = lasting.mark_in_use();
        // Changes and expiry take turns on this lock, since `lifetime` must not be held during a write.
        let state = lasting.state.lock();
        if state.removed || lasting.has_expired() {
            return Err(not_found("sandbox"));
        }
        let old = *lasting.lifetime.lock();
        let new = change(old);
        if new != old {
            self.store.set_lifetime(id, new, who.actor())?;
            *lasting.lifetime.lock() = new;
        }
        drop(state);
        Ok(self.describe(&lasting))
    }

    /// Call a few times a second. Ends the processes of each idle sandbox, and keeps its files.
    pub fn stop_idle_sandboxes(&self) {
        for lasting in self.lasting() {
            if lasting.stop_if_idle() {
                let actor = Actor {
                    tenant: Some(&lasting.record.tenant),
                    token: None,
                };
                let details = json!({ "sandbox": lasting.record.id, "reason": "idle" });
                report(self.store.record("sandbox_stopped", actor, &details));
            }
        }
    }

    /// Call a few times a second. Undoes what detached processes have planted in granted folders.
    pub fn recheck_grants(&self) {
        for lasting in self.lasting() {
            // One that is being built or stopped is checked by that.
            let running = lasting
                .state
                .try_lock()
                .and_then(|state| Some(state.running.as_ref()?.0.clone()));
            if let Some(sandbox) = running {
                report(sandbox.recheck_grants());
            }
        }
    }

    /// Ends its processes and keeps its workspace. Its next use rebuilds it.
    pub fn stop_sandbox(&self, who: &Token, id: &str) -> Result<(), Error> {
        let lasting = self.find(who, id)?;
        if let Some(sandbox) = self.halt(&lasting, &mut lasting.state.lock(), Halt::Stopped) {
            sandbox.close();
        }
        Ok(())
    }

    pub fn delete_sandbox(&self, who: &Token, id: &str) -> Result<(), Error> {
        let lasting = self.find(who, id)?;
        // Before waiting for a rebuild to finish, so that the run which needed it does not start.
        self.cancel_runs(&lasting, Halt::Deleted);
        self.remove(&lasting, who.actor(), Halt::Deleted)
    }

    /// Call a few times a second, for no tenant in particular.
    pub fn expire_sandboxes(&self, tenant: Option<&str>) {
        let is_due = |lasting: &&Arc<Sandbox>| {
            tenant.is_none_or(|tenant| tenant == lasting.record.tenant) && lasting.has_expired()
        };
        let mut expired: Vec<_> = self
            .sandboxes
            .lock()
            .values()
            .filter(is_due)
            .cloned()
            .collect();
        // An extension may have been on its way to the disk.
        expired.retain(|lasting| {
            let _state = lasting.state.lock();
            lasting.has_expired()
        });
        // All are stopped first, so that none runs on while another's files are removed.
        for lasting in &expired {
            self.cancel_runs(lasting, Halt::Expired);
        }
        let stopped: Vec<_> = expired
            .iter()
            .map(|lasting| self.halt(lasting, &mut lasting.state.lock(), Halt::Expired))
            .collect();
        for (lasting, sandbox) in expired.iter().zip(stopped) {
            if let Some(sandbox) = sandbox {
                sandbox.close();
            }
            let actor = Actor {
                tenant: Some(&lasting.record.tenant),
                token: None,
            };
            report(self.remove(lasting, actor, Halt::Expired));
        }
    }

    fn cancel_runs(&self, lasting: &Sandbox, why: Halt) {
        let is_inside =
            |run: &&Arc<RunHandle>| run.summary.sandbox.as_ref() == Some(&lasting.record.id);
        let runs: Vec<_> = self
            .runs
            .lock()
            .values()
            .filter(is_inside)
            .cloned()
            .collect();
        for run in runs {
            run.halt(why);
        }
    }

    /// Ends its runs, and starts to end its box. Closing what is returned waits for that.
    fn halt(&self, lasting: &Sandbox, state: &mut State, why: Halt) -> Option<Arc<Instance>> {
        self.cancel_runs(lasting, why);
        if let Some((sandbox, _)) = &state.running {
            wait_for_cancelled_runs(sandbox);
        }
        state.stop(why.reason())
    }

    /// Its processes end even if that cannot be recorded. Its files go only once it has been.
    fn remove(&self, lasting: &Sandbox, actor: Actor, why: Halt) -> Result<(), Error> {
        let id = &lasting.record.id;
        let mut state = lasting.state.lock();
        if let Some(sandbox) = self.halt(lasting, &mut state, why) {
            sandbox.close();
        }
        if !state.removed {
            self.store.remove_sandbox(
                id,
                actor,
                if why == Halt::Expired {
                    "ttl"
                } else {
                    "deleted"
                },
            )?;
            state.removed = true;
            self.sandboxes.lock().remove(id);
            self.state.remove_workspace(id)?;
        }
        Ok(())
    }
}

/// Only the guest knows what a run has used, and it cannot say so once the box is gone.
fn wait_for_cancelled_runs(sandbox: &Instance) {
    let mut jobs = sandbox.link.jobs.lock();
    sandbox.link.changed.wait_while_for(
        &mut jobs,
        |jobs| jobs.iter().flatten().any(|(_, job)| !job.is_call),
        REPORT_TIMEOUT,
    );
}
