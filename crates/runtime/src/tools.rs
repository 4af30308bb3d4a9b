//! Which interpreters and compilers a step gets, and the environment that they need.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};

use shutfast_api::{Error, Language};
use shutfast_backends::{Layout, capabilities_for};
use shutfast_policy::Policy;
use shutfast_toolchain::{HostEnvironment, Toolchain};

use crate::request::Work;

const SYSTEM_PATH: &str = "/usr/local/bin:/usr/bin:/bin";
/// Unbuffered, Python's output is live, and is not lost when a limit ends the run.
const FIXED_ENV: [(&str, &str); 2] = [("LANG", "C.UTF-8"), ("PYTHONUNBUFFERED", "1")];

/// The interpreters of one of a server's profiles. They are found once, from the operator's config alone, so
/// that nothing in a request can bring a host folder into a sandbox.
pub struct Tools {
    by_language: BTreeMap<Language, Toolchain>,
    pub implicit_reads: Vec<PathBuf>,
}

/// The toolchains of one step of a run.
pub(crate) struct StepTools {
    /// What runs the work, if that is a known interpreter or compiler.
    pub main: Option<Toolchain>,
    /// Those that the operator named, which are there for whatever the work starts.
    others: Vec<Toolchain>,
    /// A granted folder on the caller's PATH that holds the program.
    pub granted_bin: Option<PathBuf>,
}

impl Tools {
    pub fn find(policy: &Policy) -> Result<Self, Error> {
        if !capabilities_for(policy).uses_host_programs() {
            let by_language = Language::ALL
                .iter()
                .map(|language| (*language, Toolchain::by_name(*language, policy)));
            return Ok(Self {
                by_language: by_language.collect(),
                implicit_reads: Vec::new(),
            });
        }
        let path =
            std::env::split_paths(policy.env.get("PATH").map_or(SYSTEM_PATH, String::as_str));
        let caller = HostEnvironment {
            path: path.filter(|entry| entry.is_absolute()).collect(),
            cwd: None,
            java_home: None,
            ..HostEnvironment::from_process()
        };
        let writable = policy.writable_paths();
        let mut by_language = BTreeMap::new();
        for language in Language::ALL.iter().copied() {
            let is_required = language == Language::Python && policy.python.is_some();
            match caller.toolchain(language, policy.python.as_deref(), &writable) {
                Ok(tool) => {
                    by_language.insert(language, tool);
                }
                Err(error) if is_required => return Err(error),
                // A request for this language is told that it is not installed.
                Err(_) => {}
            }
        }
        let implicit_reads = by_language
            .values()
            .flat_map(|tool| tool.read.iter().cloned())
            .collect();
        Ok(Self {
            by_language,
            implicit_reads,
        })
    }

    pub fn languages(&self) -> Vec<Language> {
        self.by_language.keys().copied().collect()
    }

    pub fn for_language(&self, language: Language) -> Result<Toolchain, Error> {
        self.by_language.get(&language).cloned().ok_or_else(|| {
            Error::invalid(
                format!("{language} is not installed on this server"),
                "GET /v1/runtime lists the languages that are",
            )
        })
    }

    pub(crate) fn for_work(&self, work: &Work) -> Result<StepTools, Error> {
        let main = match work {
            Work::Code { language, .. } => Some(self.for_language(*language)?),
            Work::Command(argv) => {
                program_of(argv)?;
                None
            }
        };
        let outside_system = self.by_language.values();
        let outside_system = outside_system.filter(|tool| !tool.bin.is_empty());
        Ok(StepTools {
            main,
            others: outside_system.cloned().collect(),
            granted_bin: None,
        })
    }
}

impl StepTools {
    /// Finds what the caller's own shell would run, unless the policy names a Python.
    pub fn on_callers_path(
        caller: &HostEnvironment,
        policy: &Policy,
        work: &Work,
    ) -> Result<Self, Error> {
        let writable = policy.writable_paths();
        let mut others = Vec::new();
        if let Some(named) = policy.python.as_deref() {
            others.push(caller.toolchain(Language::Python, Some(named), &writable)?);
        }
        let named_python = others.first();
        let mut granted_bin = None;
        let main = match work {
            Work::Code { language, .. } => match named_python {
                Some(python) if *language == Language::Python => Some(python.clone()),
                _ => Some(caller.toolchain(*language, None, &writable)?),
            },
            Work::Command(argv) => {
                let program = program_of(argv)?;
                let is_bare = !program.as_encoded_bytes().contains(&b'/');
                if is_bare {
                    granted_bin = granted_folder(caller, policy, program);
                }
                let is_in = |python: &Toolchain| {
                    is_bare && python.bin.iter().any(|bin| bin.join(program).exists())
                };
                match named_python {
                    Some(python) if program == "python" || program == "python3" => {
                        Some(python.clone())
                    }
                    // A program such as that Python's own pip comes first on the PATH.
                    Some(python) if is_in(python) => None,
                    _ => caller.interpreter(program, &writable)?,
                }
            }
        };
        Ok(Self {
            main,
            others,
            granted_bin,
        })
    }

    /// Those that the operator named come first.
    pub fn all(&self) -> impl Iterator<Item = &Toolchain> {
        self.others.iter().chain(self.main.as_slice())
    }

    pub fn in_path_order(&self) -> Vec<&Toolchain> {
        self.main.as_slice().iter().chain(&self.others).collect()
    }

    /// The name of the program, for work that another server starts.
    pub fn program_name(&self, work: &Work) -> OsString {
        match (work, &self.main) {
            (Work::Command(argv), _) => argv[0].clone(),
            (Work::Code { .. }, Some(tool)) => tool.program.clone().into(),
            (Work::Code { .. }, None) => OsString::new(),
        }
    }
}

/// The environment that every program starts with. The first of `tools` comes first on the PATH.
pub(crate) fn base_environment(
    layout: &Layout,
    tools: &[&Toolchain],
    granted_bin: Option<&Path>,
) -> BTreeMap<String, String> {
    let mut env: BTreeMap<String, String> = layout.env.iter().cloned().collect();
    env.extend(FIXED_ENV.map(|(name, value)| (name.into(), value.into())));
    let text = |folder: &Path| folder.to_string_lossy().into_owned();
    let bins = tools.iter().flat_map(|tool| &tool.bin);
    let mut search: Vec<_> = bins.map(|folder| text(folder)).collect();
    search.dedup();
    if let Some(system) = env.remove("PATH") {
        search.push(system);
    }
    if let Some(folder) = granted_bin {
        search.push(text(folder));
    }
    env.insert("PATH".into(), search.join(":"));
    env.extend(tools.iter().rev().flat_map(|tool| tool.env.iter().cloned()));
    env
}

fn program_of(argv: &[OsString]) -> Result<&OsString, Error> {
    let program = argv.first().filter(|program| !program.is_empty());
    program.ok_or_else(|| Error::invalid("the command is empty", "name a program"))
}

fn granted_folder(caller: &HostEnvironment, policy: &Policy, program: &OsStr) -> Option<PathBuf> {
    if policy.read.is_empty() && policy.write.is_empty() {
        return None;
    }
    let found = caller.locate(program)?;
    let mut grants = policy.read.iter().chain(&policy.write);
    if !grants.any(|grant| found.starts_with(grant)) {
        return None;
    }
    found.parent().map(Path::to_owned)
}
