//! Which interpreters and compilers a step gets, and the environment that they need.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use shutfast_api::{Error, Language};
use shutfast_backends::{Layout, capabilities_for, system_path};
use shutfast_policy::Policy;
use shutfast_toolchain::{HostEnvironment, Mentions, Toolchain, starts_other_programs};

use crate::request::Work;

/// Unbuffered, Python's output is live, and is not lost when a limit ends the run.
const FIXED_ENV: [(&str, &str); 2] = [("LANG", "C.UTF-8"), ("PYTHONUNBUFFERED", "1")];

/// The interpreters of one of a server's profiles. They are found once, from the operator's config alone, so
/// that nothing in a request can bring a host folder into a sandbox.
pub struct Tools {
    by_language: BTreeMap<Language, Toolchain>,
    /// The operator's other toolchains, which only a private server has.
    on_path: Vec<Toolchain>,
    granted_bins: Vec<PathBuf>,
    pub implicit_reads: Vec<PathBuf>,
    /// Those of `implicit_reads` that a sandbox can start without.
    pub optional_reads: Vec<PathBuf>,
}

/// The toolchains of one step of a run.
pub(crate) struct StepTools {
    /// What runs the work, if that is a known interpreter or compiler.
    pub main: Option<Toolchain>,
    /// Those that the operator named, which are there for whatever the work starts.
    others: Vec<Toolchain>,
    /// Those on the caller's PATH that the work may start.
    on_path: Vec<Toolchain>,
    /// The folders on the caller's PATH that are granted, or hold a granted program.
    pub granted_bins: Vec<PathBuf>,
}

impl Tools {
    /// The usual programs, left for the PATH of an image or another machine to find.
    pub fn by_name(policy: &Policy) -> Self {
        let by_language = Language::ALL
            .iter()
            .map(|language| (*language, Toolchain::by_name(*language, policy)));
        Self {
            by_language: by_language.collect(),
            on_path: Vec::new(),
            granted_bins: Vec::new(),
            implicit_reads: Vec::new(),
            optional_reads: Vec::new(),
        }
    }

    pub fn find(policy: &Policy) -> Result<Self, Error> {
        if !capabilities_for(policy).uses_host_programs() {
            return Ok(Self::by_name(policy));
        }
        let path =
            std::env::split_paths(policy.env.get("PATH").map_or(system_path(), String::as_str));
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
        Ok(Self {
            implicit_reads: reads_of(by_language.values()),
            optional_reads: Vec::new(),
            by_language,
            on_path: Vec::new(),
            granted_bins: Vec::new(),
        })
    }

    /// For a server whose only tenant is the operator, who expects the toolchains of their own shell.
    /// Python stays the one that the policy names, or the system's.
    pub fn find_with_callers_path(policy: &Policy) -> Result<Self, Error> {
        let mut tools = Self::find(policy)?;
        if !capabilities_for(policy).uses_host_programs() || policy.env.contains_key("PATH") {
            return Ok(tools);
        }
        let caller = HostEnvironment::from_process();
        let writable = policy.writable_paths();
        tools.on_path = caller.toolchains_on_path(&Mentions::Anything, &writable);
        tools.on_path.retain(|tool| !tool.is_python());
        for language in [
            Language::JavaScript,
            Language::Java,
            Language::Go,
            Language::Rust,
        ] {
            // The system's stays if the caller has no other that can be shown.
            if let Ok(tool) = caller.toolchain(language, None, &writable) {
                tools
                    .by_language
                    .insert(language, tool.without_unrelated_files());
            }
        }
        if let Some(python) = tools.by_language.remove(&Language::Python) {
            let python = caller.with_user_packages(python, &writable);
            tools.by_language.insert(Language::Python, python);
        }
        let required = std::mem::take(&mut tools.implicit_reads);
        tools.implicit_reads = reads_of(tools.by_language.values().chain(&tools.on_path));
        tools.optional_reads = tools.implicit_reads.clone();
        tools.optional_reads.retain(|path| !required.contains(path));
        tools.granted_bins = granted_bins(&caller, policy);
        Ok(tools)
    }

    pub fn languages(&self) -> Vec<Language> {
        self.by_language.keys().copied().collect()
    }

    pub fn for_language(&self, language: Language) -> Result<Toolchain, Error> {
        self.by_language.get(&language).cloned().ok_or_else(|| {
            let installed: Vec<_> = self.by_language.keys().map(|each| each.name()).collect();
            Error::invalid(
                format!("{language} is not installed on this server"),
                format!(
                    "use one of the languages that are: {}",
                    installed.join(", ")
                ),
            )
        })
    }

    /// Python runs every cell. It finds the program for another language on its PATH.
    pub(crate) fn for_cell(&self, work: &Work) -> Result<StepTools, Error> {
        Ok(StepTools {
            main: Some(self.for_language(Language::Python)?),
            ..self.for_work(work)?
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
        let outside_system =
            outside_system.filter(|tool| !tool.read.is_empty() || !tool.bin.is_empty());
        Ok(StepTools {
            main,
            others: outside_system.cloned().collect(),
            on_path: self.on_path.clone(),
            granted_bins: self.granted_bins.clone(),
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
        let main = match work {
            Work::Code { language, .. } => match named_python {
                Some(python) if *language == Language::Python => Some(python.clone()),
                _ => Some(caller.toolchain(*language, None, &writable)?),
            },
            Work::Command(argv) => {
                let program = program_of(argv)?;
                let is_bare = !program.as_encoded_bytes().contains(&b'/');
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
        let mut on_path = startable_toolchains(caller, policy, work, &writable);
        if main.iter().chain(&others).any(Toolchain::is_python) {
            on_path.retain(|tool| !tool.is_python());
        }
        let with_packages = |tool| caller.with_user_packages(tool, &writable);
        let mut tools = Self {
            main: main.map(with_packages),
            others: others.into_iter().map(with_packages).collect(),
            on_path: on_path.into_iter().map(with_packages).collect(),
            granted_bins: granted_bins(caller, policy),
        };
        tools.add_system_python(caller, work, &writable);
        Ok(tools)
    }

    /// The system's Python needs no grant, but the packages that the user installed for it do.
    fn add_system_python(&mut self, caller: &HostEnvironment, work: &Work, writable: &[PathBuf]) {
        if self.python().is_some() || !caller.has_user_packages() {
            return;
        }
        if !mentions(caller, work).includes_python() {
            return;
        }
        // If the caller has no Python, there is nothing to add.
        if let Ok(python) = caller.toolchain(Language::Python, None, writable) {
            let python = python.without_unrelated_files();
            self.on_path
                .push(caller.with_user_packages(python, writable));
        }
    }

    /// The Python that `python3` means. One that the operator named comes first.
    pub fn python(&self) -> Option<&Toolchain> {
        self.required()
            .chain(&self.on_path)
            .find(|tool| tool.is_python())
    }

    /// Those that the work cannot run without.
    pub fn required(&self) -> impl Iterator<Item = &Toolchain> {
        self.others.iter().chain(self.main.as_slice())
    }

    pub fn in_path_order(&self) -> Vec<&Toolchain> {
        let named = self.main.as_slice().iter().chain(&self.others);
        named.chain(&self.on_path).collect()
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
    granted_bins: &[PathBuf],
) -> BTreeMap<String, String> {
    let mut env: BTreeMap<String, String> = FIXED_ENV
        .map(|(name, value)| (name.into(), value.into()))
        .into();
    env.extend(layout.env.iter().cloned());
    let text = |folder: &Path| folder.to_string_lossy().into_owned();
    let bins = tools.iter().flat_map(|tool| &tool.bin);
    let mut search = Vec::new();
    for folder in bins.map(|folder| text(folder)) {
        if !search.contains(&folder) {
            search.push(folder);
        }
    }
    if let Some(system) = env.remove("PATH") {
        search.push(system);
    }
    search.extend(granted_bins.iter().map(|folder| text(folder)));
    env.insert("PATH".into(), search.join(":"));
    env.extend(tools.iter().rev().flat_map(|tool| tool.env.iter().cloned()));
    env
}

fn program_of(argv: &[OsString]) -> Result<&OsString, Error> {
    let program = argv.first().filter(|program| !program.is_empty());
    program.ok_or_else(|| Error::invalid("the command is empty", "name a program"))
}

/// The host paths that these toolchains need, each once.
pub(crate) fn reads_of<'a>(tools: impl Iterator<Item = &'a Toolchain>) -> Vec<PathBuf> {
    let mut paths: Vec<_> = tools.flat_map(|tool| tool.read.clone()).collect();
    paths.sort();
    paths.dedup();
    paths
}

/// The toolchains on the caller's PATH that the work may start, and those that the operator granted by hand.
fn startable_toolchains(
    caller: &HostEnvironment,
    policy: &Policy,
    work: &Work,
    writable: &[PathBuf],
) -> Vec<Toolchain> {
    let mut tools = caller.toolchains_on_path(&mentions(caller, work), writable);
    if policy.read.is_empty() {
        return tools;
    }
    for tool in caller.toolchains_on_path(&Mentions::Anything, writable) {
        let is_granted = policy
            .read
            .iter()
            .any(|grant| tool.program.starts_with(grant));
        if is_granted && !tools.iter().any(|other| other.program == tool.program) {
            tools.push(tool);
        }
    }
    tools
}

fn mentions<'a>(caller: &HostEnvironment, work: &'a Work) -> Mentions<'a> {
    match work {
        Work::Code {
            language: Language::Bash | Language::Sh,
            ..
        } => Mentions::Anything,
        Work::Code { source, .. } => Mentions::WordsOf(vec![source]),
        Work::Command(argv)
            if starts_other_programs(&argv[0], caller.locate(&argv[0]).as_deref()) =>
        {
            Mentions::Anything
        }
        Work::Command(argv) => {
            Mentions::WordsOf(argv.iter().map(|word| word.as_encoded_bytes()).collect())
        }
    }
}

fn granted_bins(caller: &HostEnvironment, policy: &Policy) -> Vec<PathBuf> {
    let is_granted = |folder: &&PathBuf| {
        let mut grants = policy.read.iter().chain(&policy.write);
        grants.any(|grant| folder.starts_with(grant) || grant.parent() == Some(folder))
    };
    caller.path.iter().filter(is_granted).cloned().collect()
}
