//! The interpreters of one of a server's profiles. They are found once, from the operator's config
//! alone, so that nothing in a request can bring a host folder into a sandbox.

use std::collections::BTreeMap;
use std::path::PathBuf;

use shutfast_api::{Error, Language};
use shutfast_backends::capabilities_for;
use shutfast_policy::Policy;
use shutfast_toolchain::{Caller, Toolchain};

const SYSTEM_PATH: &str = "/usr/local/bin:/usr/bin:/bin";

pub struct Tools {
    by_language: BTreeMap<Language, Toolchain>,
    pub implicit_reads: Vec<PathBuf>,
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
        let caller = Caller {
            path: path.filter(|entry| entry.is_absolute()).collect(),
            cwd: None,
            java_home: None,
            ..Caller::from_process()
        };
        let writable: Vec<PathBuf> = policy.writable_paths();
        let mut by_language = BTreeMap::new();
        for language in Language::ALL.iter().copied() {
            match caller.toolchain(language, policy.python.as_deref(), &writable) {
                Ok(tool) => drop(by_language.insert(language, tool)),
                Err(refusal) if language == Language::Python && policy.python.is_some() => {
                    return Err(refusal);
                }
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

    /// Those that are not on the system's PATH.
    pub fn outside_system(&self) -> Vec<Toolchain> {
        self.by_language
            .values()
            .filter(|tool| !tool.bin.is_empty())
            .cloned()
            .collect()
    }
}
