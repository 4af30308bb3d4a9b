//! The commands, and the arguments of `run` and `check`. The doc comments here are the text of `--help`.

use std::ffi::OsString;
use std::path::PathBuf;

use clap::{Args, Parser, Subcommand, ValueHint};
use shutfast_api::Language;

use crate::approvals::ApprovalsCommand;
use crate::audit::AuditCommand;
use crate::changes::ChangesCommand;
use crate::image::ImageCommand;
use crate::policy_flags::PolicyFlags;
use crate::publish_flag::PortMapping;
use crate::runs::RunsCommand;
use crate::sandboxes::SandboxesCommand;
use crate::serve::ServeArguments;
use crate::token::TokenCommand;

const EXAMPLES: &str = "\
Examples:
  shutfast run -- python3 -c 'print(6 * 7)'
  shutfast run --workspace data --code analyse.py
  shutfast run --json --timeout 10s --memory 512M --code - < answer.py

Exit status: the workload's; 124 timeout; 125 refused or failed; 126 not runnable; 127 not found; 128+N signal N.";

/// The sandbox for code that AI agents write. It runs nothing when it cannot prove the isolation.
#[derive(Parser)]
#[command(name = "shutfast", version, max_term_width = 110)]
pub struct Arguments {
    #[command(subcommand)]
    pub command: Command,
}

// The subcommands are deferred, so that `run` does not pay to build the other commands' options.
#[derive(Subcommand)]
#[command(defer = true)]
pub enum Command {
    /// Run a program or a piece of code in a fresh sandbox
    #[command(after_help = EXAMPLES, args_override_self = true)]
    Run(Box<RunArguments>),
    /// Explain what the gate would decide, without running anything
    #[command(
        after_help = "Exit status: 0 allow; 1 deny; 2 ask; 125 bad input.",
        args_override_self = true
    )]
    Check(Box<CheckArguments>),
    /// See, apply or discard what runs with --review have changed
    #[command(subcommand)]
    Changes(ChangesCommand),
    /// Show what this host can prove, and the fix for what it cannot
    Doctor {
        /// Print the findings as JSON
        #[arg(long)]
        json: bool,
        /// Try this image, with the back ends that `auto` would take for it
        #[arg(long, value_name = "REF")]
        image: Option<String>,
        /// Install the AppArmor profile that `native` needs on Ubuntu, after showing it and asking
        #[arg(long, conflicts_with_all = ["json", "image"])]
        fix: bool,
        /// Do not ask before fixing
        #[arg(long, requires = "fix", conflicts_with_all = ["json", "image"])]
        yes: bool,
    },
    /// Pull, import, list and remove the images that `native` runs
    #[command(subcommand)]
    Image(ImageCommand),
    /// Serve runs and persistent sandboxes to tenants over HTTP
    Serve(ServeArguments),
    /// Give an MCP client on standard input and output tools that run code in a sandbox
    #[command(args_override_self = true)]
    Mcp(Box<PolicyFlags>),
    /// Create, list and revoke a server's tokens
    #[command(subcommand)]
    Token(TokenCommand),
    /// Find, read and cancel any tenant's runs on a server
    #[command(subcommand)]
    Runs(RunsCommand),
    /// Watch, stop and delete any tenant's sandboxes on a server
    #[command(subcommand)]
    Sandboxes(SandboxesCommand),
    /// List and decide the runs that wait for a person
    #[command(subcommand)]
    Approvals(ApprovalsCommand),
    /// Read and verify a server's audit log
    #[command(subcommand)]
    Audit(AuditCommand),
    /// Print a script that completes shutfast's commands in a shell
    Completions { shell: clap_complete::Shell },
}

#[derive(Args)]
pub struct WorkArguments {
    /// The program and its arguments, with no shell; after --code, the code's arguments
    #[arg(value_name = "PROGRAM", trailing_var_arg = true, value_hint = ValueHint::CommandWithArguments)]
    pub words: Vec<OsString>,
    /// Run this source file, or standard input for `-`
    #[arg(long, value_name = "FILE", value_hint = ValueHint::FilePath)]
    pub code: Option<PathBuf>,
    /// python, bash, sh, javascript, c, cpp, java, go or rust [default: by #! line or extension, else python]
    #[arg(long, alias = "language", value_name = "LANGUAGE", requires = "code")]
    pub lang: Option<Language>,
    /// Run the code blocks of this Markdown message, or of standard input for `-`
    #[arg(long, value_name = "FILE", value_hint = ValueHint::FilePath, requires = "source", conflicts_with_all = ["code", "words"])]
    pub message: Option<PathBuf>,
    /// Who wrote the message. The config's `gate.sources` must list it
    #[arg(long, value_name = "NAME", requires = "message")]
    pub source: Option<String>,
}

#[derive(Args)]
pub struct CheckArguments {
    #[command(flatten)]
    pub work: WorkArguments,
    /// Print the decision as JSON
    #[arg(long)]
    pub json: bool,
    #[command(flatten)]
    pub policy: PolicyFlags,
}

#[derive(Args)]
pub struct RunArguments {
    #[command(flatten)]
    pub work: WorkArguments,
    /// Start in this folder of the sandbox; a relative path is from the workspace
    #[arg(long, value_name = "DIR", value_hint = ValueHint::DirPath)]
    pub cwd: Option<OsString>,
    /// Open a TCP port of the sandbox on the host's 127.0.0.1, at the same number or HOST_PORT (0 for any free one)
    #[arg(long, value_name = "[HOST_PORT:]PORT")]
    pub publish: Vec<PortMapping>,
    /// Capture the output, and print one result or one error as JSON
    #[arg(long)]
    pub json: bool,
    /// After the run, show what confined it on standard error
    #[arg(long)]
    pub report: bool,
    #[command(flatten)]
    pub policy: PolicyFlags,
}
