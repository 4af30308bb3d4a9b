//! The one place where a `templateID` becomes the settings of a new sandbox.

use shutfast_api::text::quoted;
use shutfast_api::{Code, Error};
use shutfast_service::{NewSandbox, Service};
use shutfast_store::Token;

use crate::compat::e2b::sandbox::E2bDetails;
use crate::compat::e2b::snapshot_labels::{SnapshotSettings, find_snapshot};

/// What clients ask for unless told otherwise. Each stands for the tenant's first profile.
const DEFAULT_TEMPLATES: [&str; 2] = ["base", "code-interpreter-v1"];

pub(in crate::compat::e2b) struct ResolvedTemplate {
    /// Its profile, image, snapshot and limits.
    pub settings: NewSandbox,
    /// Its id, variables, folder and user.
    pub details: E2bDetails,
}

/// `name` is a profile, one of E2B's default templates, or a snapshot's id or name. This blocks.
pub(in crate::compat::e2b) fn resolve_template(
    service: &Service,
    who: &Token,
    name: &str,
) -> Result<ResolvedTemplate, Error> {
    let mut settings = NewSandbox::default();
    let mut details = E2bDetails::default();
    let mut id = name.to_owned();
    if service.profiles().is_allowed(who, name) {
        settings.profile = Some(name.into());
    } else if !DEFAULT_TEMPLATES.contains(&name) {
        let snapshot = find_snapshot(service, who, name)?.ok_or_else(|| no_such_template(name))?;
        let saved = SnapshotSettings::of(&snapshot)?;
        details = saved.details;
        settings.profile = saved.profile;
        settings.snapshot = Some(snapshot.id.clone());
        id = snapshot.id;
    }
    details.template = id;
    details.alias = name.into();
    Ok(ResolvedTemplate { settings, details })
}

pub(super) fn no_such_template(name: &str) -> Error {
    Error::new(
        Code::NotFound,
        format!("there is no template {}", quoted(name)),
        "give `base`, the name of one of your profiles, or a snapshot's id or name",
    )
}
