//! The config in force, and reloading it.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::Arc;

use serde::Serialize;
use serde_json::json;
use shutfast_api::text::quoted;
use shutfast_api::{Enforcement, Error, Isolation};
use shutfast_backends::Backends;
use shutfast_policy::{Config, Role, ServerSettings, Tenant};
use shutfast_runtime::config::check_hidden;
use shutfast_store::Token;
use utoipa::ToSchema;

use crate::profiles::{Profile, ProfileInfo};
use crate::state::StateFolder;
use crate::{Service, report};

pub(crate) struct Settings {
    pub config: Config,
    profiles: BTreeMap<String, Arc<Profile>>,
}

#[derive(Serialize, ToSchema)]
pub struct Runtime {
    version: &'static str,
    tenant: String,
    role: Role,
    pub quotas: Tenant,
    default_profile: Option<String>,
    /// For a run in a fresh sandbox, under the default profile.
    enforcement: Option<Enforcement>,
    pub profiles: BTreeMap<String, ProfileInfo>,
}

impl Settings {
    pub fn prove(
        config: Config,
        mut private: Vec<PathBuf>,
        backends: &Backends,
        state: &StateFolder,
        before: Option<&Self>,
    ) -> Result<Self, Error> {
        let keys = config
            .server
            .tls_key
            .iter()
            .chain(&config.server.webhook_secret_file);
        let secrets: Vec<_> = state
            .ways
            .iter()
            .cloned()
            .chain(keys.flat_map(|key| shutfast_runtime::config::ways_to(key)))
            .collect();
        let file_has_secrets = config.server.webhook_url.is_some()
            || config
                .profiles()
                .any(|(_, policy)| !policy.env.is_empty() || policy.remote.token_file.is_some());
        secrets
            .iter()
            .chain(private.iter().filter(|_| file_has_secrets))
            .try_for_each(|path| check_hidden(path))?;
        private.extend(secrets);
        let writable = config
            .profiles()
            .flat_map(|(_, policy)| policy.workspace.iter().chain(&policy.write));
        let (writable, mut profiles) = (writable.cloned().collect::<Vec<_>>(), BTreeMap::new());
        for (name, policy) in config.profiles() {
            let before = before
                .and_then(|settings| settings.profiles.get(name))
                .map(Arc::as_ref);
            let profile =
                Profile::prove(name, policy, (&private, &writable), backends, state, before)
                    .map_err(|refusal| Error {
                        message: format!("profile {}: {}", quoted(name), refusal.message),
                        ..refusal
                    })?;
            let Enforcement {
                backend,
                isolation,
                caveats,
                ..
            } = &profile.proved.enforcement;
            tracing::info!(profile = name, %backend, %isolation, caveats = caveats.join("; "), "proved");
            if *isolation != Isolation::Full {
                tracing::warn!(profile = name, %isolation, "isolation is not full");
            }
            profiles.insert(name.to_owned(), profile);
        }
        Ok(Self { config, profiles })
    }

    pub fn all_profiles(&self) -> impl Iterator<Item = &Arc<Profile>> {
        self.profiles.values()
    }

    pub fn enforcements(&self) -> impl Iterator<Item = &Enforcement> {
        self.profiles
            .values()
            .map(|profile| &profile.proved.enforcement)
    }

    pub fn profile(&self, tenant: &str, name: Option<&str>) -> Result<Arc<Profile>, Error> {
        Ok(self.profiles[self.config.profile_for(tenant, name)?.0].clone())
    }
}

impl Service {
    pub fn runtime(&self, who: &Token) -> Runtime {
        let settings = self.settings();
        let quotas = settings.config.tenant(&who.tenant).clone();
        let profiles: BTreeMap<_, _> = quotas
            .profiles
            .iter()
            .map(|name| (name.clone(), settings.profiles[name].proved.clone()))
            .collect();
        let default_profile = quotas.profiles.first().cloned();
        let enforcement = default_profile
            .as_ref()
            .map(|name| profiles[name].enforcement.clone());
        let (version, tenant) = (env!("CARGO_PKG_VERSION"), who.tenant.clone());
        Runtime {
            version,
            tenant,
            role: who.role,
            quotas,
            default_profile,
            enforcement,
            profiles,
        }
    }

    /// Those of the token's tenant; for an admin, all.
    pub fn profiles(&self, who: &Token) -> Vec<(String, ProfileInfo)> {
        let settings = self.settings();
        let is_given = |name| {
            who.oversees()
                .is_none_or(|tenant| settings.config.tenant(tenant).profiles.contains(name))
        };
        let given = settings.profiles.iter().filter(|(name, _)| is_given(name));
        given
            .map(|(name, profile)| (name.clone(), profile.proved.clone()))
            .collect()
    }

    /// Changes nothing unless `check` accepts the new config, every profile is proved, and the change is recorded.
    pub fn reload<T>(
        &self,
        who: Option<&Token>,
        check: impl FnOnce(&ServerSettings) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let _one_at_a_time = self.reloading.lock();
        let actor = who.map(Token::actor).unwrap_or_default();
        let load = || {
            let (config, private) = self.setup.load()?;
            let checked = check(&config.server)?;
            let settings = Settings::prove(
                config,
                private,
                &self.backends,
                &self.state,
                Some(&self.settings()),
            )?;
            self.store
                .record_config(&settings.config.settings(), "reload", actor)?;
            Ok((Arc::new(settings), checked))
        };
        let (settings, checked) = load().inspect_err(|refusal: &Error| {
            let message = without_values(&refusal.message);
            tracing::error!("the old config stays: {message}");
            report(
                self.store
                    .record("config_rejected", actor, &json!({ "message": message })),
            );
        })?;
        let old = std::mem::replace(&mut *self.settings.write(), settings.clone());
        old.all_profiles().for_each(|profile| profile.pools.close());
        for sandbox in self.lasting() {
            sandbox.stop_if_outdated(&settings);
        }
        report(
            self.void_outdated_approvals()
                .and_then(|()| self.warn_of_overlooked_tenants()),
        );
        tracing::info!("reloaded");
        Ok(checked)
    }

    /// A name that is misspelt in the file would leave its tenant with the default profile, unnoticed.
    pub(crate) fn warn_of_overlooked_tenants(&self) -> Result<(), Error> {
        let (settings, tokens) = (self.settings(), self.store.tokens()?);
        let tenants = tokens
            .iter()
            .filter(|token| token.is_valid() && token.role == Role::Run);
        let tenants: BTreeSet<_> = tenants.map(|token| &*token.tenant).collect();
        for tenant in tenants
            .into_iter()
            .filter(|tenant| settings.config.overlooks(tenant))
        {
            tracing::warn!(
                tenant,
                "this tenant has a token but is not in the config, so it gets the defaults"
            );
        }
        Ok(())
    }
}

/// A syntax error quotes its line, which may be part of a secret.
fn without_values(message: &str) -> &str {
    message
        .split_once(", at `")
        .map_or(message, |(place, _)| place)
}
