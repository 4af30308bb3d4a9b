//! Finds, lists and deletes snapshots. `saving.rs` takes them, and `restoring.rs` gives their files to a sandbox.

use std::sync::Arc;

use shutfast_api::text::quoted;
use shutfast_api::{Code, Error, Size};
use shutfast_policy::Policy;
use shutfast_store::{Snapshot, SnapshotFiles, Store, Token};

use crate::errors::{log_if_failed, not_found};
use crate::parts::{PartLease, Parts};

/// The snapshots of all tenants.
pub struct Snapshots {
    pub(crate) store: Arc<Store>,
    pub(crate) parts: Arc<Parts>,
}

impl Snapshots {
    pub fn list(&self, who: &Token) -> Result<Vec<Snapshot>, Error> {
        self.store.snapshots(&who.tenant)
    }

    /// Its files go too, apart from those that a sandbox or another snapshot shares.
    pub fn delete(&self, who: &Token, id: &str) -> Result<(), Error> {
        if !self.store.remove_snapshot(id, who.actor())? {
            return Err(not_found("snapshot"));
        }
        self.parts.note_released();
        log_if_failed(self.parts.collect());
        Ok(())
    }

    /// The files of one of the tenant's snapshots, which `lease` then keeps.
    pub(crate) fn open(
        &self,
        who: &Token,
        id: &str,
        lease: &mut PartLease,
    ) -> Result<SnapshotFiles, Error> {
        let find = || {
            let found = self.store.snapshot(id, &who.tenant)?;
            found.ok_or_else(|| not_found("snapshot"))
        };
        let files = find()?.files;
        if lease.add(&files) {
            return Ok(files);
        }
        // It may have been deleted just now.
        find()?;
        Err(missing_files())
    }
}

pub(crate) fn missing_files() -> Error {
    Error::new(
        Code::Internal,
        "some files of the snapshot are missing from the state folder",
        "the operator must restore the whole folder from a backup",
    )
}

/// Fails unless a sandbox with this policy can be given these files.
pub(crate) fn check_restorable(
    files: &SnapshotFiles,
    profile: &str,
    policy: &Policy,
) -> Result<(), Error> {
    check_own_workspace(profile, policy)?;
    let limit = policy.limits.disk;
    if files.size() <= limit.0 {
        return Ok(());
    }
    let size = Size(files.size());
    Err(Error::new(
        Code::TooLarge,
        format!("the snapshot holds {size}, which is over the sandbox's disk limit of {limit}"),
        "restore it in a sandbox with a higher `disk` limit",
    ))
}

/// Restoring into a host folder would overwrite its owner's files, and those of every sandbox that shares it.
pub(crate) fn check_own_workspace(profile: &str, policy: &Policy) -> Result<(), Error> {
    if policy.workspace.is_none() {
        return Ok(());
    }
    Err(Error::invalid(
        format!(
            "the workspace of the profile {} is a host folder, which the snapshot would overwrite",
            quoted(profile)
        ),
        "name a `profile` that has no `filesystem.workspace`, to get a separate copy",
    ))
}

/// The error for a snapshot that holds changes to another root than the sandbox's.
pub(crate) fn other_image(name: &str) -> Error {
    Error::invalid(
        format!(
            "the snapshot holds changes to the image {}, which is not the sandbox's",
            quoted(name)
        ),
        "create a sandbox from the snapshot, and name no `image`",
    )
}
