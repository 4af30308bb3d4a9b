//! Tenants are never separated by Landlock alone: without namespaces, each sandbox needs a uid of its own.

use std::collections::BTreeSet;

use shutfast_api::{Enforcement, Error};
use shutfast_policy::Role;

use crate::sandboxes::Sandboxes;

impl Sandboxes {
    /// Checks every profile of the settings in force.
    pub(crate) fn check_tenancy_of_profiles(&self) -> Result<(), Error> {
        for profile in self.settings.get().all_profiles() {
            self.check_tenancy(&profile.info.enforcement)?;
        }
        Ok(())
    }

    /// This is checked before every use of an instance, since a token can be made at any time.
    pub(crate) fn check_tenancy(&self, enforcement: &Enforcement) -> Result<(), Error> {
        if !enforcement.shares_its_user() {
            return Ok(());
        }
        let mut tenants: BTreeSet<_> = self
            .store
            .tokens()?
            .into_iter()
            .filter(|token| token.is_valid() && token.role != Role::Audit)
            .map(|token| token.tenant)
            .collect();
        tenants.extend(
            self.all()
                .iter()
                .map(|sandbox| sandbox.record.tenant.clone()),
        );
        if tenants.len() <= 1 {
            return Ok(());
        }
        Err(Error::unavailable(
            "this server has several tenants, and the `landlock` back end cannot give each its own uid here",
            "allow user namespaces (`shutfast doctor` says how), start the server as root with no writable \
             grant, or run one server for each tenant, each as its own user",
        ))
    }
}
