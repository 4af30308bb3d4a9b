//! Gives a sandbox the files of a snapshot again.
//!
//! One write to the store moves it to new folders, which its next start fills. The caller waits only for that write:
//! closing the old instance flushes a whole disk, and removing the old folders costs as much as they hold.

use std::sync::{Arc, mpsc};
use std::thread;

use shutfast_api::{Code, Error};
use shutfast_store::{SandboxOrigin, SandboxState, SnapshotFiles, Token};

use crate::errors::{log_if_failed, not_found};
use crate::parts::PartLease;
use crate::sandbox::{Halt, Sandbox};
use crate::sandboxes::{SandboxInfo, Sandboxes};
use crate::snapshots::{check_restorable, other_image};

struct Rollback {
    who: Token,
    sandbox: Arc<Sandbox>,
    snapshot: String,
    base: SnapshotFiles,
    lease: PartLease,
}

impl Sandboxes {
    /// Ends the sandbox's runs and processes. Its next use starts it again.
    pub fn roll_back(
        self: &Arc<Self>,
        who: &Token,
        id: &str,
        snapshot: &str,
    ) -> Result<SandboxInfo, Error> {
        let sandbox = self.find(who, id)?;
        let _permit = self.quotas.begin_file_call(who)?;
        let mut lease = self.parts.lease();
        let mut base = self.snapshots.open(who, snapshot, &mut lease)?;
        let (profile, policy) = sandbox.allowed_policy(&self.settings.get())?;
        check_restorable(&base, &profile.name, &policy)?;
        let own_image = sandbox.files.get().base.image;
        match &base.image {
            None => base.image = own_image,
            Some(image) if own_image.is_some_and(|own| own.name == image.name) => {}
            Some(image) => return Err(other_image(&image.name)),
        }
        lease.add(&base);
        let rollback = Rollback {
            who: who.clone(),
            sandbox: sandbox.clone(),
            snapshot: snapshot.into(),
            base,
            lease,
        };
        let (sender, outcome) = mpsc::channel();
        let sandboxes = self.clone();
        let work = move || {
            // The caller has no reason to stop listening.
            sandboxes.replace_files(rollback, |recorded| drop(sender.send(recorded)));
        };
        let busy = || {
            let message = "the server could not start a thread, and nothing was rolled back";
            Error::new(Code::ServerBusy, message, "try again shortly")
        };
        let spawned = thread::Builder::new().name("rollback".into()).spawn(work);
        spawned.map_err(|_| busy())?;
        outcome.recv().map_err(|_| busy())??;
        Ok(self.describe_restored(&sandbox))
    }

    fn replace_files(&self, mut rollback: Rollback, answer: impl FnOnce(Result<(), Error>)) {
        let sandbox = rollback.sandbox.clone();
        let mut last_save = sandbox.files.last_save.lock();
        let _removing = sandbox.files.removing.lock();
        let earlier = sandbox.files.get();
        // These layers are mounted until the instance is closed.
        rollback.lease.add(&earlier.base);
        let stop = self.halt(&sandbox, Halt::RolledBack);
        stop.hang_up_after_cancelled_runs();
        let recorded = self.record_rollback(&rollback, earlier.generation + 1);
        let is_recorded = recorded.is_ok();
        *last_save = None;
        drop(last_save);
        answer(recorded);
        self.finish_stops(vec![stop]);
        if is_recorded {
            let folders = self
                .folder
                .of_sandbox(&sandbox.record.id, earlier.generation);
            log_if_failed(folders.remove());
        }
    }

    fn record_rollback(&self, rollback: &Rollback, generation: u64) -> Result<(), Error> {
        let Rollback { who, sandbox, .. } = rollback;
        let _recording = sandbox.recording.lock();
        if sandbox.state.state() == SandboxState::Removed {
            return Err(not_found("sandbox"));
        }
        let files = SandboxOrigin {
            generation,
            base: rollback.base.clone(),
        };
        let id = &sandbox.record.id;
        self.store
            .roll_back_sandbox(id, &self.owner, &files, &rollback.snapshot, who.actor())?;
        sandbox.files.set(files);
        sandbox.shells.states.clear();
        Ok(())
    }
}
