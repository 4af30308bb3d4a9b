//! Makes new sandboxes that have another's files. Each is only a row until its first use starts it.

use std::sync::Arc;
use std::time::Duration;

use serde_json::json;
use shutfast_api::{Error, HumanDuration, Time};
use shutfast_store::{
    Label, SandboxExpiry, SandboxOrigin, SandboxRecord, SandboxState, StopReason, StoredSandbox,
    Token, new_id,
};

use crate::lifecycle::Lifecycle;
use crate::sandbox::Sandbox;
use crate::sandboxes::{SandboxInfo, Sandboxes};
use crate::snapshots::check_own_workspace;

const MAX_FORKS: u32 = 1000;

impl Sandboxes {
    /// Makes all of the forks, or none.
    pub fn fork(&self, who: &Token, id: &str, count: u32) -> Result<Vec<SandboxInfo>, Error> {
        self.fork_with(who, id, count, |_| {})
    }

    /// The same for a compatibility protocol. Each fork lives for `ttl`, and has this label, under a name of its own.
    pub fn fork_session(
        &self,
        who: &Token,
        id: &str,
        count: u32,
        ttl: HumanDuration,
        label: &Label,
    ) -> Result<Vec<SandboxInfo>, Error> {
        let ttl = ttl.min(self.max_ttl());
        self.fork_with(who, id, count, |fork| {
            fork.record.label = Some(Label {
                name: fork.record.id.clone(),
                ..label.clone()
            });
            fork.set_lifetime(SandboxExpiry {
                expires: fork.record.created.plus(ttl),
                ..fork.lifetime()
            });
        })
    }

    fn fork_with(
        &self,
        who: &Token,
        id: &str,
        count: u32,
        adjust: impl Fn(&mut Sandbox),
    ) -> Result<Vec<SandboxInfo>, Error> {
        let original = self.find(who, id)?;
        if !(1..=MAX_FORKS).contains(&count) {
            return Err(Error::invalid(
                format!("a `count` of {count} is out of range"),
                format!("ask for 1 to {MAX_FORKS} forks"),
            ));
        }
        let settings = self.settings.get();
        let (profile, policy) = original.allowed_policy(&settings)?;
        check_own_workspace(&profile.name, &policy)?;
        let max_ttl = settings.config.server.sandbox_ttl;
        let forks = (0..count).map(|_| new_fork(&original, max_ttl, &adjust));
        let forks = forks.collect::<Result<Vec<_>, _>>()?;
        let tickets: Vec<_> = forks.iter().map(|fork| fork.state.first_start()).collect();
        let quota = settings.config.tenant(&who.tenant).sandboxes.0;
        if let Err(error) = self.add_forks(who, &original, &forks, quota) {
            let mut by_id = self.lock();
            for fork in &forks {
                by_id.remove(&fork.record.id);
            }
            return Err(error);
        }
        for ticket in tickets {
            ticket.put_off();
        }
        let described = forks.iter().map(|fork| self.describe_restored(fork));
        Ok(described.collect())
    }

    fn add_forks(
        &self,
        who: &Token,
        original: &Sandbox,
        forks: &[Arc<Sandbox>],
        quota: u32,
    ) -> Result<(), Error> {
        for fork in forks {
            self.reserve(fork, quota)?;
        }
        self.make_room_for_persistent(&who.tenant);
        let mut lease = self.parts.lease();
        let files = SandboxOrigin {
            generation: 0,
            base: self.save_files(who, original, &mut lease)?,
        };
        let mut rows = Vec::new();
        for fork in forks {
            fork.files.set(files.clone());
            // The time that the copy took does not come out of its life.
            let mut lifetime = fork.lifetime();
            lifetime.expires.0 += Time::now().0 - fork.record.created.0;
            fork.set_lifetime(lifetime);
            let record = fork.record.clone();
            let details = json!({
                "sandbox": record.id,
                "profile": record.profile,
                "image": record.image.as_ref().map(|image| &image.name),
                "forked_from": original.record.id,
            });
            let stored = StoredSandbox {
                record,
                lifetime,
                state: SandboxState::Stopped(StopReason::NeverStarted),
                files: files.clone(),
                network: fork.network.read().clone(),
                owner: Some(self.owner.clone()),
            };
            rows.push((stored, details));
        }
        self.store.add_sandboxes(&rows, who.actor())?;
        // Whoever holds the lock is about to replace what it guards.
        if let Some(mut last_save) = original.files.last_save.try_lock()
            && let Some(last) = last_save.as_mut().filter(|last| last.files == files.base)
        {
            last.lease = Some(lease);
        }
        Ok(())
    }
}

/// It has the original's profile, limits, network and image, and as long a life, counted from now.
fn new_fork(
    original: &Sandbox,
    max_ttl: HumanDuration,
    adjust: impl Fn(&mut Sandbox),
) -> Result<Arc<Sandbox>, Error> {
    let now = Time::now();
    let lifetime = original.lifetime();
    let ttl = lifetime.expires.0 - original.record.created.0;
    let ttl = HumanDuration(Duration::from_millis(ttl.max(0) as u64));
    let lifetime = SandboxExpiry {
        expires: now.plus(ttl).min(now.plus(max_ttl)),
        paused_with: None,
        ..lifetime
    };
    let record = SandboxRecord {
        id: new_id("sbx")?,
        created: now,
        label: None,
        ..original.record.clone()
    };
    let mut fork = Sandbox::new(record, lifetime, Lifecycle::starting());
    *fork.network.write() = original.network.read().clone();
    adjust(&mut fork);
    Ok(Arc::new(fork))
}
