//! The right form for a command line that was written as another tool would take it.

use clap::error::{ContextKind, ErrorKind};

const RUN_FORMS: &str = "run a program with `shutfast run -- PROGRAM [ARG...]`, or a source file with `shutfast run --code FILE`";
const INLINE_CODE: &str =
    "pipe code to `shutfast run --code -`, or run a shell line with `shutfast run -- sh -c LINE`";
const INLINE_CODE_OPTIONS: [&str; 6] = ["-c", "-e", "--command", "--cmd", "--eval", "--exec"];
const NETWORK_OPTIONS: [&str; 5] = [
    "--net",
    "--network",
    "--allow-net",
    "--allow-network",
    "--internet",
];
const FOLDER_OPTIONS: [&str; 5] = ["-v", "--volume", "--mount", "--bind", "--dir"];
const SCRIPT_OPTIONS: [&str; 3] = ["-f", "--file", "--script"];

/// `tip` is the parser's own suggestion.
pub fn for_mistake<'a>(error: &clap::Error, tip: Option<&'a str>) -> &'a str {
    let option = error.get(ContextKind::InvalidArg).map(ToString::to_string);
    let option = option.as_deref().unwrap_or_default();
    let is_run = std::env::args_os()
        .nth(1)
        .is_some_and(|word| word == "run" || word == option);
    match error.kind() {
        ErrorKind::InvalidSubcommand
            if std::env::args_os()
                .nth(1)
                .is_some_and(|word| is_mistaken(error, &word)) =>
        {
            tip.unwrap_or(RUN_FORMS)
        }
        ErrorKind::UnknownArgument if is_run && INLINE_CODE_OPTIONS.contains(&option) => {
            INLINE_CODE
        }
        ErrorKind::UnknownArgument if is_run && SCRIPT_OPTIONS.contains(&option) => RUN_FORMS,
        ErrorKind::UnknownArgument if is_run && NETWORK_OPTIONS.contains(&option) => {
            "allow each host with --allow-host HOST, or open the whole network with --waive network"
        }
        ErrorKind::UnknownArgument if is_run && FOLDER_OPTIONS.contains(&option) => {
            "give a host folder to --workspace, --read or --write"
        }
        ErrorKind::UnknownArgument
            if std::env::args_os()
                .nth(1)
                .is_some_and(|word| word == option) =>
        {
            RUN_FORMS
        }
        ErrorKind::MissingRequiredArgument if option.starts_with("--code") => {
            "--lang goes with a source file, as in `shutfast run --lang python --code FILE`"
        }
        _ => tip.unwrap_or("add --help to see the options"),
    }
}

/// Whether this word is the unknown subcommand, and not one beneath it.
fn is_mistaken(error: &clap::Error, word: &std::ffi::OsStr) -> bool {
    let unknown = error.get(ContextKind::InvalidSubcommand);
    unknown.is_some_and(|unknown| *word == *unknown.to_string())
}
