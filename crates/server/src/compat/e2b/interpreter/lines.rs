//! Turns what a run writes, and its result, into the lines of JSON that answer `/execute`.

use std::collections::BTreeMap;

use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};
use serde_json::json;
use shutfast_api::{Outcome, RunResult, Size, Time};
use shutfast_runtime::{Stream, parse_result};

use crate::compat::line_buffer::LineBuffer;

const MAIN_MARK: &str = "application/vnd.shutfast.main";
const ERROR: &str = "application/vnd.shutfast.error+json";
const FAILED_INSTALL_MARK: &str = "application/vnd.shutfast.failed-install";
/// Each media type that has a field of its own in a result. The others go in `extra`.
const FIELDS: [(&str, &str); 12] = [
    ("text/plain", "text"),
    ("text/html", "html"),
    ("text/markdown", "markdown"),
    ("text/latex", "latex"),
    ("image/svg+xml", "svg"),
    ("image/png", "png"),
    ("image/jpeg", "jpeg"),
    ("application/pdf", "pdf"),
    ("application/javascript", "javascript"),
    ("application/json", "json"),
    ("application/vnd.shutfast.columns+json", "data"),
    ("application/vnd.shutfast.chart+json", "chart"),
];

#[derive(Serialize, Deserialize)]
pub(super) struct ExecutionError {
    name: String,
    value: String,
    traceback: String,
}

impl ExecutionError {
    /// For a failure that is not an exception of the code's.
    pub fn new(name: &str, value: String) -> Self {
        Self {
            name: name.into(),
            traceback: format!("{name}: {value}\n"),
            value,
        }
    }
}

pub(super) struct ExecutionLines {
    /// The lines that have not been taken.
    ready: String,
    stdout: LineBuffer,
    stderr: LineBuffer,
    /// The start of a value whose end has not come yet. It is `None` while one that is too large is passed over.
    value: Option<Vec<u8>>,
    max_value_size: Size,
    /// It is sent last, since a limit that ended the run takes its place.
    error: Option<ExecutionError>,
    /// As in Jupyter, that is no error. smolagents begins with `!pip install`, and gives up on an error.
    has_failed_install: bool,
}

impl ExecutionLines {
    pub fn new(max_value_size: Size) -> Self {
        Self {
            ready: String::new(),
            stdout: LineBuffer::default(),
            stderr: LineBuffer::default(),
            value: Some(Vec::new()),
            max_value_size,
            error: None,
            has_failed_install: false,
        }
    }

    pub fn take(&mut self) -> String {
        std::mem::take(&mut self.ready)
    }

    pub fn has_partial_text(&self) -> bool {
        self.stdout.has_text() || self.stderr.has_text()
    }

    pub fn add_count(&mut self, count: u64) {
        self.add(json!({ "type": "number_of_executions", "execution_count": count }));
    }

    /// Clients ignore a type that they do not know, but fail on an empty line.
    pub fn add_keep_alive(&mut self) {
        self.add(json!({ "type": "keepalive" }));
    }

    pub fn add_output(&mut self, stream: Stream, bytes: &[u8]) {
        let text = match stream {
            Stream::Stdout => self.stdout.push(bytes),
            Stream::Stderr => self.stderr.push(bytes),
            Stream::Results => return self.add_values(bytes),
        };
        self.add_text(stream, &text);
    }

    /// Sends the text that waits for the end of its line.
    pub fn add_partial_text(&mut self) {
        let stdout = self.stdout.take_text();
        self.add_text(Stream::Stdout, &stdout);
        let stderr = self.stderr.take_text();
        self.add_text(Stream::Stderr, &stderr);
    }

    /// For a run that was approved later, whose output no one has relayed.
    pub fn add_stored_output(&mut self, result: &RunResult) {
        self.add_text(Stream::Stdout, &result.stdout);
        self.add_text(Stream::Stderr, &result.stderr);
        for forms in &result.results {
            self.add_value(forms.clone());
        }
    }

    pub fn add_ending(&mut self, result: &RunResult) {
        self.add_last_text();
        let name = match result.outcome {
            Outcome::Exited | Outcome::Pending => None,
            Outcome::Timeout => Some("TimeoutError"),
            Outcome::OutOfMemory => Some("MemoryError"),
            Outcome::OutOfDisk => Some("DiskFullError"),
            Outcome::Signaled | Outcome::Cancelled => Some("ExecutionAborted"),
        };
        if let Some(name) = name {
            let mut causes = vec![format!("the run ended as `{}`", result.outcome)];
            causes.extend_from_slice(&result.notes);
            return self.add_error(&ExecutionError::new(name, causes.join("; ")));
        }
        let has_trouble = result.exit_code != 0 || !result.stderr.is_empty();
        if has_trouble || result.state_lost || !result.blocked_hosts.is_empty() {
            for note in &result.notes {
                self.add_note(note);
            }
        }
        match self.error.take() {
            Some(error) => self.add_error(&error),
            None if result.exit_code == 0 || self.has_failed_install => {}
            None => self.add_error(&ExecutionError::new(
                "ExitCode",
                result.exit_code.to_string(),
            )),
        }
    }

    pub fn add_error(&mut self, error: &ExecutionError) {
        self.add_last_text();
        let mut line = json!(error);
        line["type"] = "error".into();
        self.add(line);
    }

    pub fn add_note(&mut self, note: &str) {
        self.add_text(Stream::Stderr, &format!("shutfast: {note}\n"));
    }

    fn add_last_text(&mut self) {
        let stdout = self.stdout.take_all();
        self.add_text(Stream::Stdout, &stdout);
        let stderr = self.stderr.take_all();
        self.add_text(Stream::Stderr, &stderr);
    }

    fn add_text(&mut self, stream: Stream, text: &str) {
        if text.is_empty() {
            return;
        }
        let kind = match stream {
            Stream::Stderr => "stderr",
            _ => "stdout",
        };
        let nanoseconds = Time::now().0 * 1_000_000;
        self.add(json!({ "type": kind, "text": text, "timestamp": nanoseconds }));
    }

    fn add_values(&mut self, bytes: &[u8]) {
        for piece in bytes.split_inclusive(|byte| *byte == b'\n') {
            if let Some(value) = &mut self.value {
                value.extend_from_slice(piece);
            }
            let limit = self.max_value_size;
            if self
                .value
                .take_if(|value| value.len() as u64 > limit.0)
                .is_some()
            {
                let message = format!(
                    "a result or an exception was left out, because it is over the `output` limit of {limit}"
                );
                self.error = Some(ExecutionError::new("ResultTooLarge", message));
            }
            if piece.ends_with(b"\n")
                && let Some(line) = self.value.replace(Vec::new())
                && let Some(forms) = parse_result(&line)
            {
                self.add_value(forms);
            }
        }
    }

    /// JSON that the workload wrote is checked and passed on as text, since it would take far more room once parsed.
    fn add_value(&mut self, mut forms: BTreeMap<String, String>) {
        if let Some(error) = forms.get(ERROR) {
            self.error = serde_json::from_str(error).ok();
            return;
        }
        if forms.contains_key(FAILED_INSTALL_MARK) {
            self.has_failed_install = true;
            return;
        }
        let is_main = forms.remove(MAIN_MARK).is_some();
        let mut members = vec![format!(r#""type":"result","is_main_result":{is_main}"#)];
        for (media_type, field) in FIELDS {
            if let Some(form) = forms.remove(media_type) {
                members.push(format!(r#""{field}":{}"#, form_as_json(media_type, &form)));
            }
        }
        let extra = forms.iter().map(|(media_type, form)| {
            format!("{}:{}", json!(media_type), form_as_json(media_type, form))
        });
        members.push(format!(
            r#""extra":{{{}}}"#,
            extra.collect::<Vec<_>>().join(",")
        ));
        self.add(format_args!("{{{}}}", members.join(",")));
    }

    fn add(&mut self, json: impl ToString) {
        // The Python client also splits lines at these, which JSON can have only inside a string.
        let line = json
            .to_string()
            .replace('\u{85}', r"\u0085")
            .replace('\u{2028}', r"\u2028")
            .replace('\u{2029}', r"\u2029");
        self.ready.push_str(&line);
        self.ready.push('\n');
    }
}

fn form_as_json(media_type: &str, form: &str) -> String {
    if media_type.ends_with("json") && serde_json::from_str::<IgnoredAny>(form).is_ok() {
        return form.replace(['\n', '\r'], " ");
    }
    let unquoted = |quote| form.strip_prefix(quote)?.strip_suffix(quote);
    match media_type {
        // E2B shows a string without its quotes.
        "text/plain" => json!(unquoted('\'').or(unquoted('"')).unwrap_or(form)).to_string(),
        _ => json!(form).to_string(),
    }
}
