//! What a shim of Volta would run, for Node and the programs that come with it.

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::Value;

use crate::caller::HostEnvironment;
use crate::writable::WritableFolders;
use crate::{files, versions};

/// Volta's folder, if this program is one of its shims.
pub(crate) fn root_of_shim(program: &Path) -> Option<&Path> {
    let target = fs::read_link(program).ok()?;
    files::prefix_of(program).filter(|_| target.ends_with("volta-shim"))
}

/// The program of this name in the Node that the project pins, or else in the user's default.
pub(crate) fn target(
    caller: &HostEnvironment,
    root: &Path,
    name: &str,
    writable: &WritableFolders,
) -> Option<PathBuf> {
    let value_in = |file: PathBuf, pointer| {
        let document: Value = serde_json::from_str(&writable.text(&file)?).ok()?;
        document.pointer(pointer)?.as_str().map(String::from)
    };
    let mut folders = caller.folders_upward().into_iter();
    let pinned = folders.find_map(|folder| value_in(folder.join("package.json"), "/volta/node"));
    let version =
        pinned.or_else(|| value_in(root.join("tools/user/platform.json"), "/node/runtime"))?;
    let prefix = versions::installed(&root.join("tools/image/node"), &version)?;
    let program = prefix.join("bin").join(name);
    files::is_executable(&program).then_some(program)
}

#[cfg(test)]
mod tests {
    use crate::fixture::FakeHost;

    #[test]
    fn a_projects_pin_beats_the_default() {
        let host = FakeHost::new();
        host.link("volta/bin/node", host.program("volta/bin/volta-shim", ""));
        let [old, new] = ["20.9.0", "22.1.0"]
            .map(|version| host.node(&format!("volta/tools/image/node/{version}")));
        let found = || host.find(&["volta/bin"], "node").unwrap().unwrap().program;
        host.file(
            "volta/tools/user/platform.json",
            r#"{"node": {"runtime": "22.1.0"}}"#,
        );
        assert_eq!(found(), new);
        host.file("work/package.json", r#"{"volta": {"node": "20.9.0"}}"#);
        assert_eq!(found(), old);
    }
}
