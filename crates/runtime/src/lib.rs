//! The one path from a request to a run. Every entrance only translates to and from this.

mod admission;
pub mod call;
pub mod capture;
pub mod config;
pub mod forking;
mod forward;
mod grant_notes;
pub mod instance;
pub mod job;
mod link;
mod monitor;
mod opening;
pub mod outcome;
pub mod packages;
pub mod prepare;
mod protection;
pub mod run;
pub mod tools;
mod tunnels;

use std::ffi::OsString;
use std::path::PathBuf;

pub use admission::{Admitted, Judged, Step};
pub use config::load_config;
pub use run::{Control, Run};
use shutfast_api::{Error, Language};
use shutfast_backends::{Backends, Company, SandboxSpec, capabilities_for};
use shutfast_policy::Policy;
pub use shutfast_protect::{WATCHDOG, check_links, run_watchdog};
pub use shutfast_protocol::{
    FileKind, FileOp, FileStatus, ListedProcess, MAX_SCRIPT_BYTES, Stream, Streams, TerminalSize,
};
use shutfast_toolchain::Caller;

use crate::instance::Instance;
use crate::outcome::Audience;
use crate::prepare::{Manner, Prepared};
use crate::run::Plan;
use crate::tools::Tools;

pub enum Work {
    /// A program and its arguments. No shell is involved.
    Command(Vec<OsString>),
    Code {
        language: Language,
        source: Vec<u8>,
        arguments: Vec<OsString>,
        /// Where in the workspace to save it first.
        filename: Option<String>,
    },
}

pub enum Submission {
    Work(Work),
    /// Markdown, whose code blocks run in order.
    Message {
        text: String,
        source: String,
    },
}

pub struct Request<W = Submission> {
    pub work: W,
    /// Added to the environment, unless the policy sets the same name.
    pub env: Vec<(String, String)>,
    pub streams: Streams,
    /// The working folder, if it is not the workspace. It may be relative to that.
    pub folder: Option<OsString>,
}

/// For a caller who is the operator, and has one thread. A server uses `Service`.
pub struct Engine {
    private: Vec<PathBuf>,
    backends: Backends,
    caller: Caller,
}

impl Engine {
    /// `private` are files that no grant may overlap, such as the config file.
    pub fn new(unsafe_host: bool, private: Vec<PathBuf>) -> Self {
        Self {
            backends: Backends::for_one_run(unsafe_host),
            private,
            caller: Caller::from_process(),
        }
    }

    /// Proves a fresh sandbox, and only then starts the work in it. The sandbox ends with the run.
    pub fn run_once(&self, policy: &Policy, admitted: Admitted) -> Result<Run, Error> {
        let id = shutfast_store::new_id("run")?;
        let elsewhere = (!capabilities_for(policy).uses_host_programs())
            .then(|| Tools::find(policy))
            .transpose()?;
        let prepare = |step| match &elsewhere {
            Some(tools) => Prepared::with_tools(tools, policy, step),
            None => Prepared::for_operator(&self.caller, policy, step),
        };
        // With a workspace, a relative path that is not found inside is not for want of one.
        let cwd = self
            .caller
            .cwd
            .clone()
            .filter(|_| policy.workspace.is_none());
        let audience = Audience::Operator(elsewhere.is_none().then(|| Caller {
            cwd,
            ..self.caller.clone()
        }));
        let plan = Plan::new(
            admitted,
            prepare,
            policy.clone(),
            policy.limits,
            Manner::Sole,
            audience,
        )?;
        let implicit_reads = plan.implicit_reads();
        let spec = SandboxSpec {
            implicit_reads: &implicit_reads,
            private: &self.private,
            ..SandboxSpec::new(policy)
        };
        let writable: Vec<_> = policy.writable_paths();
        let start = || {
            let python =
                self.caller
                    .toolchain(Language::Python, policy.python.as_deref(), &writable)?;
            forking::start_template(&self.backends, spec, &python, &writable)
        };
        let template = plan.may_fork().then(start).transpose()?;
        let warm = template.as_ref().map(|template| (template, Company::Alone));
        plan.start(
            id,
            Instance::open(&self.backends, SandboxSpec { warm, ..spec })?,
        )
    }

    /// The program that would run code in this language.
    pub fn program_for(&self, language: Language) -> Result<PathBuf, Error> {
        Ok(self.caller.toolchain(language, None, &[])?.program)
    }
}
