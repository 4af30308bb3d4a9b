//! The one path from a request to a run. Every entrance only translates to and from this.

mod admission;
mod call;
mod capture;
mod config;
mod forking;
mod forward;
mod grant_notes;
mod job;
mod link;
mod monitor;
mod opening;
mod outcome;
mod packages;
mod prepare;
mod protection;
mod run;
mod sandbox;
pub mod service;
mod toolchain;
mod tools;
mod tunnels;

use std::ffi::OsString;
use std::path::PathBuf;

pub use admission::{Admitted, Judged, Step};
pub use config::load_config;
pub use run::{Control, Run};
use shutfast_backends::{Additions, Backends, Company};
pub use shutfast_guest::protocol::{
    Call, Entry, Kind, MOST_SCRIPT_BYTES, Process, Stream, Streams, TerminalSize,
};
use shutfast_policy::{Language, Policy, Refusal};
pub use shutfast_protect::{WATCHDOG, check_links, run_watchdog};

use crate::outcome::Audience;
use crate::prepare::{Manner, Prepared};
use crate::run::Plan;
use crate::sandbox::Sandbox;
use crate::toolchain::Caller;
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

/// For a caller who is the operator, and has one thread. A server uses [`service::Service`].
pub struct Engine {
    private: Vec<PathBuf>,
    backends: Backends,
    caller: Caller,
}

impl Engine {
    /// `private` are files that no grant may overlap, such as the config file.
    pub fn new(unsafe_host: bool, private: Vec<PathBuf>) -> Self {
        Self {
            backends: Backends::new(unsafe_host),
            private,
            caller: Caller::from_process(),
        }
    }

    /// Proves a fresh sandbox, and only then starts the work in it. The sandbox ends with the run.
    pub fn run_once(&self, policy: &Policy, admitted: Admitted) -> Result<Run, Refusal> {
        let id = shutfast_store::new_id("run")?;
        let elsewhere = policy
            .has_own_system()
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
        let additions = Additions {
            implicit_reads: &implicit_reads,
            private: &self.private,
            ..Additions::default()
        };
        let writable: Vec<_> = policy
            .workspace
            .iter()
            .chain(&policy.write)
            .cloned()
            .collect();
        let start = || {
            let python =
                self.caller
                    .toolchain(Language::Python, policy.python.as_deref(), &writable)?;
            forking::start_template(&self.backends, policy, additions, &python, &writable)
        };
        let template = plan.may_fork().then(start).transpose()?;
        let warm = template.as_ref().map(|template| (template, Company::Alone));
        plan.start(
            id,
            Sandbox::open(&self.backends, policy, Additions { warm, ..additions })?,
        )
    }

    /// The program that would run code in this language.
    pub fn program_for(&self, language: Language) -> Result<PathBuf, Refusal> {
        Ok(self.caller.toolchain(language, None, &[])?.program)
    }
}
