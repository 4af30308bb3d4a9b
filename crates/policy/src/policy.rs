use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use serde::{Serialize, Serializer};
use sha2::{Digest, Sha256};
use shutfast_api::text::quoted;
use shutfast_api::{BackendName, Code, Error, Guarantee};

use crate::backends::{KubernetesSettings, RemoteSettings};
use crate::gate::GateSettings;
use crate::images::{ImageName, ImagePattern};
use crate::limits::Limits;
use crate::network::{Network, Packages};

/// What code may touch. Paths are the host's, and absolute.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Policy {
    pub backend: BackendName,
    pub waive: BTreeSet<Guarantee>,
    #[serde(serialize_with = "paths")]
    pub workspace: Option<PathBuf>,
    #[serde(serialize_with = "paths")]
    pub read: Vec<PathBuf>,
    #[serde(serialize_with = "paths")]
    pub write: Vec<PathBuf>,
    /// Patterns of paths in the grants that code must not see, beyond the defaults.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub hide: Vec<String>,
    /// Changes to the workspace are held back until they are applied.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub review: bool,
    pub network: Network,
    pub packages: Packages,
    /// Only the names are serialised: a value may be a secret, and a digest of it could be guessed at.
    #[serde(serialize_with = "names_only")]
    pub env: BTreeMap<String, String>,
    pub limits: Limits,
    #[serde(serialize_with = "paths")]
    pub python: Option<PathBuf>,
    /// The modules that a Python template imports.
    pub preload: Vec<String>,
    /// Whether a server may start Python as a fork of a template. It may unless this is false.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub warm: Option<bool>,
    pub gate: GateSettings,
    pub image: Option<String>,
    /// The images that a request may choose in place of `image`.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub images: Vec<ImagePattern>,
    /// A container engine's runtime, or a Kubernetes RuntimeClass.
    pub runtime: Option<String>,
    /// Whether a missing image is fetched. It is unless this is false.
    pub pull: Option<bool>,
    pub remote: RemoteSettings,
    pub kubernetes: KubernetesSettings,
}

impl Policy {
    pub fn requires(&self, guarantee: Guarantee) -> bool {
        !self.waive.contains(&guarantee)
            && (guarantee != Guarantee::Cpu || self.limits.cpus.is_some())
    }

    /// The host folders that code may write to.
    pub fn writable_paths(&self) -> Vec<PathBuf> {
        self.workspace.iter().chain(&self.write).cloned().collect()
    }

    /// This policy with the image that a request has named, if it has named one.
    pub fn in_image(self, named: Option<&str>) -> Result<Self, Error> {
        let Some(named) = named.filter(|named| self.image.as_deref() != Some(named)) else {
            return Ok(self);
        };
        let name: ImageName = named.parse().map_err(|cause| {
            Error::invalid(
                format!("{} is not an image's name: {cause}", quoted(named)),
                "write one such as python:3.12-slim",
            )
        })?;
        let own = self.image.as_deref().map(str::parse::<ImageName>);
        if matches!(own, Some(Ok(own)) if own == name) {
            return Ok(self);
        }
        if !self.images.iter().any(|pattern| pattern.allows(&name)) {
            return Err(Error::new(
                Code::Denied,
                format!("the profile does not allow the image {}", quoted(named)),
                "name one that GET /v1/runtime lists, or have the operator add it to `images`",
            ));
        }
        // The profile's Python is one of the host or of another image.
        Ok(Self {
            image: Some(name.to_string()),
            python: None,
            preload: Vec::new(),
            ..self
        })
    }

    /// Names this policy in reports: SHA-256 of its JSON form.
    pub fn digest(&self) -> String {
        hex::encode(Sha256::digest(
            serde_json::to_vec(self).expect("a policy is plain data"),
        ))
    }
}

fn paths<'a, S: Serializer>(
    paths: impl IntoIterator<Item = &'a PathBuf>,
    out: S,
) -> Result<S::Ok, S::Error> {
    out.collect_seq(paths.into_iter().map(|path| Path::to_string_lossy(path)))
}

fn names_only<S: Serializer>(env: &BTreeMap<String, String>, out: S) -> Result<S::Ok, S::Error> {
    out.collect_seq(env.keys())
}

#[cfg(test)]
mod tests {
    use shutfast_api::Cpus;

    use super::*;

    #[test]
    fn cpu_is_required_only_where_set() {
        let mut policy = Policy::default();
        assert!(!policy.requires(Guarantee::Cpu));
        policy.limits.cpus = Some(Cpus(1000));
        assert!(policy.requires(Guarantee::Cpu));
    }

    #[test]
    fn the_digest_follows_grants_and_hides_values() {
        let with = |value: &str| Policy {
            env: [("KEY".into(), value.into())].into(),
            ..Policy::default()
        };
        assert_eq!(with("a").digest(), with("b").digest());
        assert_ne!(
            with("a").digest(),
            Policy {
                read: vec!["/opt".into()],
                ..with("a")
            }
            .digest()
        );
    }
}
