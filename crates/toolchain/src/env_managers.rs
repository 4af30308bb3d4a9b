//! What a pyenv shim would run.

use std::path::{Component, Path, PathBuf};

use shutfast_api::Error;
use shutfast_api::text::{quoted, shell_word, visible};

use crate::caller::HostEnvironment;
use crate::files;
use crate::writable::WritableFolders;

/// pyenv's root, if this program is one of its shims.
pub(crate) fn root_of(program: &Path) -> Option<&Path> {
    let root = program
        .parent()
        .filter(|shims| shims.ends_with("shims"))?
        .parent()?;
    // rbenv and nodenv have the same layout, but other version files.
    files::text(program)?.contains("PYENV_ROOT").then_some(root)
}

/// The chosen version's program, or `None` where pyenv would go on along PATH.
pub(crate) fn target(
    caller: &HostEnvironment,
    root: &Path,
    name: &str,
    writable: &WritableFolders,
) -> Result<Option<PathBuf>, Error> {
    let choice = chosen(caller, root, writable);
    let mut missing = None;
    for version in &choice.versions {
        if version == "system" {
            return Ok(None);
        }
        let Some(prefix) = installed(&root.join("versions"), version) else {
            missing = missing.or(Some(version));
            continue;
        };
        // A plain version holds what anyone can download; an environment may hold private code.
        if choice.is_from_writable_file
            && (prefix.join("pyvenv.cfg").exists() || prefix.join("conda-meta").exists())
        {
            return Err(Error::invalid(
                format!(
                    "a .python-version in a writable folder picks the environment {}, and an earlier run \
                     may have written it",
                    quoted(version)
                ),
                format!(
                    "if you mean it, set PYENV_VERSION={}",
                    visible(&shell_word(version))
                ),
            ));
        }
        let program = prefix.join("bin").join(name);
        if files::is_executable(&program) {
            return Ok(Some(program));
        }
    }
    let Some(version) = missing else {
        return Ok(None);
    };
    Err(Error::invalid(
        format!(
            "pyenv is set to version {}, which is not installed",
            quoted(version)
        ),
        "install it with `pyenv install`, or set PYENV_VERSION to one of `pyenv versions`",
    ))
}

/// The versions that pyenv would try, in order.
#[derive(Default)]
struct VersionChoice {
    versions: Vec<String>,
    /// A workload could have written the file that names them.
    is_from_writable_file: bool,
}

fn chosen(caller: &HostEnvironment, root: &Path, writable: &WritableFolders) -> VersionChoice {
    if let Some(variable) = &caller.pyenv_version {
        return VersionChoice {
            versions: variable.split(':').map(String::from).collect(),
            is_from_writable_file: false,
        };
    }
    let local = caller
        .folders_upward()
        .into_iter()
        .map(|folder| folder.join(".python-version"));
    for file in local.chain([root.join("version")]) {
        let Some(text) = writable.text(&file) else {
            continue;
        };
        let words = text
            .lines()
            .filter_map(|line| line.split_whitespace().next());
        let versions: Vec<_> = words
            .filter(|word| !word.starts_with('#'))
            .map(String::from)
            .collect();
        if !versions.is_empty() {
            return VersionChoice {
                versions,
                is_from_writable_file: writable.contains_entry(&file),
            };
        }
    }
    VersionChoice::default()
}

/// The version of that name, or else the newest release that starts with it, as 3.12.4 does with 3.12.
fn installed(versions: &Path, version: &str) -> Option<PathBuf> {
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixture::FakeHost;

    fn host() -> FakeHost {
        let host = FakeHost::new();
        host.program("pyenv/shims/python3", "#!/bin/sh\nexport PYENV_ROOT=x");
        for prefix in [
            "pyenv/versions/3.9.1",
            "pyenv/versions/3.12.9",
            "pyenv/versions/3.12.10",
            "later",
        ] {
            host.python(prefix);
        }
        host
    }

    fn python(host: &FakeHost, variable: Option<&str>) -> Result<PathBuf, Error> {
        let mut caller = host.caller(&["pyenv/shims", "later/bin"]);
        caller.pyenv_version = variable.map(String::from);
        Ok(caller
            .interpreter("python3".as_ref(), &[host.at("work")])?
            .unwrap()
            .program)
    }

    #[test]
    fn the_variable_beats_the_local_file_which_beats_the_global_one() {
        let host = host();
        let is = |variable, prefix| {
            assert!(
                python(&host, variable)
                    .unwrap()
                    .starts_with(host.at(prefix))
            )
        };
        is(None, "later");
        host.file("pyenv/version", "3.9.1\n");
        is(None, "pyenv/versions/3.9.1");
        host.file("work/.python-version", "# pinned\r\n3.12\r\n");
        is(None, "pyenv/versions/3.12.10");
        is(Some("2.7:3.12.9"), "pyenv/versions/3.12.9");
        is(Some("system"), "later");
    }

    #[test]
    fn a_planted_file_picks_no_path_and_no_environment() {
        let host = host();
        host.venv("pyenv/versions/secret", host.at("later/bin/python3"));
        host.link("pyenv/versions/secret/bin/python3", "python");
        for version in [
            "../../later",
            host.at("later").to_str().unwrap(),
            "secret",
            "3.1",
        ] {
            host.file("work/.python-version", version);
            assert!(python(&host, None).is_err(), "{version}");
        }
        assert!(python(&host, Some("secret")).is_ok());
    }
}
