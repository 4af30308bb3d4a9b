//! Copies of a workspace. They are packed and unpacked inside a sandbox; to the host they are only bytes.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::Path;
use std::sync::Arc;

use shutfast_api::text::quoted;
use shutfast_api::{Code, Error, Time};
use shutfast_policy::Policy;
use shutfast_protocol::{CHUNK, FileOp};
use shutfast_runtime::Instance;
use shutfast_runtime::call::{self, Sink, Source};
use shutfast_store::{Snapshot, Store, Token, new_id};

use crate::errors::{disk_error, not_found};
use crate::quota;
use crate::sandbox::Sandbox;
use crate::settings::CurrentSettings;
use crate::state_folder::StateFolder;

/// The snapshots of all tenants.
pub struct Snapshots {
    pub(crate) store: Arc<Store>,
    pub(crate) settings: Arc<CurrentSettings>,
    pub(crate) folder: Arc<StateFolder>,
}

impl Snapshots {
    /// `pack` sends an archive of the sandbox's workspace to the sink that it is given.
    pub(crate) fn create(
        &self,
        who: &Token,
        sandbox: &Sandbox,
        pack: impl FnOnce(Sink) -> Result<(), Error>,
    ) -> Result<Snapshot, Error> {
        let settings = self.settings.get();
        let quota = settings.config.tenant(&who.tenant).snapshots.0;
        // The store checks this too, but only after the work of packing.
        if self.list(who)?.len() >= quota as usize {
            return Err(over_quota(quota));
        }
        // A snapshot that is larger than the disk limit could not be restored under it.
        let (_, policy) = sandbox.policy(&settings)?;
        let id = new_id("snap")?;
        let path = self.folder.snapshot(&id);
        let created = write_archive(&path, policy.limits.disk.0, pack).and_then(|size| {
            let snapshot = Snapshot {
                id,
                sandbox: sandbox.record.id.clone(),
                size,
                created_at: Time::now(),
            };
            if !self.store.add_snapshot(&snapshot, quota, who.actor())? {
                return Err(over_quota(quota));
            }
            Ok(snapshot)
        });
        if created.is_err() {
            discard_archive(&path);
        }
        created
    }

    pub fn list(&self, who: &Token) -> Result<Vec<Snapshot>, Error> {
        self.store.snapshots(&who.tenant)
    }

    pub fn delete(&self, who: &Token, id: &str) -> Result<(), Error> {
        if !self.store.remove_snapshot(id, who.actor())? {
            return Err(not_found("snapshot"));
        }
        fs::remove_file(self.folder.snapshot(id)).map_err(disk_error("remove the snapshot"))
    }

    /// Opens the archive of one of the tenant's snapshots.
    pub(crate) fn open(&self, who: &Token, id: &str) -> Result<File, Error> {
        let snapshot = self
            .store
            .snapshot(id, &who.tenant)?
            .ok_or_else(|| not_found("snapshot"))?;
        File::open(self.folder.snapshot(&snapshot.id)).map_err(disk_error("read the snapshot"))
    }
}

fn over_quota(quota: u32) -> Error {
    quota::exceeded(quota.into(), "snapshots", "delete one")
}

/// Returns the archive's size, once it is on the disk.
fn write_archive(
    path: &Path,
    max_bytes: u64,
    pack: impl FnOnce(Sink) -> Result<(), Error>,
) -> Result<u64, Error> {
    let cannot_write = disk_error("write the snapshot");
    let mut file = File::create_new(path).map_err(&cannot_write)?;
    let mut size = 0;
    pack(&mut |chunk| {
        size += chunk.len() as u64;
        if size > max_bytes {
            return Err(Error::new(
                Code::TooLarge,
                "the snapshot would be over the disk limit",
                "delete files, above all sparse ones, which a snapshot stores in full",
            ));
        }
        file.write_all(&chunk).map_err(&cannot_write)
    })?;
    file.sync_all().map_err(&cannot_write)?;
    let folder = File::open(path.parent().unwrap_or(path)).map_err(&cannot_write)?;
    folder.sync_all().map_err(&cannot_write)?;
    Ok(size)
}

/// An archive that cannot be removed now is removed at the server's next start.
fn discard_archive(path: &Path) {
    if let Err(error) = fs::remove_file(path)
        && error.kind() != io::ErrorKind::NotFound
    {
        tracing::warn!("could not remove {}: {error}", path.display());
    }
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

/// Unpacks the archive into the workspace of a new instance.
pub(crate) fn restore(instance: &Arc<Instance>, archive: &File) -> Result<(), Error> {
    let mut next_chunk = || {
        let mut chunk = Vec::with_capacity(CHUNK);
        archive
            .take(CHUNK as u64)
            .read_to_end(&mut chunk)
            .map_err(disk_error("read the snapshot"))?;
        Ok(Some(chunk).filter(|chunk| !chunk.is_empty()))
    };
    call::perform(
        instance,
        FileOp::Unpack(".".into()),
        Source::Chunks(&mut next_chunk),
        &mut |_| Ok(()),
    )
}
