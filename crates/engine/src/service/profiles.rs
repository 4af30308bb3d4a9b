//! The config in force: its profiles, each proved, and reloading it.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::Serialize;
use serde_json::json;
use shutfast_backends::{Additions, Backends};
use shutfast_policy::text::quoted;
use shutfast_policy::{
    Config, Enforcement, Isolation, Language, Limits, Policy, Refusal, Role, ServerSettings, Tenant,
};
use shutfast_store::{Token, new_id};
use utoipa::ToSchema;

use super::state::StateFolder;
use super::{Service, report};
use crate::sandbox::Sandbox;
use crate::tools::Tools;

pub(super) struct Settings {
    pub config: Config,
    profiles: BTreeMap<String, (Arc<Profile>, Proved)>,
}

pub(super) struct Profile {
    pub name: String,
    pub policy: Policy,
    pub tools: Tools,
    private: Vec<PathBuf>,
}

/// What held a trial of the profile.
#[derive(Clone, Serialize, ToSchema)]
pub struct Proved {
    limits: Limits,
    languages: Vec<Language>,
    /// For a run in a fresh sandbox.
    enforcement: Enforcement,
    /// For a lasting sandbox.
    sandbox_enforcement: Enforcement,
}

#[derive(Serialize, ToSchema)]
pub struct Runtime {
    version: &'static str,
    tenant: String,
    role: Role,
    quotas: Tenant,
    default_profile: Option<String>,
    /// For a run in a fresh sandbox, under the default profile.
    enforcement: Option<Enforcement>,
    profiles: BTreeMap<String, Proved>,
}

impl Profile {
    pub fn with(&self, limits: Limits) -> Policy {
        Policy { limits, ..self.policy.clone() }
    }

    pub fn open(
        &self,
        backends: &Backends,
        policy: &Policy,
        lasting_workspace: Option<&Path>,
    ) -> Result<Arc<Sandbox>, Refusal> {
        let additions = Additions {
            implicit_reads: &self.tools.implicit_reads,
            private: &self.private,
            lasting_workspace,
        };
        Sandbox::open(backends, policy, additions).map(Arc::new)
    }

    fn prove(
        name: &str,
        policy: &Policy,
        private: &[PathBuf],
        backends: &Backends,
        state: &StateFolder,
    ) -> Result<(Arc<Self>, Proved), Refusal> {
        let profile = Self {
            name: name.into(),
            policy: policy.clone(),
            tools: Tools::find(policy)?,
            private: private.into(),
        };
        let trial =
            |workspace| profile.open(backends, policy, workspace).map(|sandbox| sandbox.enforcement.clone());
        let (enforcement, id) = (trial(None)?, new_id("sbx")?);
        let workspace = state.workspace(&id)?;
        let lasting = trial(Some(&workspace));
        state.remove_workspace(&id)?;
        let proved = Proved {
            limits: policy.limits,
            languages: profile.tools.languages(),
            enforcement,
            sandbox_enforcement: lasting?,
        };
        Ok((Arc::new(profile), proved))
    }
}

impl Settings {
    pub fn prove(
        config: Config,
        mut private: Vec<PathBuf>,
        backends: &Backends,
        state: &StateFolder,
    ) -> Result<Self, Refusal> {
        private.extend(
            state
                .ways
                .iter()
                .cloned()
                .chain(config.server.tls_key.iter().flat_map(|key| crate::config::ways_to(key))),
        );
        let mut profiles = BTreeMap::new();
        for (name, policy) in config.profiles() {
            let (profile, proved) =
                Profile::prove(name, policy, &private, backends, state).map_err(|refusal| Refusal {
                    message: format!("profile {}: {}", quoted(name), refusal.message),
                    ..refusal
                })?;
            let Enforcement { backend, isolation, caveats, .. } = &proved.enforcement;
            tracing::info!(profile = name, %backend, %isolation, caveats = caveats.join("; "), "proved");
            if *isolation != Isolation::Full {
                tracing::warn!(profile = name, %isolation, "isolation is not full");
            }
            profiles.insert(name.to_owned(), (profile, proved));
        }
        Ok(Self { config, profiles })
    }

    pub fn profile(&self, tenant: &str, name: Option<&str>) -> Result<Arc<Profile>, Refusal> {
        Ok(self.profiles[self.config.profile_for(tenant, name)?.0].0.clone())
    }
}

impl Service {
    pub fn runtime(&self, who: &Token) -> Runtime {
        let settings = self.settings();
        let quotas = settings.config.tenant(&who.tenant).clone();
        let profiles: BTreeMap<_, _> =
            quotas.profiles.iter().map(|name| (name.clone(), settings.profiles[name].1.clone())).collect();
        let default_profile = quotas.profiles.first().cloned();
        let enforcement = default_profile.as_ref().map(|name| profiles[name].enforcement.clone());
        let (version, tenant) = (env!("CARGO_PKG_VERSION"), who.tenant.clone());
        Runtime { version, tenant, role: who.role, quotas, default_profile, enforcement, profiles }
    }

    /// Changes nothing unless `check` accepts the new config, every profile is proved, and the change is recorded.
    pub fn reload<T>(
        &self,
        who: Option<&Token>,
        check: impl FnOnce(&ServerSettings) -> Result<T, Refusal>,
    ) -> Result<T, Refusal> {
        let _one_at_a_time = self.reloading.lock();
        let actor = who.map(Token::actor).unwrap_or_default();
        let load = || {
            let (config, private) =
                self.config_file.as_deref().map(crate::load_config).transpose()?.unwrap_or_default();
            let checked = check(&config.server)?;
            let settings = Settings::prove(config, private, &self.backends, &self.state)?;
            self.store.record_config(&settings.config.settings(), "reload", actor)?;
            Ok((Arc::new(settings), checked))
        };
        let (settings, checked) = load().inspect_err(|refusal: &Refusal| {
            tracing::error!("the old config stays: {refusal}");
            report(self.store.record(
                "config_rejected",
                actor,
                &json!({ "message": without_values(&refusal.message) }),
            ));
        })?;
        *self.settings.write() = settings.clone();
        for sandbox in self.lasting() {
            sandbox.stop_if_outdated(&settings);
        }
        tracing::info!("reloaded");
        Ok(checked)
    }
}

/// A message about a variable may quote its value.
fn without_values(message: &str) -> &str {
    message
        .split_once(": invalid ")
        .filter(|(place, _)| place.contains("env"))
        .map_or(message, |(place, _)| place)
}
