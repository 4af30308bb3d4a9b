//! Copies of a workspace. They are packed and unpacked inside a sandbox; to the host they are only bytes.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::sync::Arc;

use shutfast_api::text::quoted;
use shutfast_api::{Code, Error, Time};
use shutfast_policy::Policy;
use shutfast_protocol::{CHUNK, FileOp};
use shutfast_runtime::call;
use shutfast_runtime::call::Source;
use shutfast_runtime::instance::Instance;
use shutfast_store::{Snapshot, Token, new_id};

use crate::state::failed;
use crate::{Service, not_found, quota};

impl Service {
    pub fn create_snapshot(&self, who: &Token, sandbox: &str) -> Result<Snapshot, Error> {
        let most = self.settings().config.tenant(&who.tenant).snapshots.0;
        let full = || quota::exceeded(most.into(), "snapshots", "delete one");
        let (lasting, id) = (self.find(who, sandbox)?, new_id("snap")?);
        if self.snapshots(who)?.len() >= most as usize {
            return Err(full());
        }
        // A larger one could not be restored under the same limit.
        let most_bytes = lasting.policy(&self.settings())?.1.limits.disk.0;
        let path = self.state.snapshot(&id);
        let unwritable = failed("write the snapshot");
        let take = || {
            let (mut file, mut bytes) = (File::create_new(&path).map_err(&unwritable)?, 0);
            self.call(
                who,
                sandbox,
                FileOp::Pack(".".into()),
                Source::Nothing,
                &mut |chunk| {
                    bytes += chunk.len() as u64;
                    if bytes > most_bytes {
                        let remedy =
                            "delete files, above all sparse ones, which a snapshot stores in full";
                        return Err(Error::new(
                            Code::TooLarge,
                            "the snapshot would be over the disk limit",
                            remedy,
                        ));
                    }
                    file.write_all(&chunk).map_err(&unwritable)
                },
            )?;
            file.sync_all()
                .and_then(|()| File::open(path.parent().unwrap_or(&path))?.sync_all())
                .map_err(&unwritable)?;
            let snapshot = Snapshot {
                id,
                sandbox: sandbox.into(),
                size: bytes,
                created_at: Time::now(),
            };
            self.store
                .add_snapshot(&snapshot, most, who.actor())?
                .then_some(snapshot)
                .ok_or_else(full)
        };
        // One that cannot be removed now is removed at the next start.
        take().inspect_err(|_| drop(fs::remove_file(&path)))
    }

    pub fn snapshots(&self, who: &Token) -> Result<Vec<Snapshot>, Error> {
        self.store.snapshots(&who.tenant)
    }

    pub fn delete_snapshot(&self, who: &Token, id: &str) -> Result<(), Error> {
        if !self.store.remove_snapshot(id, who.actor())? {
            return Err(not_found("snapshot"));
        }
        fs::remove_file(self.state.snapshot(id)).map_err(failed("remove the snapshot"))
    }

    pub(crate) fn open_snapshot(&self, who: &Token, id: &str) -> Result<File, Error> {
        let snapshot = self
            .store
            .snapshot(id, &who.tenant)?
            .ok_or_else(|| not_found("snapshot"))?;
        File::open(self.state.snapshot(&snapshot.id)).map_err(failed("read the snapshot"))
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

pub(crate) fn restore(sandbox: &Arc<Instance>, archive: File) -> Result<(), Error> {
    let mut next = || {
        let mut chunk = Vec::with_capacity(CHUNK);
        (&archive)
            .take(CHUNK as u64)
            .read_to_end(&mut chunk)
            .map_err(failed("read the snapshot"))?;
        Ok(Some(chunk).filter(|chunk| !chunk.is_empty()))
    };
    call::perform(
        sandbox,
        FileOp::Unpack(".".into()),
        Source::Chunks(&mut next),
        &mut |_| Ok(()),
    )
}
