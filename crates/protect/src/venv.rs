//! The environments in granted folders (venvs, conda's and pnpm's), and the interpreters that they borrow.

use std::io;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::files::{self, InodeKind, raw_path, raw_paths};
use crate::rules::{self, CONDA_RECORDS, PNPM_PACKAGES, VENV_CONFIG};
use crate::scan::ScanResult;
use crate::scope::Scope;

const MAX_CONFIG_BYTES: u64 = 1 << 20;
const OWN_PARTS: [&str; 4] = ["bin", "lib", "lib64", VENV_CONFIG];

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct PackageEnvironment {
    #[serde(with = "raw_path")]
    pub path: PathBuf,
    /// Tools such as tox make it again whenever they like.
    pub is_disposable: bool,
    /// The real paths, outside the environment, that decide which install a sandbox is shown with it.
    #[serde(with = "raw_paths")]
    pub bases: Vec<PathBuf>,
}

pub(crate) fn environments(found: &ScanResult) -> io::Result<Vec<PackageEnvironment>> {
    let mut all = Vec::new();
    for entry in &found.entries {
        // Its files are hard links into a store that the user's other projects run from.
        if entry
            .path
            .ends_with(Path::new("node_modules").join(PNPM_PACKAGES))
        {
            all.push(PackageEnvironment {
                path: entry.path.clone(),
                is_disposable: false,
                bases: Vec::new(),
            });
        }
        let is_marker = entry.path.ends_with(VENV_CONFIG) || entry.path.ends_with(CONDA_RECORDS);
        let Some(path) = entry.path.parent().filter(|_| is_marker) else {
            continue;
        };
        let has_folder =
            |name| files::kind(&path.join(name)).map(|kind| kind == Some(InodeKind::Folder));
        if has_folder("bin")? || has_folder("lib")? {
            let is_disposable = path
                .strip_prefix(&entry.root)
                .is_ok_and(rules::is_in_dependencies);
            all.push(PackageEnvironment {
                path: path.to_owned(),
                is_disposable,
                bases: bases(path)?,
            });
        }
    }
    all.sort_by(|a, b| a.path.cmp(&b.path));
    all.dedup();
    Ok(all)
}

/// The environments that last, and the links by which the project names one.
pub(crate) fn protected_paths(
    environments: &[PackageEnvironment],
    scope: &Scope,
    found: &ScanResult,
) -> Vec<PathBuf> {
    let mut paths = Vec::new();
    for PackageEnvironment { path, .. } in environments
        .iter()
        .filter(|environment| !environment.is_disposable)
    {
        let mut naming_it = scope
            .grants
            .iter()
            .filter(|grant| grant.path == *path)
            .peekable();
        if naming_it.peek().is_some() && naming_it.all(|grant| grant.is_workspace) {
            // The project was made a venv where it stands, with `python -m venv .`.
            paths.extend(OWN_PARTS.map(|part| path.join(part)));
        } else {
            paths.push(path.clone());
        }
    }
    let links = found
        .entries
        .iter()
        .map(|entry| &entry.path)
        .filter(|path| path.is_symlink());
    paths.extend(
        links
            .filter(|link| link.join(VENV_CONFIG).exists())
            .cloned(),
    );
    paths
}

fn bases(environment: &Path) -> io::Result<Vec<PathBuf>> {
    let Ok(interpreter) = environment.join("bin/python").canonicalize() else {
        return Ok(Vec::new());
    };
    if !interpreter.starts_with(environment) {
        return Ok(vec![interpreter]);
    }
    // A copied interpreter is traced to its install by `home`.
    let config = files::read_if_readable(&environment.join(VENV_CONFIG), MAX_CONFIG_BYTES)?;
    let Some(config) = config else {
        let is_unreadable = files::kind(&environment.join(VENV_CONFIG))?.is_some();
        return Ok(if is_unreadable {
            vec!["/".into()]
        } else {
            Vec::new()
        });
    };
    let config = String::from_utf8_lossy(&config);
    let homes = config
        .lines()
        .filter_map(|line| line.split_once('='))
        .filter(|(key, _)| key.contains("home"));
    // A home that does not exist counts too, since another reader may spell it differently.
    let real = |home: &str| {
        Path::new(home)
            .canonicalize()
            .unwrap_or_else(|_| "/".into())
    };
    Ok(homes.map(|(_, home)| real(home.trim())).collect())
}
