//! Shell and Python runs as AstrBot reads them, and their place in the sandbox's history.

use serde_json::{Value, json};
use shutfast_api::{Error, HumanDuration, Language, Outcome, RunResult, Time};
use shutfast_service::RunRequest;

use crate::compat::running::{and_line, clipped, complaints};
use crate::compat::session::Session;

/// Of each of an entry's code, output and error.
const MAX_KEPT_BYTES: usize = 16 << 10;
/// AstrBot syncs skills through a line that starts and ends so.
const PYTHON_FINDER: (&str, &str) = ("if command -v python3 ", "; fi; $PYBIN - <<'PY'");

pub(super) struct Execution {
    pub result: RunResult,
    pub success: bool,
    pub output: String,
    pub error: Option<String>,
    /// Its place among the sandbox's runs of its kind, if that could be recorded.
    pub number: Option<i64>,
}

pub(super) fn python(code: String) -> RunRequest {
    RunRequest {
        code: Some(code),
        language: Some(Language::Python),
        ..RunRequest::default()
    }
}

pub(super) fn shell(command: String, cwd: Option<String>) -> RunRequest {
    // The gate asks about a program named by a variable, which would hold up every boot. Every sandbox
    // has the program that the line looks for, and the gate reads the script as it then runs.
    let code = match command.split_once('\n') {
        Some((line, rest))
            if line.starts_with(PYTHON_FINDER.0) && line.ends_with(PYTHON_FINDER.1) =>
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

impl Execution {
    /// `remarks` are added to its entry in the history.
    pub async fn of(
        session: &Session,
        request: RunRequest,
        (timeout, approval_wait): (Option<HumanDuration>, HumanDuration),
        mut remarks: Value,
    ) -> Result<Self, Error> {
        let is_python = request.language == Some(Language::Python);
        let (kind, started) = (if is_python { "python" } else { "shell" }, Time::now());
        let code = clipped(request.code.as_deref().unwrap_or_default(), MAX_KEPT_BYTES);
        let result = session.run(request, timeout, approval_wait).await?;
        let success = result.outcome == Outcome::Exited && result.exit_code == 0;
        let (output, error) = match is_python {
            true if success => (kernel_text(&result), String::new()),
            true if result.stderr.is_empty() && result.notes.is_empty() => (
                result.stdout.clone(),
                format!("the code exited with status {}", result.exit_code),
            ),
            _ => (result.stdout.clone(), complaints(&result)),
        };
        let error = Some(error).filter(|error| !error.is_empty());
        let facts = json!({
            "id": result.id, "exec_type": kind, "code": code, "success": success,
            "execution_time_ms": result.duration_ms, "created_at": started,
            "output": clipped(&output, MAX_KEPT_BYTES),
            "error": error.as_deref().map(|error| clipped(error, MAX_KEPT_BYTES)),
        });
        facts
            .as_object()
            .into_iter()
            .flatten()
            .for_each(|(name, fact)| remarks[name] = fact.clone());
        let run = result.id.clone();
        let added = session
            .ask(move |service, _, id| service.store().add_to_history(id, kind, &run, &remarks));
        // It has run, so the caller is owed its result.
        let number = added
            .await
            .inspect_err(|refusal| tracing::error!("{refusal}"))
            .unwrap_or_default();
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
            .filter_map(|forms| forms.get("image/png"));
        let images: Vec<_> = charts.map(|png| json!({ "image/png": png })).collect();
        json!({ "text": self.output, "images": images })
    }
}

/// AstrBot parses this as JSON when it reads a file, and takes any `error` for a failure. So warnings go
/// here, and notes only if the text was cut anyway.
fn kernel_text(result: &RunResult) -> String {
    let values = result
        .results
        .iter()
        .filter(|forms| !forms.contains_key("image/png"));
    let warnings = if result.truncated {
        complaints(result)
    } else {
        result.stderr.clone()
    };
    let rest = [&warnings]
        .into_iter()
        .chain(values.filter_map(|forms| forms.get("text/plain")));
    rest.filter(|text| !text.is_empty())
        .fold(result.stdout.clone(), |all, text| and_line(all, text))
}

/// Newest first.
pub(super) async fn history(session: &Session) -> Result<Vec<Value>, Error> {
    session
        .ask(|service, _, id| service.store().history(id))
        .await
}
