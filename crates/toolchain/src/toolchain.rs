//! What a search finds.

use std::path::{Path, PathBuf};

use shutfast_api::Language;
use shutfast_policy::Policy;

use crate::{files, names, narrowing};

/// A program, and what it needs inside the sandbox beyond the system's folders.
#[derive(Clone, Debug)]
pub struct Toolchain {
    /// What to run in place of the name that was given: never a shim or a proxy.
    pub program: PathBuf,
    /// The paths to show at their own places. Some may lie inside a grant that the operator already made.
    pub read: Vec<PathBuf>,
    /// The folders to put first on PATH.
    pub bin: Vec<PathBuf>,
    pub env: Vec<(String, String)>,
    /// For a Python venv: its folder of modules, such as `lib/python3.12`.
    pub venv_library: Option<String>,
    /// For a Python with a user site: the packages that the operator installed with `pip install --user`.
    pub user_packages: Option<PathBuf>,
}

impl Toolchain {
    /// The usual program for a language, left for the PATH of an image or another machine to find.
    pub fn by_name(language: Language, policy: &Policy) -> Self {
        Self::system(match (language, &policy.python) {
            (Language::Python, Some(named)) => named.clone(),
            (Language::Python, None) => "python3".into(),
            (Language::JavaScript, _) => "node".into(),
            (Language::C, _) => "cc".into(),
            (Language::Cpp, _) => "c++".into(),
            (Language::Rust, _) => "rustc".into(),
            (Language::Bash | Language::Sh | Language::Java | Language::Go, _) => {
                language.name().into()
            }
        })
    }

    /// Whether this is a Python interpreter, or a program of a venv.
    pub fn is_python(&self) -> bool {
        self.venv_library.is_some() || names::is_python(files::name(&self.program))
    }

    /// The folder of the venv, if this is a program of one.
    pub fn venv(&self) -> Option<&Path> {
        self.venv_library.as_ref()?;
        files::prefix_of(&self.program)
    }

    /// For a toolchain that the work did not name, which must not bring the scripts that the user keeps beside it.
    pub fn without_unrelated_files(mut self) -> Self {
        self.read = narrowing::without_unrelated(self.read);
        self
    }

    /// A program that every sandbox can already see.
    pub(crate) fn system(program: PathBuf) -> Self {
        Self {
            program,
            read: Vec::new(),
            bin: Vec::new(),
            env: Vec::new(),
            venv_library: None,
            user_packages: None,
        }
    }
}
