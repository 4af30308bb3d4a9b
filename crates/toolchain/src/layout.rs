//! The parts of an install that a sandbox is shown.

use std::fs;
use std::path::{Path, PathBuf};

use crate::caller::HostEnvironment;
use crate::files::{self, COMMON_FOLDERS, has_real_entry};
use crate::narrowing;
use crate::toolchain::Toolchain;

/// Settings that can hold a password, in folders that are otherwise shown. Java 8 keeps its own in `lib`.
const PRIVATE_SETTINGS: [&str; 5] = [
    "jre/lib/management",
    "jre/lib/net.properties",
    "lib/management",
    "lib/net.properties",
    "lib/node_modules/npm/npmrc",
];

/// What an install holds, relative to its prefix.
#[derive(Default)]
pub(crate) struct InstallLayout {
    /// What is shown beside the common folders.
    pub extra: &'static [&'static str],
    /// All that is shown where the prefix is shared, as a home is.
    pub own: Vec<String>,
    /// The variable that names the prefix.
    pub variable: Option<&'static str>,
}

impl InstallLayout {
    /// The toolchain that shows these parts of the install at `prefix`. `None` if its files cannot be told from
    /// the user's.
    pub(crate) fn grant(
        self,
        caller: &HostEnvironment,
        prefix: &Path,
        program: &Path,
    ) -> Option<Toolchain> {
        let mut parts = self.own;
        if !caller.is_shared(&prefix.canonicalize().ok()?) {
            parts = COMMON_FOLDERS
                .iter()
                .chain(self.extra)
                .map(|part| part.to_string())
                .collect();
            if has_real_entry(prefix, "conda-meta") {
                parts.extend(["share".into(), "ssl".into()]);
            }
        } else if parts.is_empty() {
            return None;
        }
        let shown = parts
            .iter()
            .filter(|part| has_real_entry(prefix, part) || is_alias_of_lib(prefix, part));
        let mut read: Vec<PathBuf> = shown.map(|part| prefix.join(part)).collect();
        let private = PRIVATE_SETTINGS.map(|part| prefix.join(part));
        let private: Vec<_> = private
            .into_iter()
            .filter(|path| may_hold_secret(path))
            .collect();
        read = narrowing::without(read, &private);
        if !read.iter().any(|part| program.starts_with(part)) {
            read.push(program.to_owned());
        }
        let mut env = Vec::new();
        if let Some(name) = self.variable
            && let Some(value) = prefix.to_str()
        {
            env.push((name.into(), value.into()));
        }
        let bin = vec![prefix.join("bin")];
        Some(Toolchain {
            read,
            bin,
            env,
            ..Toolchain::system(program.to_owned())
        })
    }
}

/// Leaving a file out costs a mount for each of its neighbours, and a packager's `npmrc` sets only the prefix.
fn may_hold_secret(settings: &Path) -> bool {
    let is_harmless = |line: &str| {
        line.split('=')
            .next()
            .is_some_and(|key| matches!(key.trim(), "" | "prefix"))
    };
    settings.is_dir() || files::text(settings).is_some_and(|text| !text.lines().all(is_harmless))
}

/// Whether `part` is a venv's link from `lib64` to `lib`. Fedora's Python imports through that link.
fn is_alias_of_lib(prefix: &Path, part: &str) -> bool {
    part == "lib64"
        && fs::read_link(prefix.join(part)).is_ok_and(|target| target == Path::new("lib"))
        && has_real_entry(prefix, "lib")
}
