//! Tenants are never parted by Landlock alone: without namespaces, each sandbox needs a uid of its own.

use std::collections::BTreeSet;

use shutfast_api::{Enforcement, Error};
use shutfast_store::Token;

use crate::Service;

impl Service {
    /// Asked before every use of a box, since a token can be made at any time.
    pub(crate) fn check_tenancy(&self, enforcement: &Enforcement) -> Result<(), Error> {
        if !enforcement.shares_its_user() {
            return Ok(());
        }
        let with_tokens = self
            .store
            .tokens()?
            .into_iter()
            .filter(Token::is_valid)
            .map(|token| token.tenant);
        let with_sandboxes = self
            .lasting()
            .into_iter()
            .map(|lasting| lasting.record.tenant.clone());
        if with_tokens
            .chain(with_sandboxes)
            .collect::<BTreeSet<_>>()
            .len()
            <= 1
        {
            return Ok(());
        }
        Err(Error::unavailable(
            "this server has several tenants, and the `landlock` back end cannot give each its own uid here",
            "allow user namespaces (`shutfast doctor` says how), start the server as root with no writable \
             grant, or run one server for each tenant, each as its own user",
        ))
    }
}
