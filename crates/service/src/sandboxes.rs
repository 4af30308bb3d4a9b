//! The persistent sandboxes that this server owns, and how they are found and described.
//!
//! `creation.rs` and `sessions.rs` create them, `starts.rs` gives them instances, `stops.rs` takes those away,
//! and `lifetimes.rs` extends and expires them. `calls.rs` does their file and process operations.
//! `pausing.rs` pauses them, `narrowing.rs` narrows their network, and `usage.rs` measures them.
//! `saving.rs`, `restoring.rs`, `rollback.rs` and `forks.rs` move their files to and from snapshots.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::{Mutex, MutexGuard};
use serde::Serialize;
use shutfast_api::{Enforcement, Error, HumanDuration, Time};
use shutfast_backends::Backends;
use shutfast_changes::ChangeSet;
use shutfast_policy::{Limits, NetworkNarrowing};
use shutfast_runtime::PoolKey;
use shutfast_store::{
    AuditEvent, ExpiryAction, Label, SandboxState, ServerId, StopReason, Store, Token,
};
use utoipa::ToSchema;

use crate::errors::not_found;
use crate::lifecycle::Lifecycle;
use crate::parts::Parts;
use crate::queue::RunQueue;
use crate::quota::Quotas;
use crate::run_table::RunTable;
use crate::sandbox::{Sandbox, SandboxInstance};
use crate::sandbox_files::RestoreMethod;
use crate::settings::CurrentSettings;
use crate::snapshots::Snapshots;
use crate::state_folder::StateFolder;

/// The persistent sandboxes of all tenants.
pub struct Sandboxes {
    // This is dropped before the back ends, because the instances' cgroups are beneath theirs.
    pub(crate) by_id: Mutex<HashMap<String, Arc<Sandbox>>>,
    /// This server's id, which the store has as the owner of each of these sandboxes.
    pub(crate) owner: ServerId,
    pub(crate) store: Arc<Store>,
    pub(crate) settings: Arc<CurrentSettings>,
    pub(crate) quotas: Arc<Quotas>,
    pub(crate) queue: Arc<RunQueue>,
    pub(crate) runs: Arc<RunTable>,
    pub(crate) snapshots: Arc<Snapshots>,
    pub(crate) parts: Arc<Parts>,
    pub(crate) backends: Arc<Backends>,
    pub(crate) folder: Arc<StateFolder>,
}

#[derive(Serialize, ToSchema)]
pub struct SandboxInfo {
    pub id: String,
    pub profile: String,
    /// Absent if it has the host's programs.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub image: Option<String>,
    /// Absent if the tenant no longer has the profile.
    pub limits: Option<Limits>,
    /// `running`, `paused`, or `stopped` until its next use.
    pub status: &'static str,
    /// Present while it is paused. False if only its files are left.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub processes_kept: Option<bool>,
    pub created_at: Time,
    /// When `on_expiry` happens. A sandbox that is paused is removed then.
    pub expires_at: Time,
    pub on_expiry: ExpiryAction,
    pub resume_on_use: bool,
    /// What it has given up of its profile's allow-list, if anything.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub network: Option<NetworkNarrowing>,
    /// Absent while it is stopped: nothing has been proved of its next instance.
    pub enforcement: Option<Enforcement>,
    /// How it gets the snapshot's workspace. Only the answers that restore a snapshot have this.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub restored_by: Option<RestoreMethod>,
    /// The id of its changes, if its workspace is under review.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub changes_id: Option<String>,
    #[serde(skip)]
    pub label: Option<Label>,
    #[serde(skip)]
    pub idle: HumanDuration,
    #[serde(skip)]
    pub used_at: Time,
}

impl Sandboxes {
    /// Takes over what earlier servers left. They have ended, since this one holds the state folder's lock.
    pub(crate) fn take_over(&self) -> Result<(), Error> {
        self.store.take_over_sandboxes(&self.owner)?;
        for stored in self.store.sandboxes()? {
            let reason = stored.state.stop_reason();
            let state = Lifecycle::stopped(reason.unwrap_or(StopReason::ServerRestarted));
            let sandbox = Sandbox::new(stored.record, stored.lifetime, state);
            sandbox.files.set(stored.files);
            *sandbox.network.write() = stored.network;
            self.lock()
                .insert(sandbox.record.id.clone(), Arc::new(sandbox));
        }
        Ok(())
    }

    /// The sandboxes by id, with those that are still being created.
    pub(crate) fn lock(&self) -> MutexGuard<'_, HashMap<String, Arc<Sandbox>>> {
        self.by_id.lock()
    }

    pub(crate) fn all(&self) -> Vec<Arc<Sandbox>> {
        self.matching(|_| true)
    }

    /// The table is not locked while the caller acts on these.
    pub(crate) fn matching(&self, is_wanted: impl Fn(&Sandbox) -> bool) -> Vec<Arc<Sandbox>> {
        self.lock()
            .values()
            .filter(|sandbox| is_wanted(sandbox))
            .cloned()
            .collect()
    }

    pub(crate) fn contains(&self, id: &str) -> bool {
        self.lock().contains_key(id)
    }

    /// Another tenant's sandbox is not found, and nor is an expired one.
    pub(crate) fn find(&self, who: &Token, id: &str) -> Result<Arc<Sandbox>, Error> {
        let found = self.lock().get(id).cloned();
        let Some(sandbox) = found else {
            self.store.check_sandbox_readable(id, &who.tenant)?;
            return Err(not_found("sandbox"));
        };
        if sandbox.record.tenant != who.tenant || sandbox.has_expired() {
            return Err(not_found("sandbox"));
        }
        Ok(sandbox)
    }

    /// If the sandbox with this label is still being created, this waits to see whether it will exist.
    pub(crate) fn find_by_label(
        &self,
        who: &Token,
        protocol: &str,
        name: &str,
    ) -> Option<Arc<Sandbox>> {
        self.matching(|sandbox| sandbox.has_label(&who.tenant, protocol, name))
            .into_iter()
            .find(|sandbox| sandbox.state.wait_until_created())
    }

    /// Describes one of the tenant's sandboxes.
    pub fn info(&self, who: &Token, id: &str) -> Result<SandboxInfo, Error> {
        let sandbox = self.find(who, id)?;
        Ok(self.describe(&sandbox))
    }

    /// The number of sandboxes, of all tenants.
    pub fn count(&self) -> usize {
        self.lock().len()
    }

    /// The tenant's sandboxes, oldest first.
    pub fn list(&self, who: &Token) -> Vec<SandboxInfo> {
        let own = self.matching(|sandbox| sandbox.record.tenant == who.tenant);
        let mut listed: Vec<_> = own
            .iter()
            .filter(|sandbox| sandbox.state.is_created() && !sandbox.has_expired())
            .map(|sandbox| self.describe(sandbox))
            .collect();
        listed.sort_by_key(|info| info.created_at);
        listed
    }

    /// A sandbox that is starting is shown as stopped, since it has no verified instance yet.
    pub(crate) fn describe(&self, sandbox: &Sandbox) -> SandboxInfo {
        let enforcement = sandbox
            .state
            .instance()
            .filter(|current| current.instance.is_alive())
            .map(|current| current.instance.enforcement.clone());
        let pinned = sandbox.record.image.as_ref();
        let policy = sandbox.policy(&self.settings.get());
        let is_reviewed = policy.as_ref().is_ok_and(|(_, policy)| policy.review);
        let (limits, image) = match policy {
            Ok((_, policy)) => (Some(policy.limits), policy.image),
            // Its profile has been taken away, which any use of the sandbox reports.
            Err(_) => (None, pinned.map(|image| image.name.clone())),
        };
        let lifetime = sandbox.lifetime();
        let is_paused = lifetime.paused_with.is_some();
        let is_held = |current: Arc<SandboxInstance>| current.instance.is_paused();
        let network = sandbox.network.read().clone();
        SandboxInfo {
            id: sandbox.record.id.clone(),
            profile: sandbox.record.profile.clone(),
            image,
            limits,
            processes_kept: is_paused.then(|| sandbox.state.instance().is_some_and(is_held)),
            on_expiry: lifetime.on_expiry,
            resume_on_use: lifetime.resume_on_use,
            network: (!network.is_empty()).then_some(network),
            status: if is_paused {
                "paused"
            } else if enforcement.is_some() {
                "running"
            } else {
                "stopped"
            },
            created_at: sandbox.record.created,
            expires_at: lifetime.expires,
            enforcement,
            restored_by: None,
            changes_id: is_reviewed.then(|| ChangeSet::id_for(&sandbox.record.id)),
            label: sandbox.record.label.clone(),
            idle: lifetime.idle,
            used_at: sandbox.last_used(),
        }
    }

    /// The same, for the answer to a request that gave it a snapshot's files.
    pub(crate) fn describe_restored(&self, sandbox: &Sandbox) -> SandboxInfo {
        let mut info = self.describe(sandbox);
        if let Ok((profile, policy)) = sandbox.policy(&self.settings.get()) {
            info.restored_by = self.restore_method(sandbox, &profile, &policy);
        }
        info
    }

    /// Removes the folders of a sandbox that has no instance, and never will have.
    pub(crate) fn remove_files(&self, sandbox: &Sandbox) -> Result<(), Error> {
        let _removing = sandbox.files.removing.lock();
        let files = sandbox.files.get();
        if files.base.parts().next().is_some() {
            self.parts.note_released();
        }
        let id = &sandbox.record.id;
        self.folder.of_sandbox(id, files.generation).remove()
    }

    /// How many instances a pool may keep. Each counts as one of its tenant's `sandboxes`. `None` if the tenant is over that quota.
    pub(crate) fn room_for_pooled(&self, tenant: &str, except: Option<&PoolKey>) -> Option<usize> {
        let settings = self.settings.get();
        let pooled: usize = settings
            .all_profiles()
            .map(|profile| profile.pools.count(tenant, except))
            .sum();
        let quota = settings.config.tenant(tenant).sandboxes.0 as usize;
        let max = usize::from(settings.config.server.pool);
        let by_id = self.lock();
        // This is asked for every run, and most of the time the tenant's own need not be counted.
        if by_id.len() + pooled + max <= quota {
            return Some(max);
        }
        let persistent = by_id.values().filter(|each| each.record.tenant == tenant);
        let room = quota.checked_sub(persistent.count() + pooled)?;
        Some(room.min(max))
    }

    /// Empties the tenant's pools if a new persistent sandbox has put it over its quota.
    pub(crate) fn make_room_for_persistent(&self, tenant: &str) {
        if self.room_for_pooled(tenant, None).is_none() {
            for profile in self.settings.get().all_profiles() {
                profile.pools.empty_for(tenant);
            }
        }
    }

    /// Writes the sandbox's present state to the store. The caller holds a start or stop ticket, so the
    /// write cannot land after that of a later start.
    pub(crate) fn record_state(
        &self,
        sandbox: &Sandbox,
        event: Option<AuditEvent>,
    ) -> Result<(), Error> {
        let _recording = sandbox.recording.lock();
        match sandbox.state.state() {
            // It has no row.
            SandboxState::Removed => Ok(()),
            state => self
                .store
                .set_sandbox_state(&sandbox.record.id, &self.owner, state, event),
        }
    }
}
