//! What to tell the operator to grant, so that a program from outside the system runs. Nothing here makes a grant.

use std::path::{Path, PathBuf};

use crate::caller::HostEnvironment;
use crate::files::COMMON_FOLDERS;
use crate::search::without_redundant;
use crate::writable::WritableFolders;
use crate::{files, names};

/// What a Homebrew program loads from its prefix. `etc` and `var` hold the user's settings and data.
const HOMEBREW_FOLDERS: [&str; 5] = ["Cellar", "bin", "lib", "opt", "share"];

impl HostEnvironment {
    /// The files and folders that a program needs beyond the system's: itself, its package and its interpreter.
    pub fn folders_needed_by(&self, program: &Path) -> Vec<PathBuf> {
        let mut needed = self.own_files(program);
        if let Some(interpreter) = self.interpreter_of(program) {
            needed.extend(self.own_files(&interpreter));
            needed.extend(self.user_packages_for(program, &interpreter));
        }
        without_redundant(needed)
    }

    fn own_files(&self, program: &Path) -> Vec<PathBuf> {
        let writable = WritableFolders(&[]);
        if let Ok(Some(target)) = self.resolve_shims(program.as_os_str(), &writable)
            && let Ok(Some(tool)) = self.find_toolchain(&target, &writable)
        {
            return tool.read;
        }
        let mut needed = vec![program.to_owned()];
        if let Ok(real) = program.canonicalize() {
            needed.extend(self.package_of(&real));
        }
        needed
    }

    /// The folders that came with a program, whose path has no links.
    fn package_of(&self, real: &Path) -> Vec<PathBuf> {
        let existing = |prefix: &Path, parts: &[&str]| -> Vec<PathBuf> {
            let paths = parts.iter().map(|part| prefix.join(part));
            paths.filter(|path| path.is_dir()).collect()
        };
        let outermost = |name| {
            real.ancestors()
                .filter(|folder| folder.ends_with(name))
                .last()
        };
        // pnpm, Yarn and Bun keep a package's dependencies beside it.
        if let Some(modules) = outermost("node_modules") {
            return vec![modules.to_owned()];
        }
        if let Some(prefix) = outermost("Cellar").and_then(Path::parent) {
            return existing(prefix, &HOMEBREW_FOLDERS);
        }
        let prefix = files::prefix_of(real);
        let Some(folder) = prefix
            .or(real.parent())
            .filter(|folder| !self.is_shared(folder))
        else {
            return Vec::new();
        };
        match prefix {
            // Such as ~/.cargo or ~/go, whose `bin` holds unrelated programs.
            Some(_) if existing(folder, &COMMON_FOLDERS).len() == 1 => Vec::new(),
            Some(_) => existing(folder, &[&COMMON_FOLDERS[..], &["share"]].concat()),
            None => vec![folder.to_owned()],
        }
    }

    /// The program that a script's `#!` line names.
    fn interpreter_of(&self, script: &Path) -> Option<PathBuf> {
        let text = files::text(script)?;
        let line = text.strip_prefix("#!")?.lines().next()?;
        let is_interpreter = |word: &&str| !word.ends_with("/env") && !word.starts_with('-');
        let name = line.split_whitespace().find(is_interpreter)?;
        self.locate(name.as_ref())
    }

    /// The user's packages, for a script that `pip install --user` made.
    fn user_packages_for(&self, script: &Path, interpreter: &Path) -> Option<PathBuf> {
        let base = self.python_user_base.as_ref()?;
        if !script.starts_with(base) || !names::is_python(files::name(interpreter)) {
            return None;
        }
        let tool = self
            .find_toolchain(interpreter, &WritableFolders(&[]))
            .ok()??;
        self.with_user_packages(tool, &[]).user_packages
    }
}

#[cfg(test)]
mod tests {
    use crate::fixture::FakeHost;

    fn needed(host: &FakeHost, path: &[&str], program: &str) -> Vec<String> {
        let paths = host.caller(path).folders_needed_by(&host.at(program));
        host.relative(&paths)
    }

    #[test]
    fn a_script_needs_its_packages_and_its_interpreter() {
        let host = FakeHost::new();
        host.node("nvm");
        let script = host.program(
            "home/.bun/global/node_modules/tool/cli.js",
            "#!/usr/bin/env -S node --flag\n",
        );
        host.link("home/.bun/bin/tool", script);
        assert_eq!(
            needed(&host, &["nvm/bin"], "home/.bun/bin/tool"),
            [
                "home/.bun/bin/tool",
                "home/.bun/global/node_modules",
                "nvm/bin",
                "nvm/lib"
            ]
        );
    }

    #[test]
    fn a_folder_of_unrelated_programs_is_never_needed_whole() {
        let host = FakeHost::new();
        for program in [
            "home/bin/tool",
            "home/.local/bin/tool",
            "home/.cargo/bin/tool",
            "home/tool",
        ] {
            host.program(program, "");
            assert_eq!(needed(&host, &[], program), [program]);
        }
    }

    #[test]
    fn an_unpacked_release_needs_its_libraries() {
        let host = FakeHost::new();
        host.program("home/julia/bin/julia", "");
        host.file("home/julia/lib/x", "");
        host.file("home/julia/etc/token", "");
        assert_eq!(
            needed(&host, &[], "home/julia/bin/julia"),
            ["home/julia/bin", "home/julia/lib"]
        );
    }
}
