//! The toolchains on the operator's PATH that a shell, a script or a build tool may start by name.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use crate::caller::HostEnvironment;
use crate::toolchain::Toolchain;
use crate::writable::WritableFolders;
use crate::{files, names, standalone};

const PYTHON: [&str; 5] = ["python3", "python", "pip", "pip3", "pytest"];
/// The names of each toolchain's programs. The first is the one that is looked for on the PATH.
const TOOLCHAINS: [&[&str]; 11] = [
    &PYTHON,
    &names::NODE,
    &names::RUST,
    &names::GO,
    &names::JAVA,
    &names::RUBY,
    &["mvn"],
    &["gradle"],
    &["pnpm"],
    &["yarn"],
    &["tsc"],
];
/// The system's programs that take other programs' names from files or from a person.
const STARTERS: [&str; 21] = [
    "sh", "bash", "dash", "zsh", "fish", "ksh", "make", "gmake", "cmake", "ctest", "ninja",
    "meson", "just", "npm", "npx", "pnpm", "yarn", "mvn", "gradle", "rake", "tox",
];
/// Each is a mount at every launch, and a sandbox may have 200 in all.
const MAX_OPTIONAL_READS: usize = 100;

/// What a piece of work may start.
pub enum Mentions<'a> {
    Anything,
    /// The programs whose names are words of these texts.
    WordsOf(Vec<&'a [u8]>),
}

impl Mentions<'_> {
    pub fn includes_python(&self) -> bool {
        self.select(&[&PYTHON])[0]
    }

    /// For each of `toolchains`, whether the work may start it.
    fn select(&self, toolchains: &[&[&str]]) -> Vec<bool> {
        let Self::WordsOf(texts) = self else {
            return vec![true; toolchains.len()];
        };
        let mut selected = vec![false; toolchains.len()];
        let is_separator = |byte: &u8| !byte.is_ascii_alphanumeric() && !b"_-".contains(byte);
        for word in texts.iter().flat_map(|text| text.split(is_separator)) {
            let is_word = |name: &&str| name.as_bytes() == word;
            if STARTERS.iter().any(is_word) {
                return vec![true; toolchains.len()];
            }
            for (names, is_selected) in toolchains.iter().zip(&mut selected) {
                *is_selected |= names.iter().any(is_word);
            }
        }
        selected
    }
}

/// Whether this program may start others that its arguments do not name. `found` is its place on the host.
pub fn starts_other_programs(program: &OsStr, found: Option<&Path>) -> bool {
    let name = files::name(Path::new(program));
    let is_interpreter = names::is_python(name) || name == "node";
    // Nothing is known of a project's own scripts, or of programs under a home folder.
    let is_unknown = !found.is_some_and(files::is_system);
    STARTERS.contains(&name) || (is_unknown && !is_interpreter)
}

impl HostEnvironment {
    /// The toolchains outside the system that the work may start, in the order of the PATH.
    ///
    /// The work chooses only among well-known tools. Any other program on the PATH could be a script with a password.
    pub fn toolchains_on_path(&self, mentions: &Mentions, writable: &[PathBuf]) -> Vec<Toolchain> {
        let own_folders = self.path.iter().filter(|folder| {
            !files::SYSTEM_BINS
                .iter()
                .any(|bin| folder.as_path() == Path::new(bin))
        });
        let own_folders: Vec<_> = own_folders.collect();
        if own_folders.is_empty() {
            return Vec::new();
        }
        let known: Vec<_> = TOOLCHAINS
            .into_iter()
            .chain(standalone::SINGLE_FILE_TOOLS)
            .collect();
        let mut found = Vec::new();
        for (names, is_selected) in known.iter().zip(mentions.select(&known)) {
            if !is_selected {
                continue;
            }
            // Some installs of Python have no `python3`.
            let main_names = if *names == PYTHON {
                &names[..2]
            } else {
                &names[..1]
            };
            let locate = |name: &&'static str| {
                let place = own_folders
                    .iter()
                    .position(|folder| folder.join(name).exists())?;
                Some((place, self.optional_toolchain(name, writable)?))
            };
            found.extend(main_names.iter().find_map(locate));
        }
        found.sort_by_key(|(place, _)| *place);
        found.into_iter().map(|(_, tool)| tool).collect()
    }

    /// One that is broken, or that a run may have linked to, is left out, since the work may never start it.
    /// If it does, a note says why it failed.
    fn optional_toolchain(&self, name: &str, writable: &[PathBuf]) -> Option<Toolchain> {
        let tool = self.interpreter(name.as_ref(), writable).ok()??;
        let is_safe = |path: &PathBuf| WritableFolders(writable).check_links_to(path).is_ok();
        let is_usable = !tool.bin.is_empty() && tool.read.iter().all(is_safe);
        let tool = is_usable.then(|| tool.without_unrelated_files())?;
        (tool.read.len() <= MAX_OPTIONAL_READS).then_some(tool)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixture::FakeHost;

    #[test]
    fn code_gets_the_toolchains_that_it_names_and_a_shell_gets_all() {
        let host = FakeHost::new();
        let node = host.node("nvm");
        let python = host.python("conda");
        host.program("home/bin/deploy", "#!/bin/sh\nTOKEN=x");
        let caller = host.caller(&["home/bin", "nvm/bin", "conda/bin"]);
        let programs = |mentions| {
            let found = caller.toolchains_on_path(&mentions, &[]);
            found
                .into_iter()
                .map(|tool| tool.program)
                .collect::<Vec<_>>()
        };
        let words = |text: &'static str| Mentions::WordsOf(vec![text.as_bytes()]);
        assert_eq!(programs(Mentions::Anything), [node.clone(), python.clone()]);
        assert_eq!(programs(words("run(['make'])")), [node.clone(), python]);
        assert_eq!(programs(words("run(['node', 'x.js'])")), [node]);
        assert!(programs(words("nodes = run(['deploy'])")).is_empty());
    }

    #[test]
    fn a_mixed_prefix_shows_only_the_toolchain_and_a_managed_one_stays_whole() {
        let host = FakeHost::new();
        let read = |prefix: &str| {
            let caller = host.caller(&[&format!("{prefix}/bin")]);
            host.read(&caller.toolchains_on_path(&Mentions::Anything, &[])[0])
        };
        for prefix in ["tools", "nvm/versions/node/v22"] {
            host.node(prefix);
            host.program(&format!("{prefix}/bin/deploy"), "#!/bin/sh\nTOKEN=x");
            host.file(&format!("{prefix}/lib/deploy.sh"), "TOKEN=x");
        }
        host.link("tools/bin/npm", "../lib/node_modules/npm/package.json");
        host.link("tools/bin/alias", "deploy");
        host.file("tools/lib/node_modules/npm/npmrc", "token");
        let own = ["bin/node", "bin/npm", "lib/node_modules/npm/package.json"];
        assert_eq!(read("tools"), own.map(|part| format!("tools/{part}")));
        let whole = ["bin", "lib"].map(|part| format!("nvm/versions/node/v22/{part}"));
        assert_eq!(read("nvm/versions/node/v22"), whole);
    }

    #[test]
    fn a_folder_with_only_python_is_found() {
        let host = FakeHost::new();
        let python = host.at("own/bin/python");
        std::fs::rename(host.python("own"), &python).unwrap();
        let found = host
            .caller(&["own/bin"])
            .toolchains_on_path(&Mentions::Anything, &[]);
        assert_eq!(found[0].program, python);
    }

    #[test]
    fn only_shells_build_tools_and_unknown_programs_start_others() {
        let starts = |program: &str, found: &str| {
            starts_other_programs(program.as_ref(), Some(Path::new(found)))
        };
        assert!(starts("bash", "/usr/bin/bash"));
        assert!(starts("./build.sh", "/home/ada/project/build.sh"));
        assert!(!starts("ls", "/usr/bin/ls"));
        assert!(!starts("python3", "/home/ada/.pyenv/shims/python3"));
    }
}
