//! Notes about rustup, which a sandbox lacks: it has the chosen toolchain itself, and nothing of `~/.cargo`.

use shutfast_api::policy_advice;
use shutfast_api::text::{quoted, shell_word};

use super::failure::{FailedRun, after, has_any};
use super::host_files::HostFiles;
use super::programs::explain_missing_program;

const PROXIES: [&str; 5] = ["cargo", "rustc", "rustdoc", "rustfmt", "cargo-clippy"];
const ABSENT: [&str; 4] = ["No such file", "not found", "ENOENT", "Permission denied"];
const MAX_NAME_BYTES: usize = 64;

pub(super) fn explain(run: &FailedRun, line: &str) -> Option<String> {
    if !run.view.capabilities.uses_host_programs() {
        return None;
    }
    if let Some(rest) = after(line, "error: no such command: `") {
        return missing_command(run, rest.split('`').next()?);
    }
    let rest = after(line, "/.cargo/").filter(|_| has_any(line, &ABSENT))?;
    let file = rest.split([':', ' ', '\'', '"']).next()?;
    let program = match file.strip_prefix("bin/") {
        Some(name) if PROXIES.contains(&name) => name,
        None if file == "env" => "cargo",
        _ => return None,
    };
    let mut granted = run.view.report.grants.read.iter();
    let place = if granted.any(|path| path.contains("/toolchains/")) {
        ", which is on the PATH"
    } else if run.may_search() && host_has_rustup() {
        ""
    } else {
        return None;
    };
    Some(format!(
        "`~/.cargo/{file}` is rustup's, and is not in the sandbox; do without it, and call `{program}` by name{place}"
    ))
}

fn host_has_rustup() -> bool {
    HostFiles::for_reader().is_some_and(|host| host.caller.locate("rustup".as_ref()).is_some())
}

fn missing_command(run: &FailedRun, command: &str) -> Option<String> {
    let name = command.strip_prefix('+').unwrap_or(command);
    let is_part = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
    if name.len() > MAX_NAME_BYTES || !name.chars().all(is_part) || !run.may_search() {
        return None;
    }
    if name == command {
        return explain_missing_program(run.view, &format!("cargo-{name}"));
    }
    let advice = policy_advice(format_args!(
        "choose the toolchain with RUSTUP_TOOLCHAIN={} in shutfast's own environment",
        shell_word(name)
    ));
    Some(format!(
        "{} needs rustup, which is not in the sandbox; leave it out, and {advice}",
        quoted(command)
    ))
}
