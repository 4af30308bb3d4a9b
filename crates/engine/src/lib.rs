//! The one path from a request to a run. Every entrance only translates to and from this.

mod link;
mod monitor;
mod outcome;
mod prepare;
mod run;
mod sandbox;
mod toolchain;

use std::ffi::OsString;
use std::path::PathBuf;

pub use run::{Control, Run};
use shutfast_backends::Backends;
pub use shutfast_guest::protocol::{MOST_SCRIPT_BYTES, Stream, Streams, TerminalSize};
use shutfast_policy::{Language, Policy, Refusal};

use crate::prepare::Prepared;
use crate::sandbox::Sandbox;
use crate::toolchain::Caller;

pub enum Work {
    /// A program and its arguments. No shell is involved.
    Command(Vec<OsString>),
    Code {
        language: Language,
        source: Vec<u8>,
        arguments: Vec<OsString>,
    },
}

pub struct Request {
    pub work: Work,
    /// Added to the environment, unless the policy sets the same name.
    pub env: Vec<(String, String)>,
    pub streams: Streams,
}

pub struct Engine {
    backends: Backends,
    caller: Caller,
}

impl Engine {
    /// `private` are files that no grant may overlap, such as the config file.
    pub fn new(unsafe_host: bool, private: Vec<PathBuf>) -> Self {
        Self { backends: Backends::new(unsafe_host, private), caller: Caller::from_process() }
    }

    /// Proves a fresh sandbox, and only then starts the work in it. The sandbox ends with the run.
    pub fn run_once(&self, policy: &Policy, request: Request) -> Result<Run, Refusal> {
        let prepared = Prepared::new(&self.caller, policy, request)?;
        let sandbox = Sandbox::open(&self.backends, policy, &prepared.implicit_reads())?;
        Run::start(sandbox, prepared, policy, &self.caller)
    }

    /// The program that would run code in this language.
    pub fn program_for(&self, language: Language) -> Result<PathBuf, Refusal> {
        Ok(self.caller.toolchain(language, None, &[])?.program)
    }
}
