//! The packages that the operator installed with `pip install --user`.

use std::path::{Path, PathBuf};

use crate::caller::HostEnvironment;
use crate::toolchain::Toolchain;
use crate::writable::WritableFolders;
use crate::{files, names};

impl HostEnvironment {
    /// Adds the user's packages to a Python that would import them on the host. Any other toolchain is unchanged.
    pub fn with_user_packages(&self, mut tool: Toolchain, writable: &[PathBuf]) -> Toolchain {
        let Some(packages) = self.user_packages(&tool) else {
            return tool;
        };
        if WritableFolders(writable).check_links_to(&packages).is_ok() {
            tool.read.push(packages.clone());
            tool.user_packages = Some(packages);
        }
        tool
    }

    /// Whether the user may have packages for some Python. It takes one look, so that most runs need no more.
    pub fn has_user_packages(&self) -> bool {
        let base = self.python_user_base.as_ref();
        base.is_some_and(|base| base.join("lib").is_dir())
    }

    fn user_packages(&self, tool: &Toolchain) -> Option<PathBuf> {
        if !names::is_python(files::name(&tool.program)) {
            return None;
        }
        let packages = self
            .python_user_base
            .as_ref()?
            .join(user_library(tool)?)
            .join("site-packages");
        packages.is_dir().then_some(packages)
    }
}

/// This Python's folder beneath the user's base, such as `lib/python3.12`, if it has a user site.
fn user_library(python: &Toolchain) -> Option<PathBuf> {
    if let Some(library) = &python.venv_library {
        let config = files::text(&python.venv()?.join("pyvenv.cfg"))?;
        let is_open = files::setting(&config, "include-system-site-packages") == Some("true");
        return is_open.then(|| library.into());
    }
    // The real file is named for its version, and so is the user's folder.
    let real = python.program.canonicalize().ok()?;
    Some(Path::new("lib").join(real.file_name()?))
}
