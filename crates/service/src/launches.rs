//! What every launch of a profile's instances passes through.

use std::sync::Arc;
use std::time::Instant;

use parking_lot::Mutex;
use shutfast_api::{Code, Error};
use shutfast_policy::Policy;
use shutfast_protocol::Lifetime;
use shutfast_runtime::Instance;

use crate::descriptors::{DescriptorShares, check_some_are_free};

pub(crate) struct ProfileLaunches {
    /// Absent on a private server, whose one tenant may use every descriptor.
    shares: Option<Arc<DescriptorShares>>,
    last: Mutex<LastLaunch>,
}

#[derive(Clone, Copy)]
pub(crate) struct LastLaunch {
    pub ended: Instant,
    pub succeeded: bool,
    /// A trial has the profile's own limits, so no request can have made it fail.
    pub was_trial: bool,
}

impl ProfileLaunches {
    /// For a profile that has just been verified.
    pub fn new(shares: Option<Arc<DescriptorShares>>) -> Self {
        let last = LastLaunch {
            ended: Instant::now(),
            succeeded: true,
            was_trial: true,
        };
        Self {
            shares,
            last: Mutex::new(last),
        }
    }

    pub fn last(&self) -> LastLaunch {
        *self.last.lock()
    }

    pub fn for_tenant(
        &self,
        tenant: &str,
        policy: &Policy,
        lifetime: Lifetime,
        launch: impl FnOnce() -> Result<Arc<Instance>, Error>,
    ) -> Result<Arc<Instance>, Error> {
        let launch = || self.note(launch(), false);
        match &self.shares {
            Some(shares) => shares.launch(tenant, policy, lifetime, launch),
            None => launch(),
        }
    }

    /// Notes how a launch went, and gives a lack of descriptors as the cause, whichever step met it.
    pub fn note(
        &self,
        launched: Result<Arc<Instance>, Error>,
        was_trial: bool,
    ) -> Result<Arc<Instance>, Error> {
        *self.last.lock() = LastLaunch {
            ended: Instant::now(),
            succeeded: launched.is_ok(),
            was_trial,
        };
        if launched
            .as_ref()
            .is_err_and(|error| error.code == Code::IsolationUnavailable)
        {
            check_some_are_free()?;
        }
        launched
    }
}
