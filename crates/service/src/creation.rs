//! Takes a request for a persistent sandbox through its checks and quotas to its first start.

use std::sync::Arc;

use shutfast_api::{BackendName, Error, Time};
use shutfast_store::{
    ExpiryAction, Label, PinnedImage, SandboxExpiry, SandboxOrigin, SandboxRecord, SnapshotFiles,
    Token, new_id,
};

use crate::lifecycle::Lifecycle;
use crate::lifetimes::at_most;
use crate::narrowing_checks::check_new_narrowing;
use crate::parts::PartLease;
use crate::pausing::check_pausable;
use crate::quota::Permit;
use crate::request::NewSandbox;
use crate::sandbox::Sandbox;
use crate::sandboxes::{SandboxInfo, Sandboxes};
use crate::settings::VerifiedSettings;
use crate::snapshots::{check_restorable, other_image};
use crate::spares::SparePool;
use crate::starts::Reservation;

impl Sandboxes {
    pub fn create(&self, who: &Token, request: NewSandbox) -> Result<SandboxInfo, Error> {
        self.create_with_label(who, request, None)
    }

    /// For a caller who has waited for a place in the tenant's concurrent runs.
    pub fn create_with_permit(
        &self,
        who: &Token,
        request: NewSandbox,
        permit: Permit,
    ) -> Result<SandboxInfo, Error> {
        self.create_as_asked(who, request, None, Some(permit))
    }

    /// If the tenant already has a sandbox with this label, that one is returned as it is.
    pub(crate) fn create_with_label(
        &self,
        who: &Token,
        request: NewSandbox,
        label: Option<Label>,
    ) -> Result<SandboxInfo, Error> {
        self.create_as_asked(who, request, label, None)
    }

    fn create_as_asked(
        &self,
        who: &Token,
        request: NewSandbox,
        label: Option<Label>,
        permit: Option<Permit>,
    ) -> Result<SandboxInfo, Error> {
        let settings = self.settings.get();
        let mut sandbox = new_sandbox(&settings, who, &request, label)?;
        let _permit = permit.map_or_else(|| self.quotas.begin_work(who), Ok)?;
        let mut lease = self.parts.lease();
        self.choose_files(&settings, who, &request, &mut sandbox, &mut lease)?;
        let pool = SparePool::of(&settings, &request, &sandbox)?;
        let spare = pool.as_ref().and_then(SparePool::take);
        if let Some(workspace) = spare.as_ref().and_then(|spare| spare.workspace.as_ref()) {
            sandbox.record.id = workspace.sandbox.clone();
        }
        let sandbox = Arc::new(sandbox);
        let ticket = sandbox.state.first_start();
        let _in_use = sandbox.mark_in_use();
        let quota = settings.config.tenant(&who.tenant).sandboxes.0;
        if let Reservation::Existing(earlier) = self.reserve(&sandbox, quota)? {
            return Ok(self.describe(&earlier));
        }
        self.make_room_for_persistent(&who.tenant);
        self.start_first(who, &sandbox, ticket, request.snapshot.as_deref(), spare)?;
        if let Some(pool) = pool {
            pool.refill(self, &sandbox.record);
        }
        Ok(self.describe_restored(&sandbox))
    }

    /// Gives a new sandbox its image and its snapshot, which `lease` then keeps.
    fn choose_files(
        &self,
        settings: &VerifiedSettings,
        who: &Token,
        request: &NewSandbox,
        sandbox: &mut Sandbox,
        lease: &mut PartLease,
    ) -> Result<(), Error> {
        let mut base = match &request.snapshot {
            Some(id) => self.snapshots.open(who, id, lease)?,
            None => SnapshotFiles::default(),
        };
        sandbox.record.image = match &base.image {
            Some(saved) => Some(PinnedImage {
                name: saved.name.clone(),
                backend: BackendName::Native,
            }),
            None => self.pin_image(settings, who, request)?,
        };
        if request.snapshot.is_some() {
            let (profile, policy) = sandbox.allowed_policy(settings)?;
            check_restorable(&base, &profile.name, &policy)?;
            if let (Some(saved), Some(named)) = (&base.image, &request.image)
                && profile.policy.clone().in_image(Some(named))?.image != policy.image
            {
                return Err(other_image(&saved.name));
            }
        }
        if let (None, Some(image)) = (&base.image, &sandbox.record.image)
            && image.backend == BackendName::Native
        {
            base.image = Some(lease.pin_image(&who.tenant, &image.name)?);
        }
        sandbox.files.set(SandboxOrigin {
            generation: 0,
            base,
        });
        Ok(())
    }

    /// Pulls the new sandbox's image if need be. Under an engine, one that names none follows its profile.
    fn pin_image(
        &self,
        settings: &VerifiedSettings,
        who: &Token,
        request: &NewSandbox,
    ) -> Result<Option<PinnedImage>, Error> {
        let profile = settings.profile(&who.tenant, request.profile.as_deref())?;
        if request.image.is_none() && !profile.has_writable_root() {
            return Ok(None);
        }
        let policy = profile.policy.clone().in_image(request.image.as_deref())?;
        let registries = &settings.config.tenant(&who.tenant).registries;
        let backend = profile.fetch_image(&self.backends, &who.tenant, &policy, registries)?;
        Ok(policy.image.map(|name| PinnedImage { name, backend }))
    }
}

/// Fails if the request asks for more than the tenant may have.
fn new_sandbox(
    settings: &VerifiedSettings,
    who: &Token,
    request: &NewSandbox,
    label: Option<Label>,
) -> Result<Sandbox, Error> {
    let profile = settings.profile(&who.tenant, request.profile.as_deref())?;
    let limits = request.limits.unwrap_or_default();
    profile.policy.limits.narrowed(limits)?;
    let server = &settings.config.server;
    let now = Time::now();
    let lifetime = SandboxExpiry {
        expires: now.plus(at_most("ttl", request.ttl, server.sandbox_ttl)?),
        idle: at_most("idle", request.idle, server.sandbox_idle)?,
        on_expiry: request.on_expiry.unwrap_or(ExpiryAction::Remove),
        resume_on_use: request.resume_on_use.unwrap_or(false),
        paused_with: None,
    };
    if lifetime.on_expiry != ExpiryAction::Remove {
        check_pausable(&profile.policy)?;
    }
    let network = request.network.clone().unwrap_or_default();
    // Only a compatibility protocol gives a label, and it clamps what /v1 refuses.
    check_new_narrowing(&network, &profile.policy, label.is_some())?;
    let record = SandboxRecord {
        id: new_id("sbx")?,
        tenant: who.tenant.clone(),
        profile: profile.name.clone(),
        limits,
        created: now,
        label,
        image: None,
    };
    let sandbox = Sandbox::new(record, lifetime, Lifecycle::starting());
    *sandbox.network.write() = network;
    Ok(sandbox)
}
