//! Takes a request for a persistent sandbox through its checks and quotas to its first start.

use std::sync::Arc;

use shutfast_api::{Error, Time};
use shutfast_store::{Label, PinnedImage, SandboxExpiry, SandboxRecord, Token, new_id};

use crate::lifecycle::Lifecycle;
use crate::lifetimes::at_most;
use crate::quota::Permit;
use crate::request::NewSandbox;
use crate::sandbox::Sandbox;
use crate::sandboxes::{SandboxInfo, Sandboxes};
use crate::settings::VerifiedSettings;
use crate::starts::{Reservation, SnapshotArchive};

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
        sandbox.record.image = self.pin_image(&settings, who, &request)?;
        let sandbox = Arc::new(sandbox);
        let ticket = sandbox.state.first_start();
        let snapshot = match request.snapshot.as_deref() {
            Some(id) => Some(SnapshotArchive {
                id,
                file: self.snapshots.open(who, id)?,
            }),
            None => None,
        };
        let _in_use = sandbox.mark_in_use();
        let quota = settings.config.tenant(&who.tenant).sandboxes.0;
        if let Reservation::Existing(earlier) = self.reserve(&sandbox, quota)? {
            return Ok(self.describe(&earlier));
        }
        self.make_room_for_persistent(&who.tenant);
        self.start_first(who, &sandbox, ticket, snapshot)?;
        Ok(self.describe(&sandbox))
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
        let backend = profile.fetch_image(&self.backends, &who.tenant, &policy)?;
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
    };
    let record = SandboxRecord {
        id: new_id("sbx")?,
        tenant: who.tenant.clone(),
        profile: profile.name.clone(),
        limits,
        created: now,
        label,
        image: None,
    };
    Ok(Sandbox::new(record, lifetime, Lifecycle::starting()))
}
