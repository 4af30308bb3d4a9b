use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use serde::{Serialize, Serializer};
use sha2::{Digest, Sha256};
use shutfast_api::text::quoted;
use shutfast_api::{BackendName, Error, Guarantee};

use crate::{GateSettings, KubernetesSettings, Limits, Network, Packages, RemoteSettings};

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
    pub gate: GateSettings,
    pub image: Option<String>,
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

/// A `hide` pattern as it was given, and also from `folder` if it is a relative path, since it may mean either.
pub fn hide_patterns(
    given: &str,
    folder: &Path,
    home: Option<&Path>,
) -> Result<Vec<String>, Error> {
    // A stray space or carriage return would keep the pattern from matching, and the file would be seen.
    let given = given.trim();
    let (sign, pattern) = given
        .strip_prefix('!')
        .map_or(("", given), |pattern| ("!", pattern));
    let from = |start: &Path, rest: &str| {
        // Brackets keep the characters of a folder's name from acting as wildcards.
        let start = start
            .to_string_lossy()
            .replace('[', "[[]")
            .replace('*', "[*]")
            .replace('?', "[?]");
        format!("{sign}{start}/{rest}")
    };
    if let Some(rest) = pattern.strip_prefix("~/") {
        let message = format!("{} starts with ~ but HOME is not set", quoted(given));
        return Ok(vec![from(
            home.ok_or(Error::invalid(message, "write the full path"))?,
            rest,
        )]);
    }
    let is_relative_path =
        !pattern.starts_with(['/', '*']) && pattern.trim_end_matches('/').contains('/');
    let mut patterns = vec![given.to_owned()];
    if is_relative_path {
        patterns.push(from(folder, pattern));
    }
    Ok(patterns)
}

/// The module's name, if it is one.
pub fn check_module(name: &str) -> Result<String, Error> {
    let is_word =
        |word: &str| !word.is_empty() && word.chars().all(|c| c.is_alphanumeric() || c == '_');
    if !name.trim().split('.').all(is_word) {
        let remedy = "name it as `import` would, such as sklearn or matplotlib.pyplot";
        return Err(Error::invalid(
            format!("{} is not a module to preload", quoted(name)),
            remedy,
        ));
    }
    Ok(name.trim().into())
}

/// Refuses an environment variable that `execve` could not carry.
pub fn check_variable(name: &str, value: &str) -> Result<(), Error> {
    if name.is_empty() || name.contains(['=', '\0']) {
        let message = format!("{} is not a name for an environment variable", quoted(name));
        return Err(Error::invalid(
            message,
            "use a name that is not empty and has no `=` or NUL",
        ));
    }
    if value.contains('\0') {
        let message = format!("the value of the variable {} has a NUL in it", quoted(name));
        return Err(Error::invalid(
            message,
            "pass binary data in a file instead",
        ));
    }
    Ok(())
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
