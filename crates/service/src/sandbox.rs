//! A persistent sandbox. It has one instance after another, and keeps its record and its workspace.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use shutfast_api::{Error, HumanDuration, Time};
use shutfast_backends::{ProgramSource, capabilities_for};
use shutfast_policy::Policy;
use shutfast_runtime::Instance;
use shutfast_store::{SandboxExpiry, SandboxRecord, StopReason};

use crate::lifecycle::{Closable, Lifecycle};
use crate::profile::Profile;
use crate::settings::VerifiedSettings;
use crate::turns::Turns;

pub(crate) struct Sandbox {
    pub record: SandboxRecord,
    pub state: Lifecycle<Arc<SandboxInstance>>,
    pub interpreter: Turns,
    /// Held while its stored row is changed, so that the writes land in order. No reader takes it.
    pub recording: Mutex<()>,
    lifetime: Mutex<SandboxExpiry>,
    activity: Mutex<SandboxActivity>,
}

/// A sandbox's instance, with the policy that it was verified under.
pub(crate) struct SandboxInstance {
    pub instance: Arc<Instance>,
    pub policy: Policy,
}

impl SandboxInstance {
    /// Whether it can go on under `policy`, which may only have raised the limits that are held for each run.
    pub fn can_serve(&self, policy: &Policy) -> bool {
        let mut raised = self.policy.clone();
        // Another server holds these limits itself, and was told them at the start.
        if capabilities_for(policy).programs != ProgramSource::Server {
            raised.limits.timeout = raised.limits.timeout.max(policy.limits.timeout);
            raised.limits.output = raised.limits.output.max(policy.limits.output);
        }
        raised == *policy
    }
}

impl Closable for Arc<SandboxInstance> {
    fn close(&self) {
        self.instance.close();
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
}

impl Halt {
    pub fn stop_reason(self) -> StopReason {
        match self {
            Self::Stopped => StopReason::Requested,
            Self::Deleted => StopReason::Deleted,
            Self::Expired => StopReason::Expired,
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
            interpreter: Turns::default(),
            recording: Mutex::new(()),
            lifetime: Mutex::new(lifetime),
            activity: Mutex::new(SandboxActivity {
                calls_in_progress: 0,
                last_call_ended: Instant::now(),
            }),
        }
    }

    /// Its profile and policy under `settings`, which may have lowered its limits or taken its profile away.
    pub fn policy(&self, settings: &VerifiedSettings) -> Result<(Arc<Profile>, Policy), Error> {
        let profile = settings.profile(&self.record.tenant, Some(&self.record.profile))?;
        let policy = profile.with(profile.policy.limits.clamped(self.record.limits));
        Ok((profile, policy))
    }

    /// Why its last instance went, unless a result has already said so.
    pub fn loss(&self) -> Option<&'static str> {
        self.state.loss().map(explain)
    }

    /// The same, for the one result that is to say so.
    pub fn take_loss(&self) -> Option<&'static str> {
        self.state.take_loss().map(explain)
    }

    pub fn lifetime(&self) -> SandboxExpiry {
        *self.lifetime.lock()
    }

    pub fn set_lifetime(&self, lifetime: SandboxExpiry) {
        *self.lifetime.lock() = lifetime;
    }

    pub fn has_expired(&self) -> bool {
        Time::now() >= self.lifetime().expires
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

impl Drop for InUse<'_> {
    fn drop(&mut self) {
        let mut activity = self.0.activity.lock();
        activity.calls_in_progress -= 1;
        activity.last_call_ended = Instant::now();
    }
}
