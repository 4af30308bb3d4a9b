//! The box for a run that has one to itself: where it comes from, and its removal after the answer has gone.

use std::sync::Arc;

use shutfast_api::Error;
use shutfast_backends::capabilities_of;
use shutfast_runtime::instance::Instance;
use shutfast_runtime::run::Plan;

use crate::Service;
use crate::pools::{Kind, Purpose};
use crate::profiles::Profile;

/// Past this many, a request waits for the oldest.
const MAX_BEING_REMOVED: usize = 32;

pub(crate) struct Fresh {
    pub sandbox: Arc<Instance>,
    pub was_pooled: bool,
    kind: Kind,
}

impl Service {
    pub(crate) fn fresh_box(
        &self,
        profile: &Arc<Profile>,
        tenant: &str,
        plan: &Plan,
    ) -> Result<Fresh, Error> {
        let purpose = if plan.may_fork() {
            Purpose::Python
        } else {
            Purpose::Other
        };
        let kind = Kind::new(tenant, plan.policy.limits, purpose);
        let pooled = profile.take_pooled(&kind, &plan.policy);
        let was_pooled = pooled.is_some();
        let sandbox = pooled.map_or_else(
            || profile.open(&self.backends, tenant, &plan.policy, None, purpose),
            Ok,
        )?;
        Ok(Fresh {
            sandbox,
            was_pooled,
            kind,
        })
    }

    /// A waiting box takes the place of one of the tenant's `sandboxes`.
    fn room_for_pooled(&self, tenant: &str, except: Option<&Kind>) -> Option<usize> {
        let settings = self.settings();
        let lasting = self
            .sandboxes
            .lock()
            .values()
            .filter(|each| each.record.tenant == tenant)
            .count();
        let waiting: usize = settings
            .all_profiles()
            .map(|profile| profile.pools.count(tenant, except))
            .sum();
        (settings.config.tenant(tenant).sandboxes.0 as usize).checked_sub(lasting + waiting)
    }

    pub(crate) fn make_room_for_lasting(&self, tenant: &str) {
        if self.room_for_pooled(tenant, None).is_none() {
            self.settings()
                .all_profiles()
                .for_each(|profile| profile.pools.empty_for(tenant));
        }
    }

    /// `has_ended_well` means that its guest has reaped every process, so only the empty box is left.
    pub(crate) fn retire(
        &self,
        profile: &Arc<Profile>,
        tenant: &str,
        fresh: Fresh,
        has_ended_well: bool,
    ) {
        if capabilities_of(fresh.sandbox.enforcement.backend).pooled {
            let room = self.room_for_pooled(tenant, Some(&fresh.kind)).unwrap_or(0);
            profile.refill(
                &self.backends,
                &fresh.kind,
                room.min(self.settings().config.server.pool.into()),
            );
        }
        if has_ended_well {
            fresh.sandbox.hang_up();
            let mut spent = self.spent.lock();
            spent.retain(|sandbox| !sandbox.is_gone());
            spent.push_back(fresh.sandbox);
            let oldest = (spent.len() > MAX_BEING_REMOVED).then(|| spent.pop_front());
            drop(spent);
            drop(oldest);
        }
    }

    /// Call a few times a second.
    pub fn expire_pools(&self) {
        self.spent.lock().retain(|sandbox| !sandbox.is_gone());
        for profile in self.settings().all_profiles() {
            profile.pools.expire();
            profile
                .templates
                .iter()
                .for_each(|templates| templates.expire());
        }
    }

    pub(crate) fn close_pools(&self) {
        self.settings()
            .all_profiles()
            .for_each(|profile| profile.pools.close());
        let spent = std::mem::take(&mut *self.spent.lock());
        drop(spent);
    }
}
