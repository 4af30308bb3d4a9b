//! What a sandbox sees and reaches, as its policy and its report say. Nothing here looks at the host's files.

use std::path::{Component, Path, PathBuf};

use shutfast_api::{Enforcement, Feature, Guarantee, Mechanism};
use shutfast_backends::{Capabilities, Layout, capabilities_of};
use shutfast_policy::Policy;

use crate::instance::Instance;

const WORKSPACE_ALIAS: &str = "/workspace";

pub(crate) struct SandboxView<'a> {
    pub policy: &'a Policy,
    pub report: &'a Enforcement,
    pub layout: &'a Layout,
    pub capabilities: Capabilities,
    /// The folder in which the program started.
    pub folder: PathBuf,
}

impl<'a> SandboxView<'a> {
    pub fn new(instance: &'a Instance, policy: &'a Policy) -> Self {
        Self {
            policy,
            report: &instance.enforcement,
            layout: &instance.layout,
            capabilities: capabilities_of(instance.enforcement.backend).under(policy),
            folder: instance.layout.workspace.clone(),
        }
    }

    pub fn holds(&self, guarantee: Guarantee) -> bool {
        let held = self.report.guarantees.get(&guarantee);
        held.is_some_and(|held| held.enforced)
    }

    pub fn has(&self, feature: Feature) -> bool {
        self.report.features.contains(&feature)
    }

    /// Whether a tracer stands in for the namespaces.
    pub fn is_traced(&self) -> bool {
        self.report
            .is_held_by(Guarantee::Processes, &Mechanism::Tracer)
    }

    pub fn home(&self) -> Option<&Path> {
        let (_, home) = self.layout.env.iter().find(|(name, _)| name == "HOME")?;
        Some(Path::new(home))
    }

    /// The absolute path that the workload means by `named`.
    pub fn resolve(&self, named: &str) -> PathBuf {
        let path = match named.strip_prefix("~/").zip(self.home()) {
            Some((rest, home)) => home.join(rest),
            None => self.folder.join(named),
        };
        let path = without_dots(&path);
        match path.strip_prefix(WORKSPACE_ALIAS) {
            Ok(rest) if self.has(Feature::PrivateTmp) => {
                without_dots(&self.layout.workspace.join(rest))
            }
            _ => path,
        }
    }

    /// Whether the path is in a granted host folder.
    pub fn is_granted(&self, path: &Path) -> bool {
        let grants = &self.report.grants;
        innermost(&grants.read, path).is_some() || innermost(&grants.write, path).is_some()
    }

    pub fn is_hidden(&self, path: &Path) -> bool {
        innermost(&self.report.grants.hidden, path).is_some()
    }

    pub fn protected_path_at(&self, path: &Path) -> Option<&'a Path> {
        innermost(&self.report.grants.protected, path)
    }

    /// The read grant that makes the path read-only, if one does.
    pub fn read_grant_at(&self, path: &Path) -> Option<&'a Path> {
        let read = innermost(&self.report.grants.read, path)?;
        let write = innermost(&self.report.grants.write, path);
        (write < Some(read)).then_some(read)
    }
}

fn innermost<'a>(folders: &'a [String], path: &Path) -> Option<&'a Path> {
    let folders = folders.iter().map(Path::new);
    folders.filter(|folder| path.starts_with(folder)).max()
}

pub(super) fn without_dots(path: &Path) -> PathBuf {
    let mut plain = PathBuf::new();
    for component in path.components() {
        if component == Component::ParentDir {
            plain.pop();
        } else {
            plain.push(component);
        }
    }
    plain
}
