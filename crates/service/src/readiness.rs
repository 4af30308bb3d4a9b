//! Whether the server can do work now. The answer needs no token, so it names no path or profile.

use std::time::Duration;

use shutfast_api::Error;
use shutfast_backends::capabilities_for;

use crate::descriptors::check_some_are_free;
use crate::profile::Profile;
use crate::service::Service;

/// How long a failed trial stands before the next is made.
const RETRY_DELAY: Duration = Duration::from_secs(1);
/// How long a launch shows that a profile works, where a trial takes only milliseconds.
const MAX_EVIDENCE_AGE: Duration = Duration::from_secs(30);

impl Service {
    /// Fails, with the cause, if the server would refuse a run to a tenant that has nothing in use.
    pub fn check_ready(&self) -> Result<(), Error> {
        self.quotas.check_open()?;
        check_some_are_free()?;
        let settings = self.settings.get();
        if let Some(shares) = &settings.descriptor_shares {
            shares.check_room()?;
        }
        self.sandboxes.check_tenancy_of_profiles()?;
        self.store.check_writable()?;
        self.folder.check_room()?;
        // One broken profile must not take the server away from the tenants of the others.
        if settings
            .all_profiles()
            .any(|profile| self.can_launch(profile))
        {
            return Ok(());
        }
        Err(Error::unavailable(
            "no profile's sandboxes can be started",
            "the operator's log has the cause",
        ))
    }

    fn can_launch(&self, profile: &Profile) -> bool {
        let last = profile.launches.last();
        let age = last.ended.elapsed();
        let still_stands = if last.succeeded {
            age < MAX_EVIDENCE_AGE || !capabilities_for(&profile.policy).uses_host_programs()
        } else {
            last.was_trial && age < RETRY_DELAY
        };
        if still_stands {
            return last.succeeded;
        }
        let tried = profile.open_trial(&self.sandboxes.backends);
        if let Err(error) = &tried {
            tracing::error!(
                profile = profile.name,
                "a trial sandbox failed: {}",
                error.reason()
            );
        }
        tried.is_ok()
    }
}
