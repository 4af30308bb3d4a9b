//! What a shim of asdf or mise would run. Both keep each install in `installs/TOOL/VERSION`.

use std::path::{Path, PathBuf};

use crate::caller::HostEnvironment;
use crate::writable::WritableFolders;
use crate::{files, versions};

const ASDF_FILE: &str = ".tool-versions";
const MISE_FILES: [&str; 3] = ["mise.toml", ".mise.toml", ".config/mise/config.toml"];
/// mise's name for a tool, and asdf's.
const ALIASES: [[&str; 2]; 2] = [["node", "nodejs"], ["go", "golang"]];
/// Where an install keeps its programs.
const BIN_FOLDERS: [&str; 3] = ["bin", "go/bin", ""];

/// The manager's folder of installs, if this program is one of its shims.
pub(crate) fn installs_of_shim(program: &Path) -> Option<PathBuf> {
    let installs = files::root_of_shim(program)?.join("installs");
    installs.is_dir().then_some(installs)
}

/// The program of this name in a chosen version of some tool.
pub(crate) fn target(
    caller: &HostEnvironment,
    installs: &Path,
    name: &str,
    writable: &WritableFolders,
) -> Option<PathBuf> {
    let mut tools = files::names_in(installs);
    tools.sort();
    for tool in tools {
        let Some(prefix) = chosen_install(caller, &installs.join(tool), writable) else {
            continue;
        };
        let mut candidates = BIN_FOLDERS.iter().map(|bin| prefix.join(bin).join(name));
        if let Some(program) = candidates.find(|path| files::is_executable(path)) {
            return Some(program);
        }
    }
    None
}

/// The version of a tool that the nearest settings file chooses.
fn chosen_install(
    caller: &HostEnvironment,
    tool: &Path,
    writable: &WritableFolders,
) -> Option<PathBuf> {
    let name = files::name(tool);
    let mut aliases = ALIASES.into_iter();
    let names = aliases
        .find(|names| names.contains(&name))
        .unwrap_or([name; 2]);
    let mut folders = caller.folders_upward();
    folders.extend(caller.home.as_deref());
    for folder in folders {
        for file_name in MISE_FILES.into_iter().chain([ASDF_FILE]) {
            let file = folder.join(file_name);
            let Some(text) = writable.text(&file) else {
                continue;
            };
            let version = names.iter().find_map(|name| match file_name {
                ASDF_FILE => listed_version(&text, name),
                _ => files::setting(&text, name),
            });
            let Some(version) = version else {
                continue;
            };
            let prefix = versions::installed(tool, version)?;
            let is_planted = writable.contains_entry(&file) && versions::is_environment(&prefix);
            return (!is_planted).then_some(prefix);
        }
    }
    None
}

/// The first version in a line such as `nodejs 22.1.0 20.9.0`.
fn listed_version<'a>(text: &'a str, tool: &str) -> Option<&'a str> {
    let mut lines = text.lines().map(str::split_whitespace);
    lines.find_map(|mut words| {
        if words.next()? == tool {
            words.next()
        } else {
            None
        }
    })
}

#[cfg(test)]
mod tests {
    use crate::fixture::FakeHost;

    #[test]
    fn the_nearest_file_chooses_the_version() {
        let host = FakeHost::new();
        host.program("mise/shims/node", "");
        let [old, new] =
            ["20.9.0", "22.1.0"].map(|version| host.node(&format!("mise/installs/node/{version}")));
        let found = || {
            host.find(&["mise/shims"], "node")
                .unwrap()
                .map(|tool| tool.program)
        };
        assert_eq!(found(), None);
        host.file("home/.config/mise/config.toml", "[tools]\nnode = \"22\"\n");
        assert_eq!(found(), Some(new));
        host.file(
            "work/.tool-versions",
            "ruby 3\r\nnodejs 20.9.0 # pinned\r\n",
        );
        assert_eq!(found(), Some(old));
        host.file("work/.tool-versions", "nodejs ../node/20.9.0");
        assert_eq!(found(), None);
    }

    #[test]
    fn a_planted_file_picks_no_environment() {
        let host = FakeHost::new();
        host.program("asdf/shims/python", "");
        host.venv("asdf/installs/python/private", host.python("base"));
        let found = || host.find(&["asdf/shims"], "python").unwrap();
        host.file("home/.tool-versions", "python private");
        assert!(found().is_some());
        host.file("work/.tool-versions", "python private");
        assert!(found().is_none());
    }
}
