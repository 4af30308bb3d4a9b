//! A profile's keys in the config file, and how they lie over those that it inherits.

use std::collections::{BTreeMap, BTreeSet};
use std::mem;
use std::path::{Path, PathBuf};

use serde::Deserialize;
use shutfast_api::text::quoted;
use shutfast_api::{BackendName, Error, Guarantee, Size};

use crate::backends::{KubernetesSettings, RemoteSettings};
use crate::gate::GateSettings;
use crate::hosts::{Destination, HostRule};
use crate::images::ImagePattern;
use crate::limits::LimitChanges;
use crate::network::{Network, Packages, Secret, SecretSource};
use crate::policy::Policy;
use crate::validation::{check_module, check_variable, hide_patterns};

pub(crate) const DEFAULT_PROFILE: &str = "default";

/// What the relative paths and the `~` in a config file start from.
pub(crate) struct PathBase<'a> {
    pub folder: &'a Path,
    pub home: Option<&'a Path>,
}

impl PathBase<'_> {
    pub fn absolute(&self, path: PathBuf) -> Result<PathBuf, Error> {
        if path.as_os_str().is_empty() {
            return Err(Error::invalid("a path is empty", "name it or remove it"));
        }
        let Ok(in_home) = path.strip_prefix("~") else {
            return Ok(self.folder.join(path));
        };
        let Some(home) = self.home else {
            let message = format!("{} starts with ~ but HOME is not set", path.display());
            return Err(Error::invalid(message, "write the full path"));
        };
        Ok(home.join(in_home))
    }

    fn all_absolute(&self, paths: Vec<PathBuf>) -> Result<Vec<PathBuf>, Error> {
        paths.into_iter().map(|path| self.absolute(path)).collect()
    }
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields, default, expecting = "a table of policy keys")]
pub(crate) struct ProfileKeys {
    backend: Option<BackendName>,
    waive: Option<BTreeSet<Guarantee>>,
    filesystem: FilesystemKeys,
    network: NetworkKeys,
    packages: Packages,
    limits: LimitChanges,
    python: PythonKeys,
    env: BTreeMap<String, String>,
    gate: GateSettings,
    image: Option<String>,
    images: Option<Vec<ImagePattern>>,
    runtime: Option<String>,
    pull: Option<bool>,
    remote: Option<RemoteSettings>,
    kubernetes: Option<KubernetesSettings>,
}

#[derive(Default, Deserialize)]
#[serde(
    deny_unknown_fields,
    expecting = "a table with workspace, read, write, hide or review"
)]
struct FilesystemKeys {
    workspace: Option<PathBuf>,
    read: Option<Vec<PathBuf>>,
    write: Option<Vec<PathBuf>>,
    hide: Option<Vec<String>>,
    review: Option<bool>,
}

#[derive(Default, Deserialize)]
#[serde(
    deny_unknown_fields,
    expecting = "a table with allow, secrets or transfer"
)]
struct NetworkKeys {
    allow: Option<Vec<HostRule>>,
    secrets: Option<BTreeMap<String, SecretKeys>>,
    transfer: Option<Size>,
}

/// The fields of [`SecretKeys`].
pub(crate) const SECRET_KEYS: [&str; 4] = ["host", "header", "file", "variable"];

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct SecretKeys {
    host: String,
    header: Option<String>,
    file: Option<PathBuf>,
    variable: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(
    deny_unknown_fields,
    expecting = "a table with interpreter, preload or warm"
)]
struct PythonKeys {
    interpreter: Option<PathBuf>,
    preload: Option<Vec<String>>,
    warm: Option<bool>,
}

impl ProfileKeys {
    /// Applies these keys to an inherited policy. A given key replaces the inherited one, lists included, so
    /// that a profile can narrow. Only `env` and `hide` add to what they inherit.
    pub fn over(self, mut policy: Policy, paths: &PathBase) -> Result<Policy, Error> {
        for (name, value) in &self.env {
            check_variable(name, value)?;
        }
        policy.env.extend(self.env);
        // Replacing the inherited patterns would widen the profile.
        for pattern in self.filesystem.hide.unwrap_or_default() {
            policy
                .hide
                .extend(hide_patterns(&pattern, paths.folder, paths.home)?);
        }
        if let Some(mut remote) = self.remote {
            if let Some(file) = remote.token_file {
                remote.token_file = Some(paths.absolute(file)?);
            }
            policy.remote = remote;
        }
        policy.network = self.network.over(policy.network, paths)?;
        policy.waive = self.waive.unwrap_or(policy.waive);
        let inherited = mem::take(&mut policy.packages);
        policy.packages = Packages {
            pip_index: package_index(
                "pip_index",
                self.packages.pip_index,
                inherited.pip_index,
                &policy,
            )?,
            npm_registry: package_index(
                "npm_registry",
                self.packages.npm_registry,
                inherited.npm_registry,
                &policy,
            )?,
        };
        if let Some(workspace) = self.filesystem.workspace {
            policy.workspace = Some(paths.absolute(workspace)?);
        }
        if let Some(read) = self.filesystem.read {
            policy.read = paths.all_absolute(read)?;
        }
        if let Some(write) = self.filesystem.write {
            policy.write = paths.all_absolute(write)?;
        }
        policy.review = self.filesystem.review.unwrap_or(policy.review);
        policy.limits = policy.limits.with(self.limits)?;
        if let Some(interpreter) = self.python.interpreter {
            policy.python = Some(paths.absolute(interpreter)?);
        }
        if let Some(modules) = self.python.preload {
            let checked = modules.iter().map(|name| check_module(name));
            policy.preload = checked.collect::<Result<_, _>>()?;
        }
        policy.warm = self.python.warm.or(policy.warm);
        policy.backend = self.backend.unwrap_or(policy.backend);
        policy.gate = self.gate.over(policy.gate);
        policy.image = name_over(self.image, policy.image);
        policy.images = self.images.unwrap_or(policy.images);
        policy.runtime = name_over(self.runtime, policy.runtime);
        policy.pull = self.pull.or(policy.pull);
        policy.kubernetes = self.kubernetes.unwrap_or(policy.kubernetes);
        Ok(policy)
    }
}

/// The given name, or else the inherited one. An empty name removes the inherited one.
fn name_over(given: Option<String>, inherited: Option<String>) -> Option<String> {
    given.or(inherited).filter(|name| !name.trim().is_empty())
}

/// The URL of `packages.KEY`, which `policy` must be able to reach.
///
/// An empty URL removes the inherited one, as does leaving its host off the allow-list.
fn package_index(
    key: &str,
    given: Option<String>,
    inherited: Option<String>,
    policy: &Policy,
) -> Result<Option<String>, Error> {
    let is_network_waived = policy.waive.contains(&Guarantee::Network);
    let Some(given) = given else {
        let is_allowed =
            |url: &str| Destination::of_url(url).is_ok_and(|host| policy.network.allows(&host));
        return Ok(inherited.filter(|url| is_network_waived || is_allowed(url)));
    };
    let url = given.trim();
    if url.is_empty() {
        return Ok(None);
    }
    let host = Destination::of_url(url).map_err(|cause| {
        let remedy = "write https://HOST/PATH, and give a password as a secret";
        Error::invalid(format!("packages.{key} cannot be used: {cause}"), remedy)
    })?;
    if !is_network_waived {
        policy
            .network
            .require(&host, &format!("the host of packages.{key}"))?;
    }
    Ok(Some(url.to_owned()))
}

impl NetworkKeys {
    fn over(self, base: Network, paths: &PathBase) -> Result<Network, Error> {
        let mut network = Network {
            allow: self.allow.unwrap_or(base.allow),
            transfer: self.transfer.unwrap_or(base.transfer),
            secrets: BTreeMap::new(),
        };
        if let Some(given) = self.secrets {
            for (name, keys) in given {
                let secret = keys.resolve(&name, paths)?;
                network.secrets.insert(name, secret);
            }
        } else {
            // A profile that narrows the list gives up the secrets of the hosts that it leaves out.
            let mut inherited = base.secrets;
            inherited.retain(|_, secret| network.allows(&secret.host));
            network.secrets = inherited;
        }
        network.check()?;
        Ok(network)
    }
}

impl SecretKeys {
    fn resolve(self, name: &str, paths: &PathBase) -> Result<Secret, Error> {
        let source = match (self.file, self.variable) {
            (Some(file), None) => SecretSource::File(paths.absolute(file)?),
            (None, Some(variable)) => {
                check_variable(&variable, "")?;
                SecretSource::Variable(variable)
            }
            _ => {
                let message = format!(
                    "the secret {} needs exactly one of `file` and `variable`",
                    quoted(name)
                );
                return Err(Error::invalid(message, "say where its value is kept"));
            }
        };
        Secret::new(name, &self.host, self.header.as_deref(), source)
    }
}
