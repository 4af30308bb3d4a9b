//! The operator's environment, which decides what a program's name means.

use std::collections::BTreeMap;
use std::env;
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};

use crate::files;

/// The variables that choose a version in pyenv, rbenv, nodenv and goenv.
pub(crate) const VERSION_VARIABLES: [&str; 4] = [
    "PYENV_VERSION",
    "RBENV_VERSION",
    "NODENV_VERSION",
    "GOENV_VERSION",
];

#[derive(Clone, Debug, Default)]
pub struct HostEnvironment {
    pub path: Vec<PathBuf>,
    pub home: Option<PathBuf>,
    pub cwd: Option<PathBuf>,
    /// The values of those version variables that are set.
    pub chosen_versions: BTreeMap<&'static str, String>,
    /// Where `pip install --user` puts packages.
    pub python_user_base: Option<PathBuf>,
    pub rustup_home: Option<PathBuf>,
    pub rustup_toolchain: Option<String>,
    pub java_home: Option<PathBuf>,
}

impl HostEnvironment {
    pub fn from_process() -> Self {
        let folder = |name| {
            env::var_os(name)
                .map(PathBuf::from)
                .filter(|path| path.is_absolute())
        };
        let text = |name| env::var(name).ok().filter(|value| !value.is_empty());
        let path =
            env::var_os("PATH").unwrap_or_else(|| OsString::from(files::SYSTEM_BINS.join(":")));
        Self {
            // A relative entry would let the working folder, often the workspace, choose the program.
            path: env::split_paths(&path)
                .filter(|entry| entry.is_absolute())
                .collect(),
            home: folder("HOME"),
            // A working folder that was removed has no version files to find.
            cwd: env::current_dir().ok(),
            chosen_versions: VERSION_VARIABLES
                .into_iter()
                .filter_map(|name| Some((name, text(name)?)))
                .collect(),
            python_user_base: match text("PYTHONNOUSERSITE") {
                Some(_) => None,
                None => folder("PYTHONUSERBASE").or_else(|| Some(folder("HOME")?.join(".local"))),
            },
            rustup_home: folder("RUSTUP_HOME"),
            rustup_toolchain: text("RUSTUP_TOOLCHAIN"),
            java_home: folder("JAVA_HOME"),
        }
    }

    /// Where the operator's shell would find the program.
    pub fn locate(&self, program: &OsStr) -> Option<PathBuf> {
        self.matches(program).next()
    }

    /// Every executable that the name could mean, best first, each as an absolute path.
    pub(crate) fn matches<'a>(&'a self, program: &'a OsStr) -> impl Iterator<Item = PathBuf> + 'a {
        let candidates: Vec<PathBuf> = if Path::new(program).is_absolute() {
            vec![program.into()]
        } else if !has_slash(program) {
            self.path
                .iter()
                .map(|folder| folder.join(program))
                .collect()
        } else if let Some(cwd) = &self.cwd {
            vec![cwd.join(program)]
        } else {
            Vec::new()
        };
        candidates
            .into_iter()
            .filter(|path| files::is_executable(path))
            .filter_map(|path| files::without_dots(&path))
    }

    /// The working folder and those above it, where version files are looked for.
    pub(crate) fn folders_upward(&self) -> Vec<&Path> {
        match &self.cwd {
            Some(cwd) => cwd.ancestors().collect(),
            None => Vec::new(),
        }
    }

    /// Whether a prefix, given as a real path, holds more than one install: its `bin` and `lib`
    /// are then the user's own.
    pub(crate) fn is_shared(&self, prefix: &Path) -> bool {
        let home = self.home.as_ref().and_then(|home| home.canonicalize().ok());
        home.is_some_and(|home| home.starts_with(prefix))
            || prefix.ends_with(".local")
            || prefix.parent() == Some(Path::new("/home"))
            || ["/", "/root", "/home", "/opt"]
                .iter()
                .any(|shared| prefix == Path::new(shared))
    }
}

pub(crate) fn has_slash(program: &OsStr) -> bool {
    program.as_encoded_bytes().contains(&b'/')
}

#[cfg(test)]
mod tests {
    use crate::fixture::FakeHost;

    #[test]
    fn locate_skips_what_cannot_be_run() {
        let host = FakeHost::new();
        host.file("a/tool", "");
        host.file("b/tool/inner", "");
        let tool = host.program("c/tool", "");
        let caller = host.caller(&["a", "b", "c"]);
        assert_eq!(caller.locate("tool".as_ref()), Some(tool.clone()));
        assert_eq!(caller.locate("../c/./tool".as_ref()), Some(tool));
        assert_eq!(caller.locate("".as_ref()), None);
    }
}
