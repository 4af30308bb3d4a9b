//! The config in force, with its verified profiles.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use parking_lot::RwLock;
use serde::Serialize;
use shutfast_api::text::quoted;
use shutfast_api::{Enforcement, Entrance, Error, Isolation, Vocabulary};
use shutfast_backends::Backends;
use shutfast_images::ImageStore;
use shutfast_policy::{Config, Role, Tenant};
use shutfast_runtime::config::{check_hidden, ways_to};
use shutfast_store::Token;
use utoipa::ToSchema;

use crate::descriptors::DescriptorShares;
use crate::profile::{Profile, ProfileInfo};
use crate::setup::Setup;
use crate::state_folder::StateFolder;

/// A config, each of whose profiles has held a trial instance.
pub(crate) struct VerifiedSettings {
    pub config: Config,
    /// A shared server has these, and each reload passes them on.
    pub descriptor_shares: Option<Arc<DescriptorShares>>,
    profiles: BTreeMap<String, Arc<Profile>>,
}

/// The settings in force. A reload replaces them whole, and work in progress keeps those it began with.
pub(crate) struct CurrentSettings(RwLock<Arc<VerifiedSettings>>);

#[derive(Serialize, ToSchema)]
#[schema(as = Runtime)]
pub struct RuntimeInfo {
    version: &'static str,
    tenant: String,
    role: Role,
    pub quotas: Tenant,
    default_profile: Option<String>,
    /// For a run in a fresh sandbox, under the default profile.
    pub enforcement: Option<Enforcement>,
    pub profiles: BTreeMap<String, ProfileInfo>,
}

impl CurrentSettings {
    pub fn new(settings: VerifiedSettings) -> Self {
        Self(RwLock::new(Arc::new(settings)))
    }

    pub fn get(&self) -> Arc<VerifiedSettings> {
        self.0.read().clone()
    }

    /// Returns the old settings.
    pub fn replace(&self, settings: VerifiedSettings) -> Arc<VerifiedSettings> {
        std::mem::replace(&mut self.0.write(), Arc::new(settings))
    }
}

impl VerifiedSettings {
    /// Verifies every profile. `config_paths` are the config file and each link that leads to it.
    pub fn verify(
        setup: &Setup,
        config: Config,
        config_paths: Vec<PathBuf>,
        backends: &Backends,
        folder: &StateFolder,
        previous: Option<&Self>,
    ) -> Result<Self, Error> {
        let private = private_paths(&config, config_paths, folder)?;
        let mut writable = Vec::new();
        for (_, policy) in config.profiles() {
            if let Some(workspace) = &policy.workspace {
                writable.push(workspace.clone());
            }
            writable.extend(policy.write.iter().cloned());
        }
        let descriptor_shares = match previous {
            Some(previous) => previous.descriptor_shares.clone(),
            None => (!setup.private).then(Arc::default),
        };
        let mut profiles = BTreeMap::new();
        for (name, policy) in config.profiles() {
            let previous = previous
                .and_then(|settings| settings.profiles.get(name))
                .map(Arc::as_ref);
            let verify = |tools| {
                Profile::verify(
                    name,
                    policy,
                    tools,
                    (&private, &writable),
                    (backends, descriptor_shares.clone()),
                    folder,
                    previous,
                )
            };
            let verified = setup.find_tools(policy).and_then(verify);
            let profile = verified.map_err(|error| match Entrance::current().vocabulary() {
                Vocabulary::ConfigKeys => Error {
                    message: format!("profile {}: {}", quoted(name), error.message),
                    ..error
                },
                // Flags and keywords state one policy, which has no name.
                Vocabulary::Flags | Vocabulary::Keywords => error,
            })?;
            log_verified(name, &profile.info.enforcement);
            profiles.insert(name.to_owned(), profile);
        }
        Ok(Self {
            config,
            descriptor_shares,
            profiles,
        })
    }

    pub fn all_profiles(&self) -> impl Iterator<Item = &Arc<Profile>> {
        self.profiles.values()
    }

    /// The profile that the tenant knows by this name, or its default one.
    pub fn profile(&self, tenant: &str, name: Option<&str>) -> Result<Arc<Profile>, Error> {
        let (name, _) = self.config.profile_for(tenant, name)?;
        Ok(self.profiles[name].clone())
    }

    /// The profiles of the token's tenant, or every profile for an admin.
    pub fn profiles_for(&self, who: &Token) -> Vec<(String, ProfileInfo)> {
        let is_visible = |name| match who.oversees() {
            Some(tenant) => self.config.tenant(tenant).profiles.contains(name),
            None => true,
        };
        self.profiles
            .iter()
            .filter(|(name, _)| is_visible(name))
            .map(|(name, profile)| (name.clone(), profile.info.clone()))
            .collect()
    }

    /// What the server offers this token.
    pub fn runtime_info(&self, who: &Token) -> RuntimeInfo {
        let quotas = self.config.tenant(&who.tenant).clone();
        let profiles: BTreeMap<_, _> = quotas
            .profiles
            .iter()
            .map(|name| (name.clone(), self.profiles[name].info.clone()))
            .collect();
        let default_profile = quotas.profiles.first().cloned();
        let enforcement = default_profile
            .as_ref()
            .map(|name| profiles[name].enforcement.clone());
        RuntimeInfo {
            version: env!("CARGO_PKG_VERSION"),
            tenant: who.tenant.clone(),
            role: who.role,
            quotas,
            default_profile,
            enforcement,
            profiles,
        }
    }
}

/// The paths that no profile may grant. Fails if one that holds a secret is open to every sandbox.
fn private_paths(
    config: &Config,
    config_paths: Vec<PathBuf>,
    folder: &StateFolder,
) -> Result<Vec<PathBuf>, Error> {
    let mut secret_paths = folder.private_paths.clone();
    if let Some(key) = &config.server.tls_key {
        secret_paths.extend(ways_to(key));
    }
    if let Some(secret) = &config.server.webhook_secret_file {
        secret_paths.extend(ways_to(secret));
    }
    for logins in config.login_files() {
        // One that is made later could lie in a folder that is granted by then.
        if !logins.is_file() {
            return Err(Error::invalid(
                format!(
                    "a tenant's registries.logins is {}, which is not a file",
                    quoted(&logins.to_string_lossy())
                ),
                "make it with `skopeo login --authfile FILE REGISTRY`, or remove the key",
            ));
        }
        secret_paths.extend(ways_to(logins));
    }
    // A tenant's pull could make the store after a sandbox has been granted its place.
    if config
        .profiles()
        .any(|(_, policy)| !policy.images.is_empty())
        && let Ok(store) = ImageStore::of_user()
    {
        secret_paths.extend(store.real_path());
    }
    for path in &secret_paths {
        check_hidden(path)?;
    }
    if has_secrets(config) {
        for path in &config_paths {
            check_hidden(path)?;
        }
    }
    Ok([config_paths, secret_paths].concat())
}

fn has_secrets(config: &Config) -> bool {
    config.server.webhook_url.is_some()
        || config
            .profiles()
            .any(|(_, policy)| !policy.env.is_empty() || policy.remote.token_file.is_some())
}

fn log_verified(name: &str, enforcement: &Enforcement) {
    let backend = enforcement.backend;
    let isolation = enforcement.isolation;
    let caveats = enforcement.caveats.join("; ");
    tracing::info!(profile = name, %backend, %isolation, caveats, "proved");
    if isolation != Isolation::Full {
        tracing::warn!(profile = name, %isolation, "isolation is not full");
    }
}
