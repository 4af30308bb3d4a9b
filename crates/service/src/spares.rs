//! Persistent sandboxes that were built and verified ahead of their creation. They wait in their profile's pool.

use std::sync::Arc;

use shutfast_api::{BackendName, Error};
use shutfast_policy::Policy;
use shutfast_runtime::{PoolKey, PooledUse, start_interpreter};
use shutfast_store::{Label, SandboxRecord, new_id};

use crate::pools::{PooledInstance, SpareWorkspace};
use crate::profile::Profile;
use crate::request::{NewSandbox, Preparation};
use crate::sandbox::Sandbox;
use crate::sandboxes::Sandboxes;
use crate::settings::VerifiedSettings;

/// The pool that can serve a request.
pub(crate) struct SparePool {
    profile: Arc<Profile>,
    key: PoolKey,
}

impl SparePool {
    /// Only a sandbox with an empty workspace of its own, and its profile's root and limits, can be built ahead.
    pub fn of(
        settings: &VerifiedSettings,
        request: &NewSandbox,
        sandbox: &Sandbox,
    ) -> Result<Option<Self>, Error> {
        if request.preparation == Preparation::None || request.snapshot.is_some() {
            return Ok(None);
        }
        let (profile, policy) = sandbox.allowed_policy(settings)?;
        let is_native = profile.info.sandbox_enforcement.backend == BackendName::Native;
        if !is_native || policy != profile.policy || !has_only_own_files(&policy) {
            return Ok(None);
        }
        let record = &sandbox.record;
        let key = PoolKey {
            used_for: PooledUse::Sandbox {
                account: record
                    .label
                    .as_ref()
                    .and_then(Label::account)
                    .map(Into::into),
                with_interpreter: request.preparation == Preparation::Interpreter,
            },
            ..PoolKey::new(&record.tenant, policy.limits, false)
        };
        Ok(Some(Self { profile, key }))
    }

    pub fn take(&self) -> Option<PooledInstance> {
        let is_fit = |spare: &PooledInstance| spare.is_fit(&self.profile.identify_grants());
        self.profile.pools.take(&self.key, is_fit)
    }

    /// Starts to build spares like the sandbox with this record, as far as its tenant's quota has room.
    pub fn refill(self, sandboxes: &Sandboxes, like: &SandboxRecord) {
        let room = sandboxes
            .room_for_pooled(&self.key.tenant, Some(&self.key))
            .unwrap_or(0);
        let backends = sandboxes.backends.clone();
        let folder = sandboxes.folder.clone();
        let is_temporary = sandboxes.parts.is_temporary;
        let like = like.clone();
        let profile = self.profile.clone();
        self.profile.pools.refill(&self.key, room, move |key| {
            let record = SandboxRecord {
                id: new_id("sbx")?,
                ..like.clone()
            };
            let grants = profile.identify_grants();
            let workspace =
                SpareWorkspace::new(&folder, &record.id, &profile.policy, is_temporary)?;
            let instance =
                profile.open_persistent(&backends, &record, &profile.policy, &workspace.folders)?;
            if let PooledUse::Sandbox {
                with_interpreter: true,
                ..
            } = key.used_for
            {
                start_interpreter(&instance, &profile.policy, &profile.tools)?;
            }
            Ok(PooledInstance {
                instance,
                grants,
                image_id: None,
                template: None,
                workspace: Some(workspace),
            })
        });
    }
}

fn has_only_own_files(policy: &Policy) -> bool {
    policy.image.is_none() && policy.workspace.is_none() && policy.write.is_empty()
}
