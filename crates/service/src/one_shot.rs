//! Runs in one-shot instances, refills their pools within quota, and removes them after the answer has gone.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::Instant;

use parking_lot::Mutex;
use shutfast_api::{Error, Outcome, RunResult};
use shutfast_backends::{Backends, capabilities_of};
use shutfast_runtime::{Instance, Observer, PoolKey, RunData, RunPlan, files_suit_a_fork, run};
use shutfast_store::Store;

use crate::handle::RunHandle;
use crate::network_audit::record_network;
use crate::profile::Profile;
use crate::sandboxes::Sandboxes;
use crate::settings::CurrentSettings;

/// Past this many of one tenant, its request waits until the oldest is gone.
const MAX_BEING_REMOVED: usize = 32;

pub(crate) struct OneShotInstances {
    /// Instances whose run has been answered, and which are still being removed, by tenant.
    /// Dropping one searches its granted folders, so that is never done under this lock.
    pub spent: Mutex<HashMap<String, VecDeque<Arc<Instance>>>>,
    pub store: Arc<Store>,
    pub settings: Arc<CurrentSettings>,
    pub sandboxes: Arc<Sandboxes>,
    pub backends: Arc<Backends>,
}

impl OneShotInstances {
    /// Pulls the image that a run has named, if need be.
    pub fn fetch_image(
        &self,
        handle: &RunHandle,
        profile: &Profile,
        plan: &RunPlan,
        image: &str,
    ) -> Result<(), Error> {
        let tenant = &handle.who.tenant;
        let key = PoolKey {
            image: Some(image.into()),
            ..PoolKey::new(tenant, plan.policy.limits, false)
        };
        // Asking an engine would take longer than a run in a pooled instance does. The store is asked each
        // time, since an image that was removed from it must be pulled again.
        if !profile.pools.has_ready(&key, |it| it.image_id.is_none()) {
            let settings = self.settings.get();
            let registries = &settings.config.tenant(tenant).registries;
            profile.fetch_image(&self.backends, tenant, &plan.policy, registries)?;
        }
        Ok(())
    }

    /// Runs in an instance of its own, which comes from the profile's pool if one is ready there.
    pub async fn run(
        &self,
        handle: &RunHandle,
        profile: &Arc<Profile>,
        mut plan: RunPlan,
        input: RunData,
        observer: &mut dyn Observer,
    ) -> Result<RunResult, Error> {
        let tenant = &handle.who.tenant;
        let with_fork = profile.has_templates()
            && plan.policy.image.is_none()
            && plan.may_fork()
            && files_suit_a_fork(&input, &plan.policy);
        let key = PoolKey {
            image: plan.policy.image.clone(),
            ..PoolKey::new(tenant, plan.policy.limits, with_fork)
        };
        let pooled = profile.take_pooled(&self.backends, &key, &plan.policy);
        plan.is_pooled = pooled.is_some();
        let instance = match pooled {
            Some(instance) => instance,
            None => profile.open_one_shot(&self.backends, &key, &plan.policy)?.0,
        };
        self.sandboxes.check_tenancy(&instance.enforcement)?;
        record_network(&self.store, &instance, tenant, "run", handle.id());

        let control = &handle.control;
        let ran = run(
            handle.id(),
            plan,
            instance.clone(),
            input,
            control,
            observer,
        )
        .await;
        let result = instance.with_changes(ran)?;

        self.refill_pool(profile, &key, &instance);
        // After an exit the guest has reaped every process. Otherwise the answer waits until all are gone.
        if result.outcome == Outcome::Exited {
            self.remove_later(tenant, instance);
        }
        Ok(result)
    }

    /// Starts to build instances for the next runs like the one that has just used `used`.
    fn refill_pool(&self, profile: &Arc<Profile>, key: &PoolKey, used: &Instance) {
        // A review starts from the workspace as it is when the run begins.
        if !capabilities_of(used.enforcement.backend).pooled || profile.policy.review {
            return;
        }
        let room = self
            .sandboxes
            .room_for_pooled(&key.tenant, Some(key))
            .unwrap_or(0);
        profile.refill(&self.backends, key, room);
    }

    /// Starts to end an instance that has no process left, without waiting until it is gone.
    fn remove_later(&self, tenant: &str, instance: Arc<Instance>) {
        instance.hang_up();
        let mut spent = self.spent.lock();
        let own = spent.entry(tenant.into()).or_default();
        let mut to_drop = take_gone(own);
        own.push_back(instance);
        if own.len() > MAX_BEING_REMOVED {
            to_drop.extend(own.pop_front());
        }
        drop(spent);
        drop(to_drop);
    }

    /// Drops spent instances and old pooled ones, and renews launchers and templates.
    pub fn expire(&self) {
        let gone: Vec<_> = self.spent.lock().values_mut().flat_map(take_gone).collect();
        drop(gone);
        let settings = self.settings.get();
        for profile in settings.all_profiles() {
            profile.pools.expire(Instant::now());
            profile.renew_residents(&self.backends, settings.config.server.template_lifetime.0);
        }
    }

    /// Returns when no pooled or spent instance is left.
    pub fn close(&self) {
        for profile in self.settings.get().all_profiles() {
            profile.close();
        }
        let spent = std::mem::take(&mut *self.spent.lock());
        drop(spent);
    }
}

fn take_gone(spent: &mut VecDeque<Arc<Instance>>) -> VecDeque<Arc<Instance>> {
    let (gone, remaining) = spent.drain(..).partition(|instance| instance.is_gone());
    *spent = remaining;
    gone
}
