//! A profile's keys in the config file, and how they lie over those that it inherits.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use serde::Deserialize;
use shutfast_api::text::quoted;
use shutfast_api::{BackendName, Error, Guarantee, Size};

use crate::{
    Destination, GateSettings, HostRule, KubernetesSettings, LimitChanges, Network, Packages,
    Policy, RemoteSettings, Secret, SecretSource, check_module, check_variable, hide_patterns,
};

pub(crate) struct PathBase<'a> {
    pub folder: &'a Path,
    pub home: Option<&'a Path>,
}

impl PathBase<'_> {
    pub fn absolute(&self, path: PathBuf) -> Result<PathBuf, Error> {
        match (path.strip_prefix("~"), self.home) {
            _ if path.as_os_str().is_empty() => {
                Err(Error::invalid("a path is empty", "name it or remove it"))
            }
            (Ok(rest), Some(home)) => Ok(home.join(rest)),
            (Ok(_), None) => Err(Error::invalid(
                format!("{} starts with ~ but HOME is not set", path.display()),
                "write the full path",
            )),
            (Err(_), _) => Ok(self.folder.join(path)),
        }
    }
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields, default, expecting = "a table of policy keys")]
pub(crate) struct Profile {
    backend: Option<BackendName>,
    waive: Option<BTreeSet<Guarantee>>,
    filesystem: Filesystem,
    network: NetworkKeys,
    packages: Packages,
    limits: LimitChanges,
    python: Python,
    env: BTreeMap<String, String>,
    gate: GateSettings,
    image: Option<String>,
    runtime: Option<String>,
    pull: Option<bool>,
    remote: Option<RemoteSettings>,
    kubernetes: Option<KubernetesSettings>,
}

#[derive(Default, Deserialize)]
#[serde(
    deny_unknown_fields,
    expecting = "a table with workspace, read, write or hide"
)]
struct Filesystem {
    workspace: Option<PathBuf>,
    read: Option<Vec<PathBuf>>,
    write: Option<Vec<PathBuf>>,
    hide: Option<Vec<String>>,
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

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct SecretKeys {
    host: String,
    header: Option<String>,
    file: Option<PathBuf>,
    variable: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table with interpreter or preload")]
struct Python {
    interpreter: Option<PathBuf>,
    preload: Option<Vec<String>>,
}

impl Profile {
    /// A key that the profile gives replaces the inherited one, lists included, so a profile can narrow.
    pub fn over(self, mut base: Policy, paths: &PathBase) -> Result<Policy, Error> {
        let one = |path: Option<PathBuf>| path.map(|path| paths.absolute(path)).transpose();
        let list = |given: Option<Vec<PathBuf>>, inherited| match given {
            Some(given) => given.into_iter().map(|path| paths.absolute(path)).collect(),
            None => Ok(inherited),
        };
        self.env
            .iter()
            .try_for_each(|(name, value)| check_variable(name, value))?;
        base.env.extend(self.env);
        // Replacing the inherited patterns would widen the profile, so these add to them.
        for pattern in self.filesystem.hide.iter().flatten() {
            base.hide
                .extend(hide_patterns(pattern, paths.folder, paths.home)?);
        }
        // An empty name takes back an inherited one.
        let name = |given: Option<String>, inherited| {
            given.or(inherited).filter(|name| !name.trim().is_empty())
        };
        let remote = match self.remote {
            Some(given) => RemoteSettings {
                token_file: one(given.token_file)?,
                ..given
            },
            None => base.remote,
        };
        let (network, waive) = (
            self.network.over(base.network, paths)?,
            self.waive.unwrap_or(base.waive),
        );
        let index = |key: &str, given: Option<String>, inherited: Option<String>| {
            let is_reached = |url: &String| {
                waive.contains(&Guarantee::Network)
                    || Destination::of_url(url).is_ok_and(|host| network.allows(&host))
            };
            // An empty one takes back what was inherited, as does leaving its host out of the list.
            let Some(url) = given.map(|url| url.trim().to_owned()) else {
                return Ok(inherited.filter(is_reached));
            };
            if url.is_empty() {
                return Ok(None);
            }
            let host = Destination::of_url(&url).map_err(|cause| {
                let remedy = "write https://HOST/PATH, and give a password as a secret";
                Error::invalid(format!("packages.{key} cannot be used: {cause}"), remedy)
            })?;
            if !waive.contains(&Guarantee::Network) {
                network.require(&host, &format!("the host of packages.{key}"))?;
            }
            Ok::<_, Error>(Some(url))
        };
        let packages = Packages {
            pip_index: index(
                "pip_index",
                self.packages.pip_index,
                base.packages.pip_index,
            )?,
            npm_registry: index(
                "npm_registry",
                self.packages.npm_registry,
                base.packages.npm_registry,
            )?,
        };
        Ok(Policy {
            backend: self.backend.unwrap_or(base.backend),
            waive,
            workspace: one(self.filesystem.workspace)?.or(base.workspace),
            read: list(self.filesystem.read, base.read)?,
            write: list(self.filesystem.write, base.write)?,
            hide: base.hide,
            network,
            packages,
            env: base.env,
            limits: base.limits.with(self.limits)?,
            python: one(self.python.interpreter)?.or(base.python),
            preload: self
                .python
                .preload
                .unwrap_or(base.preload)
                .iter()
                .map(|name| check_module(name))
                .collect::<Result<_, _>>()?,
            gate: self.gate.over(base.gate),
            image: name(self.image, base.image),
            runtime: name(self.runtime, base.runtime),
            pull: self.pull.or(base.pull),
            remote,
            kubernetes: self.kubernetes.unwrap_or(base.kubernetes),
        })
    }
}

impl NetworkKeys {
    fn over(self, base: Network, paths: &PathBase) -> Result<Network, Error> {
        let (allow, transfer) = (
            self.allow.unwrap_or(base.allow),
            self.transfer.unwrap_or(base.transfer),
        );
        let mut network = Network {
            allow,
            transfer,
            secrets: BTreeMap::new(),
        };
        network.secrets = match self.secrets {
            // A profile that narrows the list gives up the secrets of the hosts that it leaves out.
            None => base
                .secrets
                .into_iter()
                .filter(|(_, secret)| network.allows(&secret.host))
                .collect(),
            Some(given) => given
                .into_iter()
                .map(|(name, keys)| keys.resolve(&name, paths).map(|secret| (name, secret)))
                .collect::<Result<_, _>>()?,
        };
        network.check().map(|()| network)
    }
}

impl SecretKeys {
    fn resolve(self, name: &str, paths: &PathBase) -> Result<Secret, Error> {
        let source = match (self.file, self.variable) {
            (Some(file), None) => SecretSource::File(paths.absolute(file)?),
            (None, Some(variable)) => {
                check_variable(&variable, "").map(|()| SecretSource::Variable(variable))?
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
