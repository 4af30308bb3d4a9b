//! The toolchains on the operator's PATH that a shell, a script or a build tool may start by name.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use crate::caller::HostEnvironment;
use crate::toolchain::Toolchain;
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
            let has_program = |folder: &&PathBuf| folder.join(names[0]).exists();
            let Some(place) = own_folders.iter().position(has_program) else {
                continue;
            };
            // One that is broken is left out, since the work may never start it. If it does, a note says why it failed.
            if let Ok(Some(tool)) = self.interpreter(names[0].as_ref(), writable)
                && !tool.bin.is_empty()
            {
                found.push((place, tool));
            }
        }
        found.sort_by_key(|(place, _)| *place);
        found.into_iter().map(|(_, tool)| tool).collect()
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
