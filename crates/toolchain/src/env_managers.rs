//! What a shim of pyenv would run, or one of the managers that copy its layout.

use std::path::{Path, PathBuf};

use shutfast_api::Error;
use shutfast_api::text::{quoted, shell_word, visible};

use crate::caller::{HostEnvironment, VERSION_VARIABLES};
use crate::writable::WritableFolders;
use crate::{files, versions};

/// A manager that keeps `shims` and `versions` in one root folder.
pub(crate) struct EnvManager {
    name: &'static str,
    /// Its shims set this variable.
    root_variable: &'static str,
    version_variable: &'static str,
    version_file: &'static str,
}

const MANAGERS: [EnvManager; 4] = [
    EnvManager {
        name: "pyenv",
        root_variable: "PYENV_ROOT",
        version_variable: VERSION_VARIABLES[0],
        version_file: ".python-version",
    },
    EnvManager {
        name: "rbenv",
        root_variable: "RBENV_ROOT",
        version_variable: VERSION_VARIABLES[1],
        version_file: ".ruby-version",
    },
    EnvManager {
        name: "nodenv",
        root_variable: "NODENV_ROOT",
        version_variable: VERSION_VARIABLES[2],
        version_file: ".node-version",
    },
    EnvManager {
        name: "goenv",
        root_variable: "GOENV_ROOT",
        version_variable: VERSION_VARIABLES[3],
        version_file: ".go-version",
    },
];

/// The manager and its root folder, if this program is one of its shims.
pub(crate) fn of_shim(program: &Path) -> Option<(&'static EnvManager, &Path)> {
    let root = files::root_of_shim(program)?;
    let text = files::text(program)?;
    let mut managers = MANAGERS.iter();
    let manager = managers.find(|manager| text.contains(manager.root_variable))?;
    Some((manager, root))
}

/// The chosen version's program, or `None` where the manager would go on along PATH.
pub(crate) fn target(
    caller: &HostEnvironment,
    manager: &EnvManager,
    root: &Path,
    name: &str,
    writable: &WritableFolders,
) -> Result<Option<PathBuf>, Error> {
    let EnvManager {
        name: manager_name,
        version_variable,
        version_file,
        ..
    } = manager;
    let choice = chosen(caller, manager, root, writable);
    let mut missing = None;
    for version in &choice.versions {
        if version == "system" {
            return Ok(None);
        }
        let Some(prefix) = versions::installed(&root.join("versions"), version) else {
            missing = missing.or(Some(version));
            continue;
        };
        if choice.is_from_writable_file && versions::is_environment(&prefix) {
            return Err(Error::invalid(
                format!(
                    "a {version_file} in a writable folder picks the environment {}, and an earlier run \
                     may have written it",
                    quoted(version)
                ),
                format!(
                    "if you mean it, set {version_variable}={}",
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
            "{manager_name} is set to version {}, which is not installed",
            quoted(version)
        ),
        format!(
            "install it with `{manager_name} install`, or set {version_variable} to one of `{manager_name} versions`"
        ),
    ))
}

/// The versions that the manager would try, in order.
#[derive(Default)]
struct VersionChoice {
    versions: Vec<String>,
    /// A workload could have written the file that names them.
    is_from_writable_file: bool,
}

fn chosen(
    caller: &HostEnvironment,
    manager: &EnvManager,
    root: &Path,
    writable: &WritableFolders,
) -> VersionChoice {
    if let Some(variable) = caller.chosen_versions.get(manager.version_variable) {
        return VersionChoice {
            versions: variable.split(':').map(String::from).collect(),
            is_from_writable_file: false,
        };
    }
    let local = caller
        .folders_upward()
        .into_iter()
        .map(|folder| folder.join(manager.version_file));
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
        if let Some(version) = variable {
            caller
                .chosen_versions
                .insert("PYENV_VERSION", version.into());
        }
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

    #[test]
    fn rbenv_has_a_version_file_of_its_own() {
        let host = FakeHost::new();
        host.program("rbenv/shims/ruby", "#!/bin/sh\nexport RBENV_ROOT=x");
        let ruby = host.program("rbenv/versions/3.3.1/bin/ruby", "");
        host.file("rbenv/versions/3.3.1/lib/ruby/x", "");
        host.file("work/.ruby-version", "3.3.1\n");
        let tool = host.find(&["rbenv/shims"], "ruby").unwrap().unwrap();
        assert_eq!(tool.program, ruby);
    }
}
