//! The packages that a Python has, read from its folders, since nothing of it may run outside a sandbox.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use crate::files;
use crate::python::libraries;
use crate::toolchain::Toolchain;

const MAX_NAME_BYTES: usize = 64;

impl Toolchain {
    /// The names of this Python's installed distributions, as pip normalises them. A layout that is not known
    /// here gives too few.
    pub fn python_distributions(&self) -> BTreeSet<String> {
        let mut folders = Vec::new();
        let mut sees_base = true;
        if self.venv_library.is_some()
            && let Some(venv) = files::prefix_of(&self.program)
        {
            folders.extend(libraries(venv).map(|lib| venv.join(lib).join("site-packages")));
            let settings = files::text(&venv.join("pyvenv.cfg")).unwrap_or_default();
            sees_base = files::setting(&settings, "include-system-site-packages") == Some("true");
        }
        if sees_base {
            folders.extend(base_folders(&self.program).unwrap_or_default());
        }
        folders
            .iter()
            .flat_map(|folder| files::names_in(folder))
            .filter_map(|entry| distribution_name(&entry))
            .collect()
    }
}

/// Where the install behind `program` keeps packages, in CPython's, Debian's and Fedora's layouts.
fn base_folders(program: &Path) -> Option<Vec<PathBuf>> {
    let real = program.canonicalize().ok()?;
    let prefix = files::prefix_of(&real)?;
    let version = files::name(&real);
    let mut folders = vec![prefix.join("lib/python3/dist-packages")];
    for lib in ["lib", "lib64", "local/lib", "local/lib64"] {
        let library = prefix.join(lib).join(version);
        folders.push(library.join("dist-packages"));
        // In Debian's /usr/local/lib, this name belongs to a Python that was built there.
        if !library.join("dist-packages").exists() {
            folders.push(library.join("site-packages"));
        }
    }
    Some(folders)
}

/// Gives `scikit-learn` for `scikit_learn-1.5.0.dist-info`.
fn distribution_name(entry: &str) -> Option<String> {
    let stem = entry
        .strip_suffix(".dist-info")
        .or_else(|| entry.strip_suffix(".egg-info"))?;
    let name = stem.split('-').next()?.replace(['_', '.'], "-");
    let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || byte == b'-';
    let is_valid = (1..=MAX_NAME_BYTES).contains(&name.len()) && name.bytes().all(is_allowed);
    is_valid.then(|| name.to_ascii_lowercase())
}
