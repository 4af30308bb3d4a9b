//! The installs that a version manager keeps, in a folder for each version.

use std::path::{Component, Path, PathBuf};

use crate::files;

/// The version of that name, or else the newest release that starts with it, as 3.12.4 does with 3.12.
pub(crate) fn installed(versions: &Path, version: &str) -> Option<PathBuf> {
    if version.is_empty()
        || !Path::new(version)
            .components()
            .all(|part| matches!(part, Component::Normal(_)))
    {
        return None;
    }
    let version = version
        .strip_prefix("python-")
        .filter(|_| !versions.join(version).is_dir())
        .unwrap_or(version);
    if versions.join(version).is_dir() {
        return Some(versions.join(version));
    }
    let releases = files::names_in(versions).into_iter().filter_map(|name| {
        let rest = name.strip_prefix(version)?.strip_prefix('.')?;
        let numbers: Vec<u32> = rest
            .split('.')
            .map(|number| number.parse().ok())
            .collect::<Option<_>>()?;
        Some((numbers, name))
    });
    releases.max().map(|(_, name)| versions.join(name))
}

/// A plain version holds what anyone can download, but an environment may hold private code.
pub(crate) fn is_environment(prefix: &Path) -> bool {
    prefix.join("pyvenv.cfg").exists() || prefix.join("conda-meta").exists()
}
