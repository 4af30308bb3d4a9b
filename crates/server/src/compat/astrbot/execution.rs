//! Shell and Python runs as AstrBot reads them, and their place in the sandbox's history.

use serde_json::{Map, Value, json};
use shutfast_api::{Error, HumanDuration, Language, Outcome, RunResult, Time};
use shutfast_service::RunRequest;

use crate::compat::session::CompatSession;
use crate::compat::text::{append_line, clip_middle, stderr_with_notes};

/// The limit for each of a history entry's code, output and error.
const MAX_HISTORY_TEXT_BYTES: usize = 16 << 10;
/// AstrBot syncs skills through a script whose first line looks for Python, and starts and ends like this.
const SKILL_SYNC_PREFIX: &str = "if command -v python3 ";
const SKILL_SYNC_SUFFIX: &str = "; fi; $PYBIN - <<'PY'";

/// A run that has ended, in the terms that AstrBot uses.
pub(super) struct AstrBotRun {
    pub result: RunResult,
    pub success: bool,
    pub output: String,
    pub error: Option<String>,
    /// Its place among the sandbox's runs of its kind, if that could be recorded.
    pub number: Option<i64>,
}

pub(super) fn python_request(code: String) -> RunRequest {
    RunRequest {
        code: Some(code),
        language: Some(Language::Python),
        ..RunRequest::default()
    }
}

pub(super) fn shell_request(command: String, cwd: Option<String>) -> RunRequest {
    // The gate asks about a program named by a variable, which would hold up every boot. Every sandbox
    // has the program that the line looks for, and the gate reads the script as it then runs.
    let code = match command.split_once('\n') {
        Some((line, rest))
            if line.starts_with(SKILL_SYNC_PREFIX) && line.ends_with(SKILL_SYNC_SUFFIX) =>
        {
            format!("python3 - <<'PY'\n{rest}")
        }
        _ => command,
    };
    RunRequest {
        code: Some(code),
        language: Some(Language::Bash),
        cwd,
        ..RunRequest::default()
    }
}

impl AstrBotRun {
    /// Runs a request, and adds it to the sandbox's history with the fields of `annotations`.
    pub async fn execute(
        session: &CompatSession,
        request: RunRequest,
        timeout: Option<HumanDuration>,
        approval_timeout: HumanDuration,
        annotations: Map<String, Value>,
    ) -> Result<Self, Error> {
        let is_python = request.language == Some(Language::Python);
        let kind = if is_python { "python" } else { "shell" };
        let started = Time::now();
        let code = clip_middle(
            request.code.as_deref().unwrap_or_default(),
            MAX_HISTORY_TEXT_BYTES,
        );
        let result = session.run(request, timeout, approval_timeout).await?;
        let success = result.outcome == Outcome::Exited && result.exit_code == 0;
        let is_unexplained = result.stderr.is_empty() && result.notes.is_empty();
        let output = if is_python && success {
            kernel_text(&result)
        } else {
            result.stdout.clone()
        };
        let error = if is_python && success {
            String::new()
        } else if is_python && is_unexplained {
            format!("the code exited with status {}", result.exit_code)
        } else {
            stderr_with_notes(&result)
        };
        let error = Some(error).filter(|error| !error.is_empty());
        let mut entry = json!({
            "id": result.id, "exec_type": kind, "code": code, "success": success,
            "execution_time_ms": result.duration_ms, "created_at": started,
            "output": clip_middle(&output, MAX_HISTORY_TEXT_BYTES),
            "error": error.as_deref().map(|error| clip_middle(error, MAX_HISTORY_TEXT_BYTES)),
        });
        for (name, value) in annotations {
            entry[name] = value;
        }
        let run_id = result.id.clone();
        let added = session.with_service(move |service, _, id| {
            service.store().add_to_history(id, kind, &run_id, &entry)
        });
        let number = added.await.unwrap_or_else(|error| {
            // The code has run, so the caller gets its result even if the history cannot be written.
            tracing::error!("{error}");
            None
        });
        Ok(Self {
            result,
            success,
            output,
            error,
            number,
        })
    }

    /// A Python run's text and charts.
    pub fn display(&self) -> Value {
        let charts = self
            .result
            .results
            .iter()
            .filter_map(|by_media_type| by_media_type.get("image/png"));
        let images: Vec<_> = charts.map(|png| json!({ "image/png": png })).collect();
        json!({ "text": self.output, "images": images })
    }
}

/// The output of a Python run that succeeded. AstrBot takes any `error` for a failure, so warnings go
/// here. It parses this text as JSON when it reads a file, so notes are added only if it was cut anyway.
fn kernel_text(result: &RunResult) -> String {
    let warnings = if result.truncated {
        stderr_with_notes(result)
    } else {
        result.stderr.clone()
    };
    let mut text = result.stdout.clone();
    if !warnings.is_empty() {
        text = append_line(text, &warnings);
    }
    for by_media_type in &result.results {
        if !by_media_type.contains_key("image/png")
            && let Some(value) = by_media_type.get("text/plain")
            && !value.is_empty()
        {
            text = append_line(text, value);
        }
    }
    text
}

/// The sandbox's history, newest first.
pub(super) async fn history(session: &CompatSession) -> Result<Vec<Value>, Error> {
    session
        .with_service(|service, _, id| service.store().history(id))
        .await
}
