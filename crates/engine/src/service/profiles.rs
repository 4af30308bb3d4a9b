//! The config in force: its profiles, each proved, and reloading it.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::Serialize;
use serde_json::json;
use shutfast_backends::{Additions, Backends, Company, Template};
use shutfast_gate::Gate;
use shutfast_policy::text::quoted;
use shutfast_policy::{
    Backend, Code, Config, Enforcement, GateSettings, Isolation, Language, Limits, Policy, Refusal, Role,
    ServerSettings, Tenant, Verdict,
};
use shutfast_store::{Token, new_id};
use utoipa::ToSchema;

use super::pools::Pools;
use super::state::StateFolder;
use super::templates::Templates;
use super::{Service, report};
use crate::config::check_hidden;
use crate::sandbox::Sandbox;
use crate::tools::Tools;

pub(super) struct Settings {
    pub config: Config,
    profiles: BTreeMap<String, Arc<Profile>>,
}

pub(super) struct Profile {
    pub name: String,
    pub policy: Policy,
    pub tools: Tools,
    pub gate: Gate,
    pub proved: Proved,
    private: Vec<PathBuf>,
    /// What any profile lets code write.
    writable: Vec<PathBuf>,
    pub pools: Pools,
    /// Present if it preloads.
    pub templates: Option<Templates>,
}

/// What a box is wanted for.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Use {
    /// One job that a fork of the Python template can do.
    Python,
    /// Any other single run.
    Other,
    Lasting,
}

impl Use {
    fn company(self) -> Option<Company> {
        match self {
            Self::Python => Some(Company::Alone),
            Self::Lasting => Some(Company::Shared),
            Self::Other => None,
        }
    }
}

/// What held a trial of the profile.
#[derive(Clone, Serialize, ToSchema)]
pub struct Proved {
    pub limits: Limits,
    languages: Vec<Language>,
    pub gate: GateSettings,
    /// For a run in a fresh sandbox.
    pub enforcement: Enforcement,
    /// For a lasting sandbox.
    pub sandbox_enforcement: Enforcement,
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
    pub profiles: BTreeMap<String, Proved>,
}

impl Proved {
    pub(super) fn enforcement_of(&self, lasting: bool) -> &Enforcement {
        if lasting { &self.sandbox_enforcement } else { &self.enforcement }
    }
}

/// Nothing confines a run on the host, so a person decides each one unless the operator has said otherwise.
fn asks_for_everything(policy: &Policy) -> bool {
    policy.backend == Backend::Host && policy.gate.default.is_none()
}

impl Profile {
    pub fn asks_for_everything(&self) -> bool {
        asks_for_everything(&self.policy)
    }

    pub fn with(&self, limits: Limits) -> Policy {
        Policy { limits, ..self.policy.clone() }
    }

    pub fn open(
        &self,
        backends: &Backends,
        tenant: &str,
        policy: &Policy,
        lasting_workspace: Option<&Path>,
        purpose: Use,
    ) -> Result<Arc<Sandbox>, Refusal> {
        let additions = Additions {
            implicit_reads: &self.tools.implicit_reads,
            private: &self.private,
            lasting_workspace,
            warm: None,
        };
        let start = || start_template(backends, &self.policy, &self.tools, additions, &self.writable);
        let company = purpose.company().zip(self.templates.as_ref());
        // Numerical libraries have counted the profile's CPUs.
        let company = company.filter(|_| policy.limits.cpus == self.policy.limits.cpus);
        if let Some((company, templates)) = company
            && let Some(template) = templates.of(tenant, start)
        {
            match Sandbox::open(backends, policy, Additions { warm: Some((&template, company)), ..additions })
            {
                Ok(sandbox) => return Ok(sandbox),
                // That box is gone, and the one below is proved from nothing.
                Err(refusal) => tracing::warn!(tenant, "a run starts cold: {}", refusal.cause()),
            }
        }
        // The policy was proved once, so a fault in it now is the host's and not the caller's.
        let of_host = |refusal: Refusal| match refusal.code {
            Code::InvalidRequest => Refusal::unavailable(refusal.message, refusal.remedy),
            _ => refusal,
        };
        Sandbox::open(backends, policy, additions).map_err(of_host)
    }

    fn prove(
        name: &str,
        policy: &Policy,
        (private, writable): (&[PathBuf], &[PathBuf]),
        backends: &Backends,
        state: &StateFolder,
    ) -> Result<Arc<Self>, Refusal> {
        let mut gate = policy.gate.clone();
        gate.default = gate.default.or(asks_for_everything(policy).then_some(Verdict::Ask));
        let tools = Tools::find(policy)?;
        let additions = Additions { implicit_reads: &tools.implicit_reads, private, ..Additions::default() };
        let trial = |lasting_workspace, warm| {
            let sandbox = Sandbox::open(backends, policy, Additions { lasting_workspace, warm, ..additions });
            sandbox.map(|sandbox| sandbox.enforcement.clone())
        };
        let (enforcement, id) = (trial(None, None)?, new_id("sbx")?);
        let can_fork = enforcement.backend == Backend::Native;
        if !policy.preload.is_empty() && !can_fork {
            tracing::warn!(profile = name, "runs start cold: only the `native` back end can preload");
        }
        let start = || start_template(backends, policy, &tools, additions, writable).map(Arc::new);
        let template = (!policy.preload.is_empty() && can_fork).then(start).transpose()?;
        let workspace = state.workspace(&id)?;
        let lasting =
            trial(Some(&workspace), template.as_deref().map(|template| (template, Company::Shared)));
        state.remove_workspace(&id)?;
        let (limits, languages) = (policy.limits, tools.languages());
        Ok(Arc::new(Self {
            name: name.into(),
            policy: policy.clone(),
            gate: Gate::new(&policy.gate)?,
            proved: Proved { limits, languages, gate, enforcement, sandbox_enforcement: lasting? },
            tools,
            private: private.into(),
            writable: writable.into(),
            pools: Pools::default(),
            templates: template.map(Templates::new),
        }))
    }
}

fn start_template(
    backends: &Backends,
    policy: &Policy,
    tools: &Tools,
    additions: Additions,
    writable: &[PathBuf],
) -> Result<Template, Refusal> {
    crate::forking::start_template(
        backends,
        policy,
        additions,
        &tools.for_language(Language::Python)?,
        writable,
    )
}

impl Settings {
    pub fn prove(
        config: Config,
        mut private: Vec<PathBuf>,
        backends: &Backends,
        state: &StateFolder,
    ) -> Result<Self, Refusal> {
        let keys = config.server.tls_key.iter().chain(&config.server.webhook_secret_file);
        let secrets: Vec<_> =
            state.ways.iter().cloned().chain(keys.flat_map(|key| crate::config::ways_to(key))).collect();
        let file_has_secrets = config.server.webhook_url.is_some()
            || config
                .profiles()
                .any(|(_, policy)| !policy.env.is_empty() || policy.remote.token_file.is_some());
        secrets
            .iter()
            .chain(private.iter().filter(|_| file_has_secrets))
            .try_for_each(|path| check_hidden(path))?;
        private.extend(secrets);
        let writable = config.profiles().flat_map(|(_, policy)| policy.workspace.iter().chain(&policy.write));
        let (writable, mut profiles) = (writable.cloned().collect::<Vec<_>>(), BTreeMap::new());
        for (name, policy) in config.profiles() {
            let profile =
                Profile::prove(name, policy, (&private, &writable), backends, state).map_err(|refusal| {
                    Refusal { message: format!("profile {}: {}", quoted(name), refusal.message), ..refusal }
                })?;
            let Enforcement { backend, isolation, caveats, .. } = &profile.proved.enforcement;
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
        self.profiles.values().map(|profile| &profile.proved.enforcement)
    }

    pub fn profile(&self, tenant: &str, name: Option<&str>) -> Result<Arc<Profile>, Refusal> {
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
        let enforcement = default_profile.as_ref().map(|name| profiles[name].enforcement.clone());
        let (version, tenant) = (env!("CARGO_PKG_VERSION"), who.tenant.clone());
        Runtime { version, tenant, role: who.role, quotas, default_profile, enforcement, profiles }
    }

    /// Those of the token's tenant; for an admin, all.
    pub fn profiles(&self, who: &Token) -> Vec<(String, Proved)> {
        let settings = self.settings();
        let is_given =
            |name| who.oversees().is_none_or(|tenant| settings.config.tenant(tenant).profiles.contains(name));
        let given = settings.profiles.iter().filter(|(name, _)| is_given(name));
        given.map(|(name, profile)| (name.clone(), profile.proved.clone())).collect()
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
            let (config, private) = self.setup.load()?;
            let checked = check(&config.server)?;
            let settings = Settings::prove(config, private, &self.backends, &self.state)?;
            self.store.record_config(&settings.config.settings(), "reload", actor)?;
            Ok((Arc::new(settings), checked))
        };
        let (settings, checked) = load().inspect_err(|refusal: &Refusal| {
            let message = without_values(&refusal.message);
            tracing::error!("the old config stays: {message}");
            report(self.store.record("config_rejected", actor, &json!({ "message": message })));
        })?;
        let old = std::mem::replace(&mut *self.settings.write(), settings.clone());
        old.all_profiles().for_each(|profile| profile.pools.close());
        for sandbox in self.lasting() {
            sandbox.stop_if_outdated(&settings);
        }
        report(self.void_outdated_approvals().and_then(|()| self.warn_of_overlooked_tenants()));
        tracing::info!("reloaded");
        Ok(checked)
    }

    /// A name that is misspelt in the file would leave its tenant with the default profile, unnoticed.
    pub(super) fn warn_of_overlooked_tenants(&self) -> Result<(), Refusal> {
        let (settings, tokens) = (self.settings(), self.store.tokens()?);
        let tenants = tokens.iter().filter(|token| token.is_valid() && token.role == Role::Run);
        let tenants: BTreeSet<_> = tenants.map(|token| &*token.tenant).collect();
        for tenant in tenants.into_iter().filter(|tenant| settings.config.overlooks(tenant)) {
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
    message.split_once(", at `").map_or(message, |(place, _)| place)
}
