//! Gives a sandbox an instance: its first, or the next after a stop.

use std::sync::Arc;

use serde_json::json;
use shutfast_api::{Code, Error};
use shutfast_policy::Policy;
use shutfast_runtime::Instance;
use shutfast_store::{AuditEvent, SandboxState, StopReason, StoredSandbox, Token};

use crate::errors::{log_if_failed, not_found, shutting_down};
use crate::lifecycle::{Acquired, StartTicket};
use crate::network_audit::record_network;
use crate::pools::PooledInstance;
use crate::profile::Profile;
use crate::quota::exceeded;
use crate::sandbox::{Sandbox, SandboxInstance, explain};
use crate::sandboxes::Sandboxes;
use crate::state_folder::unlock_workspace;
use crate::widening::allows_all_of;

/// What became of a request for a place among the tenant's sandboxes.
pub(crate) enum Reservation {
    Made,
    /// This sandbox already has the label.
    Existing(Arc<Sandbox>),
}

impl Sandboxes {
    /// Counts a new sandbox against its tenant's quota, and claims its label.
    pub(crate) fn reserve(&self, sandbox: &Arc<Sandbox>, quota: u32) -> Result<Reservation, Error> {
        let tenant = &sandbox.record.tenant;
        let has_same_label = |other: &Sandbox| {
            let label = sandbox.record.label.as_ref();
            label.is_some_and(|label| other.has_label(tenant, &label.protocol, &label.name))
                && other.state.state() != SandboxState::Removed
        };
        loop {
            let mut by_id = self.lock();
            if let Some(earlier) = by_id.values().find(|other| has_same_label(other)).cloned() {
                drop(by_id);
                if earlier.state.wait_until_created() {
                    return Ok(Reservation::Existing(earlier));
                }
                continue;
            }
            let own = by_id
                .values()
                .filter(|other| other.record.tenant == *tenant && !other.has_expired());
            if own.count() >= quota as usize {
                return Err(exceeded(quota.into(), "sandboxes", "delete one"));
            }
            by_id.insert(sandbox.record.id.clone(), sandbox.clone());
            return Ok(Reservation::Made);
        }
    }

    /// Starts a reserved sandbox and adds it to the store. If that fails, nothing of it is left.
    pub(crate) fn start_first(
        &self,
        who: &Token,
        sandbox: &Sandbox,
        ticket: StartTicket<Arc<SandboxInstance>>,
        snapshot: Option<&str>,
        spare: Option<PooledInstance>,
    ) -> Result<(), Error> {
        match self.build_first(who, sandbox, snapshot, spare) {
            Ok(built) => {
                // If a stop came first, the sandbox still exists, and is stopped like any other.
                if ticket.finish(built).is_err() {
                    log_if_failed(self.record_state(sandbox, None));
                }
                drop(ticket);
                self.stop_if_outdated(sandbox);
                Ok(())
            }
            Err(error) => {
                self.lock().remove(&sandbox.record.id);
                log_if_failed(self.remove_files(sandbox));
                Err(error)
            }
        }
    }

    fn build_first(
        &self,
        who: &Token,
        sandbox: &Sandbox,
        snapshot: Option<&str>,
        spare: Option<PooledInstance>,
    ) -> Result<Arc<SandboxInstance>, Error> {
        let (profile, policy) = sandbox.allowed_policy(&self.settings.get())?;
        let built = self.build(sandbox, &profile, policy, spare)?;
        let record = &sandbox.record;
        let details = json!({
            "sandbox": record.id,
            "profile": profile.name,
            "image": built.policy.image,
            "snapshot": snapshot,
            "network": Some(&*sandbox.network.read()).filter(|network| !network.is_empty()),
            "protocol": record.label.as_ref().map(|label| &label.protocol),
            "enforcement": built.instance.enforcement,
        });
        // The row is added last, so that a crash cannot leave a sandbox with half of its snapshot.
        let stored = StoredSandbox {
            record: record.clone(),
            lifetime: sandbox.lifetime(),
            state: SandboxState::Running,
            files: sandbox.files.get(),
            network: sandbox.network.read().clone(),
            owner: Some(self.owner.clone()),
        };
        self.store
            .add_sandboxes(&[(stored, details)], who.actor())?;
        Ok(built)
    }

    /// The sandbox's instance, if that is healthy and has nothing that its profile has withdrawn. Otherwise
    /// a new one. The work was planned under `planned`, and is refused if that can no longer hold it.
    pub(crate) fn ready(
        &self,
        sandbox: &Sandbox,
        who: &Token,
        planned: &Policy,
    ) -> Result<Arc<Instance>, Error> {
        loop {
            self.resume_for_use(sandbox, who)?;
            let instance = self.ready_or_paused(sandbox, who, planned)?;
            // A pause that came during a start found no instance to hold.
            let _pausing = sandbox.pausing.lock();
            if !sandbox.is_paused() {
                return Ok(instance);
            }
        }
    }

    /// The same, but a paused sandbox stays so. No workload may be started in what this returns.
    pub(crate) fn ready_or_paused(
        &self,
        sandbox: &Sandbox,
        who: &Token,
        planned: &Policy,
    ) -> Result<Arc<Instance>, Error> {
        loop {
            let current = match sandbox.state.acquire() {
                Acquired::Running(current) => current,
                Acquired::MustStart(ticket) => return self.restart(sandbox, ticket, who, planned),
                Acquired::Paused(current) => return Ok(current.instance.clone()),
                Acquired::Removed => return Err(not_found("sandbox")),
            };
            let (_, allowed) = self.profile_that_allows(sandbox, planned)?;
            let was_locked = unlock_workspace(&current.folders.written())?;
            // An overlay goes on showing the mode that it knew.
            let stays_locked = was_locked && current.folders.workspace_layers().is_some();
            let fault = stays_locked.then_some(StopReason::Unhealthy);
            let Some(fault) = fault.or_else(|| fault_of(&current, &allowed)) else {
                if !current.use_under(planned) {
                    return Err(profile_changed());
                }
                self.check_tenancy(&current.instance.enforcement)?;
                return Ok(current.instance.clone());
            };
            self.stop_faulty(sandbox, &current, fault);
        }
    }

    fn restart(
        &self,
        sandbox: &Sandbox,
        ticket: StartTicket<Arc<SandboxInstance>>,
        who: &Token,
        planned: &Policy,
    ) -> Result<Arc<Instance>, Error> {
        let started = self.rebuild(sandbox, &ticket, who, planned);
        if started.is_err() {
            ticket.give_up();
            log_if_failed(self.record_state(sandbox, None));
        }
        drop(ticket);
        if started.is_ok() && self.stop_if_outdated(sandbox) {
            return Err(profile_changed());
        }
        started
    }

    /// An error drops the new instance, which closes it.
    fn rebuild(
        &self,
        sandbox: &Sandbox,
        ticket: &StartTicket<Arc<SandboxInstance>>,
        who: &Token,
        planned: &Policy,
    ) -> Result<Arc<Instance>, Error> {
        if sandbox.has_expired() {
            return Err(not_found("sandbox"));
        }
        let (profile, _) = self.profile_that_allows(sandbox, planned)?;
        self.record_state(sandbox, None)?;
        let built = self.build(sandbox, &profile, planned.clone(), None)?;
        // An instance that is no longer wanted must not wait for the store.
        if let Some(reason) = ticket.interruption() {
            return Err(interrupted(reason));
        }
        let id = &sandbox.record.id;
        let instance = built.instance.clone();
        let event = AuditEvent {
            name: "sandbox_rebuilt",
            actor: who.actor(),
            details: json!({ "sandbox": id, "reason": sandbox.loss(), "enforcement": instance.enforcement }),
        };
        self.store
            .set_sandbox_state(id, &self.owner, SandboxState::Running, Some(event))?;
        ticket.finish(built).map_err(interrupted)?;
        Ok(instance)
    }

    /// Builds and verifies an instance, unless `spare` is one. The caller holds the start ticket and no lock.
    fn build(
        &self,
        sandbox: &Sandbox,
        profile: &Profile,
        policy: Policy,
        spare: Option<PooledInstance>,
    ) -> Result<Arc<SandboxInstance>, Error> {
        // A shutdown refuses new work, and then stops every sandbox. So a start that it has not
        // interrupted is refused here.
        self.quotas.check_open()?;
        let id = &sandbox.record.id;
        let tenant = &sandbox.record.tenant;
        let (instance, folders) = match spare.and_then(|spare| spare.adopt(&policy)) {
            Some((instance, folders)) => {
                self.check_tenancy(&instance.enforcement)?;
                (instance, folders)
            }
            None => {
                let ready = self.ready_folders(sandbox, profile, &policy)?;
                let instance = profile.open_persistent(
                    &self.backends,
                    &sandbox.record,
                    &policy,
                    &ready.folders,
                )?;
                self.check_tenancy(&instance.enforcement)?;
                let folders = ready.finish(&instance)?;
                (instance, folders)
            }
        };
        if let Some(proxy) = &instance.proxy {
            proxy.narrow_by(sandbox.network.clone());
        }
        record_network(&self.store, &instance, tenant, "sandbox", id);
        self.queue.watch(tenant, id, &instance);
        Ok(Arc::new(SandboxInstance::new(instance, policy, folders)))
    }

    /// The sandbox's profile and all that it allows, unless that is less than `planned`.
    fn profile_that_allows(
        &self,
        sandbox: &Sandbox,
        planned: &Policy,
    ) -> Result<(Arc<Profile>, Policy), Error> {
        let (profile, allowed) = sandbox.allowed_policy(&self.settings.get())?;
        if !allows_all_of(&allowed, planned) {
            return Err(profile_changed());
        }
        Ok((profile, allowed))
    }
}

fn profile_changed() -> Error {
    let message = "nothing ran: the sandbox's profile was changed while this waited";
    Error::new(Code::Conflict, message, "send it again")
}

/// Why this instance must be replaced before it is used under `policy`, if it must.
fn fault_of(current: &SandboxInstance, policy: &Policy) -> Option<StopReason> {
    if !current.can_serve(policy) {
        Some(StopReason::ProfileChanged)
    } else if !current.instance.hides_every_secret() {
        Some(StopReason::SecretAppeared)
    } else if !current.instance.answers() {
        Some(StopReason::Unhealthy)
    } else {
        None
    }
}

/// The error for the caller whose start was interrupted by a stop.
fn interrupted(reason: StopReason) -> Error {
    match reason {
        StopReason::Deleted | StopReason::Expired => not_found("sandbox"),
        StopReason::ServerStopped => shutting_down(),
        _ => Error::new(
            Code::Conflict,
            format!("nothing ran: {} while it was starting", explain(reason)),
            "send it again",
        ),
    }
}
