//! What a person is shown of code and of the gate's decision. Every line of someone else's text is
//! marked at its start, so that it cannot pass for ours.

use shutfast_api::SkippedBlock;
use shutfast_api::text::{command_line, quoted, spelt_out, visible};
use shutfast_policy::Verdict;
use shutfast_runtime::{Judged, RunStep, Work};

pub fn marked(text: &str) -> String {
    let lines = text.strip_suffix('\n').unwrap_or(text).split('\n');
    lines
        .map(|line| format!("  | {}\n", visible(line)))
        .collect()
}

/// The code and arguments of every step.
pub fn code(judged: &Judged) -> String {
    let line = |words: &[std::ffi::OsString]| {
        command_line(words.iter().map(|word| word.to_string_lossy()))
    };
    let show = |step: &RunStep| match &step.work {
        Work::Command(argv) => format!("command\n{}", marked(&line(argv))),
        Work::Code {
            language,
            source,
            arguments,
            filename,
        } => {
            let block = step
                .block
                .map(|index| format!("block {index}, "))
                .unwrap_or_default();
            let saved = filename
                .as_deref()
                .map(|name| format!(", saved as {}", quoted(name)))
                .unwrap_or_default();
            let given = if arguments.is_empty() {
                String::new()
            } else {
                format!("arguments\n{}", marked(&line(arguments)))
            };
            format!(
                "{block}{language}{saved}\n{}{given}",
                marked(&spelt_out(source).replace("\r\n", "\n"))
            )
        }
    };
    judged.steps().iter().map(show).collect()
}

/// The gate's findings that are at least as strict as `least`, one a line.
pub fn findings(judged: &Judged, least: Verdict) -> String {
    let wanted = judged
        .decision
        .findings
        .iter()
        .filter(|finding| finding.verdict >= least);
    wanted
        .map(|found| {
            format!(
                "  {:<5}  {}: {}\n",
                found.verdict,
                quoted(&found.command),
                visible(&found.reason)
            )
        })
        .collect()
}

pub fn skipped(block: &SkippedBlock) -> String {
    let tag = if block.tag.is_empty() {
        String::new()
    } else {
        format!(" ({})", quoted(&block.tag))
    };
    format!("block {}{tag} was skipped: {}", block.index, block.reason)
}
