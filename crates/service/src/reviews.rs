//! A tenant's changes to a workspace under review.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::json;
use shutfast_api::{Changes, Code, Error};
use shutfast_changes::{ChangeSet, DiffStyle};
use shutfast_store::Token;
use utoipa::ToSchema;

use crate::errors::not_found;
use crate::sandbox::Sandbox;
use crate::sandboxes::Sandboxes;

pub struct Reviews {
    pub(crate) sandboxes: Arc<Sandboxes>,
    /// The server is private, so its one tenant owns the folders, and every set that its user has.
    pub(crate) serves_operator: bool,
}

#[derive(Default, Serialize, ToSchema)]
pub struct ChangesDiff {
    /// For `git apply`. Comments at its top name each change that the format cannot hold.
    pub patch: String,
    pub changes: Changes,
}

#[derive(Default, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct ApplyRequest {
    /// Apply nothing unless the changes still have this digest.
    pub digest: Option<String>,
}

impl Reviews {
    pub fn changes(&self, who: &Token, id: &str) -> Result<Changes, Error> {
        let _permit = self.sandboxes.quotas.begin_work(who)?;
        let set = self.open(who, id)?;
        set.map_or_else(|| Ok(Changes::default()), ChangeSet::changes)
    }

    pub fn diff(&self, who: &Token, id: &str) -> Result<ChangesDiff, Error> {
        let _permit = self.sandboxes.quotas.begin_work(who)?;
        let Some(set) = self.open(who, id)? else {
            return Ok(ChangesDiff::default());
        };
        let (patch, changes) = set.diff(DiffStyle::Patch)?;
        Ok(ChangesDiff { patch, changes })
    }

    pub fn apply(&self, who: &Token, id: &str, request: ApplyRequest) -> Result<Changes, Error> {
        let set = self.open(who, id)?;
        if !self.serves_operator {
            let details = json!({ "changes": id });
            self.sandboxes
                .store
                .record("changes_refused", who.actor(), &details)?;
            return Err(Error::new(
                Code::Denied,
                "nothing was applied: only the server's operator may apply changes to its folders",
                format!(
                    "ask the operator to run `shutfast changes diff {id}` and `apply` on the server's host"
                ),
            ));
        }
        let Some(set) = set else {
            return Ok(Changes::default());
        };
        let _permit = self.sandboxes.quotas.begin_work(who)?;
        set.apply(request.digest.as_deref(), |changes| {
            let details = json!({ "changes": id, "digest": changes.digest });
            self.sandboxes
                .store
                .record("changes_applied", who.actor(), &details)
        })
    }

    /// A sandbox that is working on the changes is stopped. Its next use starts from the host's folder.
    pub fn discard(&self, who: &Token, id: &str) -> Result<(), Error> {
        // The set must not be open while its sandbox stops.
        if self.open(who, id)?.is_none() {
            return Ok(());
        }
        let details = json!({ "changes": id });
        self.sandboxes
            .store
            .record("changes_discarded", who.actor(), &details)?;
        if let Some(sandbox) = self.sandbox_of(who, id) {
            self.sandboxes.stop(who, &sandbox.record.id)?;
        }
        ChangeSet::open(id)?.map_or(Ok(()), ChangeSet::discard)
    }

    /// `None` if the id is that of a stopped sandbox with no changes. Another tenant's set is not found.
    fn open(&self, who: &Token, id: &str) -> Result<Option<ChangeSet>, Error> {
        match ChangeSet::open(id)? {
            Some(set) if self.serves_operator || set.tenant() == Some(&who.tenant) => Ok(Some(set)),
            None if self.sandbox_of(who, id).is_some() => Ok(None),
            _ => Err(not_found("set of changes")),
        }
    }

    fn sandbox_of(&self, who: &Token, id: &str) -> Option<Arc<Sandbox>> {
        let is_its = |sandbox: &Sandbox| {
            sandbox.record.tenant == who.tenant && ChangeSet::id_for(&sandbox.record.id) == id
        };
        self.sandboxes.matching(is_its).pop()
    }
}
