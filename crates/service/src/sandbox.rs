//! A persistent sandbox. It has one instance after another, and keeps its record and its workspace.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::{Mutex, RwLock};
use shutfast_api::{BackendName, Code, Error, HumanDuration, Time};
use shutfast_policy::{NetworkNarrowing, Policy};
use shutfast_runtime::Instance;
use shutfast_store::{ExpiryAction, SandboxExpiry, SandboxRecord, StopReason};

use crate::interpreter_table::InterpreterTable;
use crate::lifecycle::{Closable, Lifecycle};
use crate::narrowing_checks::check_enforceable;
use crate::profile::Profile;
use crate::sandbox_files::{FileState, InstanceFolders};
use crate::settings::VerifiedSettings;
use crate::shell_table::ShellTable;
use crate::usage_history::UsageHistory;
use crate::widening::{allows_all_of, with_run_rules};

pub(crate) struct Sandbox {
    pub record: SandboxRecord,
    pub state: Lifecycle<Arc<SandboxInstance>>,
    pub interpreters: InterpreterTable,
    pub files: FileState,
    /// The tokens and ports whose use is in the audit log.
    pub recorded_ports: Mutex<HashSet<(String, u16)>>,
    pub shells: ShellTable,
    /// Held while its stored row is changed, so that the writes land in order. No reader takes it.
    pub recording: Mutex<()>,
    /// Held by the thread that is removing it because it has expired.
    pub expiring: Mutex<()>,
    /// Held for the whole of a pause or a resume. It is taken before `recording`, and with no start ticket.
    pub pausing: Mutex<()>,
    /// The proxy of each of its instances reads this.
    pub network: Arc<RwLock<NetworkNarrowing>>,
    pub usage: UsageHistory,
    lifetime: Mutex<SandboxExpiry>,
    activity: Mutex<SandboxActivity>,
}

/// A sandbox's instance, with the policy that it was verified under.
pub(crate) struct SandboxInstance {
    pub instance: Arc<Instance>,
    pub policy: Policy,
    pub folders: InstanceFolders,
    /// The same, with the rules for each run that it was last used under. Its processes may rely on those.
    used_under: Mutex<Arc<Policy>>,
}

impl SandboxInstance {
    pub fn new(instance: Arc<Instance>, policy: Policy, folders: InstanceFolders) -> Self {
        Self {
            instance,
            folders,
            used_under: Mutex::new(Arc::new(policy.clone())),
            policy,
        }
    }

    /// Whether it can go on under `allowed`, which must withdraw nothing that it has had.
    pub fn can_serve(&self, allowed: &Policy) -> bool {
        let used_under = self.used_under.lock().clone();
        allows_all_of(allowed, &used_under)
    }

    /// Notes a use under `planned`. Returns false if the instance was built with other grants or limits than those.
    pub fn use_under(&self, planned: &Policy) -> bool {
        let mut used_under = self.used_under.lock();
        if **used_under == *planned {
            return true;
        }
        if with_run_rules(&self.policy, planned) != *planned {
            return false;
        }
        // A run that waited through a reload may have narrower rules than one that has already started.
        if allows_all_of(planned, &used_under) {
            *used_under = Arc::new(planned.clone());
        }
        true
    }
}

impl Closable for Arc<SandboxInstance> {
    fn close(&self) {
        self.instance.close();
    }

    fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(self, other)
    }
}

struct SandboxActivity {
    calls_in_progress: usize,
    last_call_ended: Instant,
}

/// Keeps a sandbox from counting as idle until it is dropped.
pub(crate) struct InUse<'a>(&'a Sandbox);

/// Why a sandbox's runs were cancelled. Each run's result gives the reason.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Halt {
    Stopped,
    Deleted,
    Expired,
    RolledBack,
    Paused,
}

impl Halt {
    pub fn stop_reason(self) -> StopReason {
        match self {
            Self::Stopped => StopReason::Requested,
            Self::Deleted => StopReason::Deleted,
            Self::Expired => StopReason::Expired,
            Self::RolledBack => StopReason::RolledBack,
            Self::Paused => StopReason::Paused,
        }
    }

    pub fn reason(self) -> &'static str {
        explain(self.stop_reason())
    }
}

/// The reason as a clause, for a note or an error.
pub(crate) fn explain(reason: StopReason) -> &'static str {
    match reason {
        StopReason::Requested => "the sandbox was stopped",
        StopReason::Deleted => "the sandbox was deleted",
        StopReason::Expired => "the sandbox expired",
        StopReason::Idle => "the sandbox was stopped while it was idle",
        StopReason::ProfileChanged => "its profile was changed",
        StopReason::SecretAppeared => "a secret in its granted folders had to be hidden",
        StopReason::Unhealthy => "the sandbox failed its health check",
        StopReason::StartFailed => "the sandbox could not be started",
        StopReason::RolledBack => "the sandbox was rolled back",
        StopReason::Paused => "the sandbox was paused without its processes",
        StopReason::NeverStarted => "the sandbox has not been used yet",
        StopReason::ServerStopped => "the server stopped",
        StopReason::ServerRestarted => "the server restarted",
    }
}

impl Sandbox {
    pub fn new(
        record: SandboxRecord,
        lifetime: SandboxExpiry,
        state: Lifecycle<Arc<SandboxInstance>>,
    ) -> Self {
        Self {
            record,
            state,
            interpreters: InterpreterTable::default(),
            files: FileState::default(),
            recorded_ports: Mutex::default(),
            shells: ShellTable::default(),
            recording: Mutex::new(()),
            expiring: Mutex::new(()),
            pausing: Mutex::new(()),
            network: Arc::default(),
            usage: UsageHistory::default(),
            lifetime: Mutex::new(lifetime),
            activity: Mutex::new(SandboxActivity {
                calls_in_progress: 0,
                last_call_ended: Instant::now(),
            }),
        }
    }

    /// Its profile, and the policy that holds its next run. A running instance keeps what it was built with,
    /// even if the profile has since been widened.
    pub fn policy(&self, settings: &VerifiedSettings) -> Result<(Arc<Profile>, Policy), Error> {
        let (profile, allowed) = self.allowed_policy(settings)?;
        let policy = match self.state.instance() {
            Some(current) if current.instance.is_alive() && current.can_serve(&allowed) => {
                with_run_rules(&current.policy, &allowed)
            }
            _ => allowed,
        };
        Ok((profile, policy))
    }

    /// Its profile and policy under `settings`, which may have changed its limits, or taken its profile or
    /// its image away.
    pub fn allowed_policy(
        &self,
        settings: &VerifiedSettings,
    ) -> Result<(Arc<Profile>, Policy), Error> {
        let profile = settings.profile(&self.record.tenant, Some(&self.record.profile))?;
        let policy = profile.with(profile.policy.limits.clamped(self.record.limits));
        let pinned = self.record.image.as_ref();
        let mut policy = policy.in_image(pinned.map(|image| &*image.name))?;
        let is_moved = match pinned {
            Some(image) => ![BackendName::Auto, image.backend].contains(&policy.backend),
            None => profile.has_writable_root(),
        };
        if is_moved {
            return Err(Error::new(
                Code::Conflict,
                "the sandbox's profile now has another back end or image than its files were made under",
                "create a new sandbox, or have the operator undo the change",
            ));
        }
        if let Some(image) = pinned {
            policy.backend = image.backend;
        }
        check_enforceable(&self.network.read(), &policy)?;
        Ok((profile, policy))
    }

    /// Why its last instance went, unless a result has already said so.
    pub fn loss(&self) -> Option<&'static str> {
        self.state.loss().map(explain)
    }

    pub fn lifetime(&self) -> SandboxExpiry {
        *self.lifetime.lock()
    }

    pub fn set_lifetime(&self, lifetime: SandboxExpiry) {
        *self.lifetime.lock() = lifetime;
    }

    /// Whether it is due to be removed.
    pub fn has_expired(&self) -> bool {
        let lifetime = self.lifetime();
        Time::now() >= lifetime.expires && !pauses_at_expiry(lifetime)
    }

    pub fn is_due_to_pause(&self) -> bool {
        let lifetime = self.lifetime();
        Time::now() >= lifetime.expires && pauses_at_expiry(lifetime)
    }

    /// With or without its processes.
    pub fn is_paused(&self) -> bool {
        self.lifetime().paused_with.is_some()
    }

    /// Fails if it is paused, and a use is not to resume it.
    pub fn check_usable(&self) -> Result<(), Error> {
        if self.is_paused() && !self.lifetime().resume_on_use {
            let message = "nothing ran: the sandbox is paused";
            return Err(Error::new(Code::Conflict, message, "resume it first"));
        }
        Ok(())
    }

    pub fn mark_in_use(&self) -> InUse<'_> {
        self.activity.lock().calls_in_progress += 1;
        InUse(self)
    }

    /// How long it has gone unused, or `None` while it is in use.
    pub fn unused_for(&self) -> Option<HumanDuration> {
        let activity = self.activity.lock();
        if activity.calls_in_progress > 0 {
            return None;
        }
        Some(HumanDuration(activity.last_call_ended.elapsed()))
    }

    pub fn last_used(&self) -> Time {
        let unused = self.unused_for().map_or(Duration::ZERO, |unused| unused.0);
        Time(Time::now().0 - unused.as_millis() as i64)
    }

    /// Whether it is the unexpired sandbox that this tenant knows by this name.
    pub fn has_label(&self, tenant: &str, protocol: &str, name: &str) -> bool {
        let Some(label) = &self.record.label else {
            return false;
        };
        self.record.tenant == tenant
            && label.protocol == protocol
            && label.name == name
            && !self.has_expired()
    }
}

fn pauses_at_expiry(lifetime: SandboxExpiry) -> bool {
    lifetime.paused_with.is_none() && lifetime.on_expiry != ExpiryAction::Remove
}

impl Drop for InUse<'_> {
    fn drop(&mut self) {
        let mut activity = self.0.activity.lock();
        activity.calls_in_progress -= 1;
        activity.last_call_ended = Instant::now();
    }
}
