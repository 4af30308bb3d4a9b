//! Measures the grants of a container, whose processes the host may be unable to see.

use std::io;

use shutfast_launcher::ResolvedGrants;
use shutfast_policy::Policy;

use super::grant_meter::{GrantMeter, PrivateUse};
use crate::check::{CheckReason, LimitStatus};
use crate::meter::Meter;

/// The meter for the grants of a container.
pub struct ContainerGrantMeter {
    grants: GrantMeter,
    inside: Option<Meter>,
}

impl ContainerGrantMeter {
    pub fn is_needed(policy: &Policy, granted: &ResolvedGrants) -> bool {
        GrantMeter::is_needed(policy, granted)
    }

    /// `guest` is the host's id for the container's first process, if the host can see its processes.
    pub fn new(
        policy: &Policy,
        granted: &ResolvedGrants,
        guest: Option<i32>,
    ) -> io::Result<Option<Self>> {
        let Some(grants) = GrantMeter::new(policy, granted)? else {
            return Ok(None);
        };
        let inside = guest.map(Meter::of_container).transpose()?;
        Ok(Some(Self { grants, inside }))
    }

    /// `workspace_bytes` is what a persistent workspace holds, if the container has one.
    pub fn check(
        &mut self,
        check_reason: CheckReason,
        workspace_bytes: Option<u64>,
    ) -> io::Result<LimitStatus> {
        let private = PrivateUse {
            bytes: workspace_bytes.unwrap_or(0),
            is_on_host: workspace_bytes.is_some(),
        };
        self.grants
            .check(self.inside.as_ref(), check_reason, private)
    }

    pub fn shared_use(&self) -> Option<u64> {
        self.grants.shared_use()
    }

    /// Returns false only if nothing but the guest is known to be running.
    pub fn may_have_workloads(&self) -> io::Result<bool> {
        self.inside.as_ref().map_or(Ok(true), Meter::has_workloads)
    }
}
