//! A request that waits for approval, laid out for a person. Nothing in it is left out or left encoded.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::Value;
use shutfast_api::text::{command_line, quoted, spelt_out};

use crate::Approval;

/// These have their place beside the request, or do not bear on what it does.
const SHOWN_ELSEWHERE: [&str; 4] = ["source", "profile", "limits", "stream"];

impl Approval {
    /// Each command that a rule asks about, with why. The commands are raw.
    pub fn concerns(&self) -> impl Iterator<Item = (&str, &str)> {
        let asked = self
            .question
            .findings
            .as_array()
            .into_iter()
            .flatten()
            .filter(|finding| finding["verdict"] == "ask");
        asked.filter_map(|finding| finding["command"].as_str().zip(finding["reason"].as_str()))
    }

    /// Each part's name and text, with what runs first. The names are safe to show; the texts are raw.
    pub fn parts(&self) -> Vec<(String, String)> {
        let Some(request) = self.request.as_ref().and_then(Value::as_object) else {
            return Vec::new();
        };
        let (mut parts, mut settings) = (Vec::new(), Vec::new());
        for (field, value) in request
            .iter()
            .filter(|(field, _)| !SHOWN_ELSEWHERE.contains(&field.as_str()))
        {
            let items = || value.as_array().into_iter().flatten();
            let words = || command_line(items().filter_map(Value::as_str));
            match field.as_str() {
                "command" => parts.insert(0, ("command".into(), words())),
                "message" => parts.insert(0, ("message".into(), lines(value))),
                "code" => parts.insert(
                    0,
                    (
                        request.get("language").map_or("python".into(), text),
                        lines(value),
                    ),
                ),
                "language" => {}
                "args" => parts.push(("arguments".into(), words())),
                "stdin" => parts.push(("input".into(), text(value))),
                "stdin_base64" => parts.push(("input".into(), decoded(value))),
                "files" => parts.extend(items().map(file)),
                _ => settings.push(format!("{field} = {value}")),
            }
        }
        let outline = &self.question.outline;
        parts.extend((!outline.is_empty()).then(|| ("what runs".into(), outline.join("\n"))));
        parts.extend((!settings.is_empty()).then(|| ("settings".into(), settings.join("\n"))));
        parts
    }
}

fn text(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), Into::into)
}

/// In source code CRLF is a line's end, and marking each would teach people to ignore marks.
fn lines(value: &Value) -> String {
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
    // In full: the end of a long path is what says where the file goes.
    let path = shutfast_api::text::visible(&text(&file["path"])).replace('\n', "\\n");
    (
        format!("file `{path}`{mode}"),
        file.get("content")
            .map_or_else(|| decoded(&file["content_base64"]), text),
    )
}
