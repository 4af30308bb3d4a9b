//! Looks after one-shot instances: refills their pools within quota, and removes them after the answer has gone.

use std::sync::Arc;
use std::time::Instant;

use shutfast_backends::capabilities_of;
use shutfast_runtime::{Instance, PoolKey};

use crate::profiles::Profile;
use crate::service::Service;

/// Past this many, a request waits until the oldest is gone.
const MAX_BEING_REMOVED: usize = 32;

impl Service {
    /// Starts to build instances for the next runs like the one that has just used `used`.
    pub(crate) fn refill_pool(&self, profile: &Arc<Profile>, key: &PoolKey, used: &Instance) {
        if !capabilities_of(used.enforcement.backend).pooled {
            return;
        }
        let room = self.room_for_pooled(&key.tenant, Some(key)).unwrap_or(0);
        let max_ready = room.min(self.settings().config.server.pool.into());
        profile.refill(&self.backends, key, max_ready);
    }

    /// A pooled instance counts as one of its tenant's `sandboxes`. `None` if the tenant is over that quota.
    fn room_for_pooled(&self, tenant: &str, except: Option<&PoolKey>) -> Option<usize> {
        let settings = self.settings();
        let persistent = self
            .sandboxes
            .lock()
            .values()
            .filter(|each| each.record.tenant == tenant)
            .count();
        let pooled: usize = settings
            .all_profiles()
            .map(|profile| profile.pools.count(tenant, except))
            .sum();
        let quota = settings.config.tenant(tenant).sandboxes.0 as usize;
        quota.checked_sub(persistent + pooled)
    }

    /// Empties the tenant's pools if a new persistent sandbox has put it over its quota.
    pub(crate) fn make_room_for_lasting(&self, tenant: &str) {
        if self.room_for_pooled(tenant, None).is_none() {
            for profile in self.settings().all_profiles() {
                profile.pools.empty_for(tenant);
            }
        }
    }

    /// Starts to end an instance that has no process left, without waiting until it is gone.
    pub(crate) fn remove_later(&self, instance: Arc<Instance>) {
        instance.hang_up();
        let mut spent = self.spent.lock();
        spent.retain(|instance| !instance.is_gone());
        spent.push_back(instance);
        if spent.len() > MAX_BEING_REMOVED {
            let oldest = spent.pop_front();
            drop(spent);
            drop(oldest);
        }
    }

    /// Drops spent instances, old pooled ones and idle templates. Call it a few times a second.
    pub fn expire_pools(&self) {
        self.spent.lock().retain(|instance| !instance.is_gone());
        for profile in self.settings().all_profiles() {
            profile.pools.expire(Instant::now());
            if let Some(templates) = &profile.templates {
                templates.expire();
            }
        }
    }

    /// Returns when no pooled or spent instance is left.
    pub(crate) fn close_pools(&self) {
        for profile in self.settings().all_profiles() {
            profile.pools.close();
        }
        let spent = std::mem::take(&mut *self.spent.lock());
        drop(spent);
    }
}
