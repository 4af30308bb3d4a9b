//! The command line. It only translates to and from the engine.

mod admin_client;
mod approvals;
mod arguments;
mod audit;
mod changes;
mod check;
mod doctor;
mod image;
mod output;
mod policy_flags;
mod publish_flag;
mod question;
mod report;
mod run;
mod runs;
mod sandboxes;
mod serve;
mod state;
mod submission;
mod table;
mod token;
mod usage_tips;

use std::process::ExitCode;

use clap::error::ErrorKind;
use clap::{CommandFactory, Parser};
use shutfast_api::{Entrance, Error};
use shutfast_layers::job::JobEntry;

use crate::arguments::{Arguments, Command};

/// The exit status of a refusal or of bad usage, as in `env` and `docker run`.
const REFUSED: u8 = 125;

/// Every kind of confined job.
const JOBS: &[JobEntry] = &[
    JobEntry::of::<shutfast_layers::snapshot::SaveLayer>(),
    JobEntry::of::<shutfast_layers::snapshot::MergeLayers>(),
    JobEntry::of::<shutfast_layers::snapshot::ListMarks>(),
    JobEntry::of::<shutfast_layers::snapshot::RestoreMarks>(),
    JobEntry::of::<shutfast_server::PackFolder>(),
    JobEntry::of::<shutfast_changes::PrepareJob>(),
    JobEntry::of::<shutfast_changes::CollectJob>(),
    JobEntry::of::<shutfast_changes::RenderJob>(),
    JobEntry::of::<shutfast_changes::ApplyJob>(),
    JobEntry::of::<shutfast_images::UnpackLayer>(),
];

fn main() -> ExitCode {
    if let Some(done) = std::env::args_os()
        .nth(1)
        .and_then(|word| run_internal_command(&word))
    {
        return done.map_or_else(
            |error| {
                ExitCode::from(refuse(
                    &Error::unavailable(error, "start it through shutfast"),
                    false,
                ))
            },
            ExitCode::from,
        );
    }
    let command = match Arguments::try_parse() {
        Ok(arguments) => arguments.command,
        Err(error) => return ExitCode::from(bad_usage(&error)),
    };
    let entrance = match &command {
        Command::Serve(arguments) => arguments.entrance.unwrap_or(Entrance::Server),
        Command::Mcp(_) => Entrance::Mcp,
        _ => Entrance::CommandLine,
    };
    entrance.set_for_process();
    let (json, status) = match command {
        Command::Run(arguments) => (arguments.json, run::run(*arguments)),
        Command::Check(arguments) => (arguments.json, check::check(*arguments)),
        Command::Doctor { fix: true, yes, .. } => (false, doctor::fix(yes)),
        Command::Doctor { json, image, .. } => (json, doctor::doctor(json, image)),
        Command::Serve(arguments) => (arguments.private, serve::serve(arguments)),
        Command::Mcp(flags) => (false, serve::mcp(*flags)),
        Command::Image(command) => (false, image::image(command)),
        Command::Changes(command) => (false, changes::changes(command)),
        Command::Token(command) => (false, token::token(command)),
        Command::Runs(command) => (false, runs::runs(command)),
        Command::Sandboxes(command) => (false, sandboxes::sandboxes(command)),
        Command::Approvals(command) => (false, approvals::approvals(command)),
        Command::Audit(command) => (false, audit::audit(command)),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Arguments::command(), "shutfast", &mut script);
            (false, output::print(&script).map(|()| 0))
        }
    };
    ExitCode::from(status.unwrap_or_else(|refusal| refuse(&refusal, json)))
}

/// shutfast starts copies of itself for these. `None` if the word names none of them.
fn run_internal_command(word: &std::ffi::OsStr) -> Option<std::io::Result<u8>> {
    if word == shutfast_runtime::WATCHDOG {
        return Some(shutfast_runtime::run_watchdog().map(|()| 0));
    }
    if word == shutfast_layers::job::JOB_COMMAND {
        return Some(shutfast_layers::job::job_main(JOBS).map(|()| 0));
    }
    shutfast_backends::run_internal_command(word)
}

fn refuse(refusal: &Error, json: bool) -> u8 {
    if !json || output::print_json(&serde_json::json!({ "error": refusal })).is_err() {
        output::say(&format!("{}\n  fix: {}", refusal.message, refusal.remedy));
    }
    REFUSED
}

fn bad_usage(error: &clap::Error) -> u8 {
    if matches!(
        error.kind(),
        ErrorKind::DisplayHelp | ErrorKind::DisplayVersion
    ) {
        return if error.print().is_ok() { 0 } else { REFUSED };
    }
    let text = error.render().to_string();
    if error.kind() == ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand {
        eprint!("{text}");
        return REFUSED;
    }
    let json = std::env::args_os()
        .take_while(|word| word != "--")
        .any(|word| word == "--json");
    let mut paragraphs = text.trim_start_matches("error: ").split("\n\n");
    let message = paragraphs
        .next()
        .unwrap_or_default()
        .split_whitespace()
        .collect::<Vec<_>>()
        .join(" ");
    let tip =
        paragraphs.find_map(|paragraph| paragraph.trim().strip_prefix("tip: ")?.lines().next());
    let remedy = usage_tips::for_mistake(error, tip);
    refuse(&Error::invalid(message, remedy), json)
}
