//! The answer of `/run_code`.

use std::collections::BTreeMap;

use serde::Serialize;
use shutfast_api::{Enforcement, Outcome, RunResult};

#[derive(Serialize)]
pub(super) struct RunCodeReply {
    status: ReplyStatus,
    message: String,
    compile_result: Option<CommandReply>,
    run_result: Option<CommandReply>,
    executor_pod_name: Option<String>,
    /// Each fetched file, in base64.
    pub files: BTreeMap<String, String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    enforcement: Option<Enforcement>,
}

#[derive(Serialize)]
enum ReplyStatus {
    Success,
    Failed,
    SandboxError,
}

#[derive(Serialize)]
struct CommandReply {
    status: CommandStatus,
    execution_time: f64,
    return_code: Option<i32>,
    stdout: String,
    stderr: String,
}

#[derive(Serialize)]
enum CommandStatus {
    Finished,
    Error,
    TimeLimitExceeded,
}

pub(super) fn succeeded(result: &RunResult) -> bool {
    result.outcome == Outcome::Exited && result.exit_code == 0
}

impl RunCodeReply {
    pub fn sandbox_error(message: String) -> Self {
        Self {
            status: ReplyStatus::SandboxError,
            message,
            compile_result: None,
            run_result: None,
            executor_pod_name: None,
            files: BTreeMap::new(),
            enforcement: None,
        }
    }

    /// `notes` say what was clamped. The runs' own notes follow them in `message`.
    pub fn new(
        compiled: Option<RunResult>,
        ran: Option<RunResult>,
        mut notes: Vec<String>,
    ) -> Self {
        let results = || compiled.iter().chain(&ran);
        notes.extend(results().flat_map(|result| result.notes.clone()));
        // A shell's code for a program that was not found.
        let lacks_compiler = compiled
            .as_ref()
            .is_some_and(|result| result.exit_code == 127);
        let status =
            if lacks_compiler || results().any(|result| result.outcome == Outcome::Cancelled) {
                ReplyStatus::SandboxError
            } else if results().all(succeeded) {
                ReplyStatus::Success
            } else {
                ReplyStatus::Failed
            };
        Self {
            status,
            message: notes.join("\n"),
            enforcement: results().last().map(|result| result.enforcement.clone()),
            compile_result: compiled.map(CommandReply::of),
            run_result: ran.map(CommandReply::of),
            executor_pod_name: None,
            files: BTreeMap::new(),
        }
    }
}

impl CommandReply {
    fn of(result: RunResult) -> Self {
        let (status, return_code) = match result.outcome {
            Outcome::Timeout => (CommandStatus::TimeLimitExceeded, None),
            Outcome::Cancelled => (CommandStatus::Error, None),
            _ => (CommandStatus::Finished, Some(result.exit_code)),
        };
        Self {
            status,
            execution_time: result.duration_ms as f64 / 1000.0,
            return_code,
            stdout: result.stdout,
            stderr: result.stderr,
        }
    }
}
