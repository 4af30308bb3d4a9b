//! Programs that belong to no interpreter's install: single files, and packages that npm installed for the user.

use std::fs;
use std::path::{Path, PathBuf};

use crate::files;
use crate::toolchain::Toolchain;

/// Well-known tools that are one compiled file, each with the files that it runs or that run it.
pub(crate) const SINGLE_FILE_TOOLS: [&[&str]; 5] = [
    &["uv", "uvx"],
    &["bun", "bunx"],
    &["deno"],
    &["ruff"],
    &["just"],
];

/// The toolchain of a program of either kind. The folder that holds the program is the user's, and is not shown.
pub(crate) fn containing(program: &Path) -> Option<Toolchain> {
    let read = single_files(program).or_else(|| npm_package(program))?;
    Some(Toolchain {
        read,
        bin: vec![program.parent()?.to_owned()],
        ..Toolchain::system(program.to_owned())
    })
}

fn single_files(program: &Path) -> Option<Vec<PathBuf>> {
    let name = files::name(program);
    let mut tools = SINGLE_FILE_TOOLS.iter();
    let names = tools.find(|names| names.contains(&name))?;
    if !files::is_compiled(program) {
        return None;
    }
    let paths = names.iter().map(|name| program.with_file_name(name));
    Some(paths.filter(|path| files::is_compiled(path)).collect())
}

/// The link that `npm install --global` made in `bin`, and the package that it leads into.
fn npm_package(program: &Path) -> Option<Vec<PathBuf>> {
    let target = fs::read_link(program).ok()?;
    let script = target.strip_prefix("../lib/node_modules").ok()?;
    let is_scoped = script.to_str()?.starts_with('@');
    let name: PathBuf = script
        .components()
        .take(1 + usize::from(is_scoped))
        .collect();
    let package = format!("lib/node_modules/{}", name.to_str()?);
    let prefix = files::prefix_of(program)?;
    // A package that `npm link` made leads to the user's own source.
    if !files::has_real_entry(prefix, &format!("{package}/package.json")) {
        return None;
    }
    let package = prefix.join(package);
    let real_modules = prefix.canonicalize().ok()?.join("lib/node_modules");
    let stays_inside = package.canonicalize().ok()?.starts_with(real_modules)
        && program
            .canonicalize()
            .ok()?
            .starts_with(package.canonicalize().ok()?);
    stays_inside.then(|| vec![program.to_owned(), package])
}

#[cfg(test)]
mod tests {
    use crate::fixture::FakeHost;

    #[test]
    fn a_compiled_tool_is_shown_alone_and_a_script_of_its_name_is_not() {
        let host = FakeHost::new();
        host.program("home/.local/bin/uv", "\x7fELF");
        host.program("home/.local/bin/uvx", "\x7fELF");
        host.program("home/.local/bin/deno", "#!/bin/sh\nTOKEN=x");
        let uv = host.find(&["home/.local/bin"], "uv").unwrap().unwrap();
        assert_eq!(
            host.read(&uv),
            ["home/.local/bin/uv", "home/.local/bin/uvx"]
        );
        assert!(host.find(&["home/.local/bin"], "deno").unwrap().is_none());
    }

    #[test]
    fn an_npm_program_brings_its_package_and_no_other() {
        let host = FakeHost::new();
        host.file("npm/lib/node_modules/@a/tool/package.json", "");
        host.program("npm/lib/node_modules/@a/tool/cli.js", "");
        host.link("npm/bin/tool", "../lib/node_modules/@a/tool/cli.js");
        let tool = host.find(&["npm/bin"], "tool").unwrap().unwrap();
        assert_eq!(
            host.read(&tool),
            ["npm/bin/tool", "npm/lib/node_modules/@a/tool"]
        );

        host.file("private/package.json", "");
        host.program("private/cli.js", "");
        host.link(
            "npm/bin/upward",
            "../lib/node_modules/@a/tool/../../../../../private/cli.js",
        );
        host.link("npm/lib/node_modules/linked", host.at("private"));
        host.link("npm/bin/linked", "../lib/node_modules/linked/cli.js");
        for name in ["upward", "linked"] {
            assert!(host.find(&["npm/bin"], name).unwrap().is_none(), "{name}");
        }
    }
}
