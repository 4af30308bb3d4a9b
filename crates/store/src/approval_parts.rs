//! A request that waits for approval, laid out for a person. Nothing in it is left out or left encoded.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::Value;
use shutfast_api::text::{command_line, quoted, spelt_out};

use crate::approvals::Approval;

/// These fields have their place beside the request, or do not bear on what it does.
const SHOWN_ELSEWHERE: [&str; 5] = ["language", "source", "profile", "limits", "stream"];
/// The fields that say what runs. The others often hold secrets.
const CODE_FIELDS: [&str; 5] = ["command", "code", "message", "language", "args"];

impl Approval {
    /// Removes the request's input, variables and files, for a reader who does not decide it.
    pub fn keep_only_code(&mut self) {
        if let Some(Value::Object(request)) = &mut self.request {
            request.retain(|field, _| CODE_FIELDS.contains(&field.as_str()));
        }
    }

    /// Each command that a rule asks about, with why. The commands are raw.
    pub fn concerns(&self) -> impl Iterator<Item = (&str, &str)> {
        let asked = items(&self.question.findings)
            .iter()
            .filter(|finding| finding["verdict"] == "ask");
        asked.filter_map(|finding| finding["command"].as_str().zip(finding["reason"].as_str()))
    }

    /// Each part's name and text, with what runs first. The names are safe to show; the texts are raw.
    pub fn parts(&self) -> Vec<(String, String)> {
        let Some(request) = self.request.as_ref().and_then(Value::as_object) else {
            return Vec::new();
        };
        let mut parts = Vec::new();
        let mut settings = Vec::new();
        for (field, value) in request {
            match field.as_str() {
                "command" => parts.insert(0, ("command".into(), words(value))),
                "message" => parts.insert(0, ("message".into(), source_code(value))),
                "code" => {
                    let language = request.get("language").map_or("python".into(), text);
                    parts.insert(0, (language, source_code(value)));
                }
                "args" => parts.push(("arguments".into(), words(value))),
                "stdin" => parts.push(("input".into(), text(value))),
                "stdin_base64" => parts.push(("input".into(), decoded(value))),
                "files" => parts.extend(items(value).iter().map(file)),
                field if SHOWN_ELSEWHERE.contains(&field) => {}
                _ => settings.push(format!("{field} = {value}")),
            }
        }
        if !self.question.outline.is_empty() {
            parts.push(("what runs".into(), self.question.outline.join("\n")));
        }
        if !settings.is_empty() {
            parts.push(("settings".into(), settings.join("\n")));
        }
        parts
    }
}

fn items(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

fn words(value: &Value) -> String {
    command_line(items(value).iter().filter_map(Value::as_str))
}

fn text(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), Into::into)
}

/// In source code CRLF is a line's end, and marking each would teach people to ignore marks.
fn source_code(value: &Value) -> String {
    text(value).replace("\r\n", "\n")
}

fn decoded(value: &Value) -> String {
    let encoded: String = text(value).split_ascii_whitespace().collect();
    BASE64_STANDARD
        .decode(&encoded)
        .map_or(encoded, |bytes| spelt_out(&bytes))
}

fn file(file: &Value) -> (String, String) {
    let mode = file
        .get("mode")
        .map(|mode| format!(", mode {}", quoted(&text(mode))))
        .unwrap_or_default();
    // The path is shown in full, because its end says where the file goes.
    let path = shutfast_api::text::visible(&text(&file["path"])).replace('\n', "\\n");
    let content = match file.get("content") {
        Some(content) => text(content),
        None => decoded(&file["content_base64"]),
    };
    (format!("file `{path}`{mode}"), content)
}
