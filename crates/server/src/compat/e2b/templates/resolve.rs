//! The one place where a `templateID` becomes the settings of a new sandbox.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use shutfast_api::text::quoted;
use shutfast_api::{Code, Cpus, Error, Size};
use shutfast_policy::LimitChanges;
use shutfast_service::{NewSandbox, Service};
use shutfast_store::{TemplateBuild, Token};

use super::names::{DEFAULT_TAG, split_name};
use crate::compat::e2b::sandbox::E2bDetails;
use crate::compat::e2b::snapshot_labels::{SnapshotSettings, find_snapshot};
use crate::compat::e2b::start_command::StartCommand;

/// What clients ask for unless told otherwise. Each stands for the tenant's first profile.
const DEFAULT_TEMPLATES: [&str; 2] = ["base", "code-interpreter-v1"];

#[derive(Default)]
pub(crate) struct ResolvedTemplate {
    /// Its profile, image, snapshot and limits.
    pub settings: NewSandbox,
    /// Its id, variables, folder, user and start command.
    pub details: E2bDetails,
    /// The variables of its build, which only a build on top of it gets.
    pub build_env: BTreeMap<String, String>,
}

/// What is stored with a build. Its request gives the first three, and its steps the rest.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct BuildSettings {
    pub tags: Vec<String>,
    pub memory_mb: Option<u32>,
    pub cpu_count: Option<u16>,
    pub profile: Option<String>,
    pub image: Option<String>,
    pub env: BTreeMap<String, String>,
    pub cwd: Option<String>,
    pub user: Option<String>,
    pub start: Option<StartCommand>,
}

impl BuildSettings {
    pub fn of(build: &TemplateBuild) -> Result<Self, Error> {
        Self::deserialize(&build.settings).map_err(|error| {
            let message = format!("the template's record cannot be read: {error}");
            Error::new(Code::Internal, message, "build it again")
        })
    }

    pub fn limits(&self) -> LimitChanges {
        LimitChanges {
            memory: self.memory_mb.map(|mb| Size(u64::from(mb) << 20)),
            cpus: self.cpu_count.map(|count| Cpus(u32::from(count) * 1000)),
            ..LimitChanges::default()
        }
    }
}

/// Whether the name stands for a profile, and so cannot be that of a template which is built.
pub(super) fn names_a_profile(service: &Service, who: &Token, name: &str) -> bool {
    DEFAULT_TEMPLATES.contains(&name) || service.profiles().is_allowed(who, name)
}

/// The ready build that `NAME` or `NAME:TAG` stands for. This blocks.
pub(super) fn find_build(
    service: &Service,
    who: &Token,
    name: &str,
) -> Result<Option<TemplateBuild>, Error> {
    let (template, tag) = split_name(name);
    let tag = tag.unwrap_or(DEFAULT_TAG);
    service.store().tagged_build(&who.tenant, &template, tag)
}

pub(super) fn no_such_template(name: &str) -> Error {
    Error::new(
        Code::NotFound,
        format!("there is no template {}", quoted(name)),
        "give `base`, the name of one of your profiles, a snapshot, or a template that you have built, as NAME:TAG if its build had tags",
    )
}

/// `name` is a profile, one of E2B's default templates, a template that was built, or a snapshot. This blocks.
pub(crate) fn resolve_template(
    service: &Service,
    who: &Token,
    name: &str,
) -> Result<ResolvedTemplate, Error> {
    let mut resolved = ResolvedTemplate::default();
    let mut id = name.to_owned();
    if service.profiles().is_allowed(who, name) {
        resolved.settings.profile = Some(name.into());
    } else if DEFAULT_TEMPLATES.contains(&name) {
        // The defaults stand.
    } else if let Some(build) = find_build(service, who, name)? {
        let built = BuildSettings::of(&build)?;
        id = build.template;
        resolved.settings.limits = Some(built.limits());
        resolved.settings.snapshot = build.snapshot;
        resolved.settings.profile = built.profile;
        resolved.settings.image = built.image;
        resolved.details.cwd = built.cwd;
        resolved.details.user = built.user;
        resolved.details.start = built.start;
        resolved.build_env = built.env;
    } else {
        let snapshot = find_snapshot(service, who, name)?.ok_or_else(|| no_such_template(name))?;
        let saved = SnapshotSettings::of(&snapshot)?;
        id.clone_from(&snapshot.id);
        resolved.settings.snapshot = Some(snapshot.id);
        resolved.settings.profile = saved.profile;
        resolved.details = saved.details;
    }
    resolved.details.template = id;
    resolved.details.alias = name.into();
    Ok(resolved)
}
