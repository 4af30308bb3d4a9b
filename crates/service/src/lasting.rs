//! A sandbox that outlives its runs. Its box comes and goes; its record and workspace stay.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use shutfast_api::{Error, HumanDuration, Time};
use shutfast_backends::capabilities_for;
use shutfast_policy::Policy;
use shutfast_runtime::instance::Instance;
use shutfast_store::{Lifetime, SandboxRecord};

use crate::profiles::Profile;
use crate::settings::Settings;
use crate::turns::Turns;

pub(crate) struct Sandbox {
    pub record: SandboxRecord,
    pub lifetime: Mutex<Lifetime>,
    /// Held while the box is checked, built or stopped.
    pub state: Mutex<State>,
    pub interpreter: Turns,
    /// How many calls are using it, and when the last one ended.
    activity: Mutex<(usize, Instant)>,
}

#[derive(Default)]
pub(crate) struct State {
    /// With the policy that it was proved under.
    pub running: Option<(Arc<Instance>, Policy)>,
    /// Why the last box went, until a result has said so.
    pub loss: Option<&'static str>,
    pub removed: bool,
}

/// Why a sandbox's runs are being ended.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Halt {
    Stopped,
    Deleted,
    Expired,
}

impl Halt {
    pub fn reason(self) -> &'static str {
        match self {
            Self::Stopped => "the sandbox was stopped",
            Self::Deleted => "the sandbox was deleted",
            Self::Expired => "the sandbox expired",
        }
    }
}

pub(crate) struct InUse<'a>(&'a Sandbox);

impl Sandbox {
    pub fn new(record: SandboxRecord, lifetime: Lifetime) -> Self {
        Self {
            record,
            lifetime: lifetime.into(),
            state: Mutex::default(),
            interpreter: Turns::default(),
            activity: Mutex::new((0, Instant::now())),
        }
    }

    pub fn restored(record: SandboxRecord, lifetime: Lifetime) -> Self {
        Self {
            state: Mutex::new(State {
                loss: Some("the server restarted"),
                ..State::default()
            }),
            ..Self::new(record, lifetime)
        }
    }

    /// Under today's config, which may have lowered its limits or taken its profile away.
    pub fn policy(&self, settings: &Settings) -> Result<(Arc<Profile>, Policy), Error> {
        let profile = settings.profile(&self.record.tenant, Some(&self.record.profile))?;
        let policy = profile.with(profile.policy.limits.clamped(self.record.limits));
        Ok((profile, policy))
    }

    pub fn stop(&self, cause: &'static str) -> Option<Arc<Instance>> {
        self.state.lock().stop(cause)
    }

    pub fn stop_if_outdated(&self, settings: &Settings) {
        let mut state = self.state.lock();
        let current = self.policy(settings);
        if state
            .running
            .as_ref()
            .is_some_and(|(_, proved)| !current.is_ok_and(|(_, policy)| policy == *proved))
        {
            state
                .stop("its profile was changed")
                .inspect(|sandbox| sandbox.close());
        }
    }

    pub fn loss(&self) -> Option<&'static str> {
        self.state.lock().loss
    }

    pub fn take_loss(&self) -> Option<&'static str> {
        self.state.lock().loss.take()
    }

    pub fn mark_in_use(&self) -> InUse<'_> {
        self.activity.lock().0 += 1;
        InUse(self)
    }

    pub fn has_expired(&self) -> bool {
        Time::now() >= self.lifetime.lock().expires
    }

    /// Says whether it did. A box that holds the only copy of its workspace is left running.
    pub fn stop_if_idle(&self) -> bool {
        // Whoever holds the lock is using it. Whoever comes later waits, and then rebuilds it.
        let Some(mut state) = self.state.try_lock() else {
            return false;
        };
        let idle = self.lifetime.lock().idle;
        let keeps_files = state
            .running
            .as_ref()
            .is_some_and(|(_, policy)| capabilities_for(policy).is_local);
        if !keeps_files || self.unused_for() < idle {
            return false;
        }
        if let Some(sandbox) = state.stop("the sandbox was stopped while it was idle") {
            sandbox.close();
        }
        true
    }

    pub fn unused_for(&self) -> HumanDuration {
        let (users, last_used) = *self.activity.lock();
        HumanDuration(if users == 0 {
            last_used.elapsed()
        } else {
            Duration::ZERO
        })
    }

    /// Whether it is the live sandbox that this tenant knows by this name.
    pub fn answers_to(&self, tenant: &str, protocol: &str, name: &str) -> bool {
        self.record.tenant == tenant
            && self
                .record
                .label
                .as_ref()
                .is_some_and(|label| label.protocol == protocol && label.name == name)
            && !self.has_expired()
    }
}

impl State {
    /// Starts to end the box. Closing what is returned waits for that.
    pub fn stop(&mut self, cause: &'static str) -> Option<Arc<Instance>> {
        let (sandbox, _) = self.running.take()?;
        sandbox.hang_up();
        self.loss = Some(cause);
        Some(sandbox)
    }
}

impl Drop for InUse<'_> {
    fn drop(&mut self) {
        let mut activity = self.0.activity.lock();
        *activity = (activity.0 - 1, Instant::now());
    }
}
