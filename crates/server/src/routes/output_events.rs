//! The text of server-sent events, and of those that carry a run's output.

use std::fmt::Display;

use axum::body::Bytes;
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::json;
use shutfast_runtime::Stream;

use crate::body::incomplete_character_length;

pub(super) fn event(name: &str, json: impl Display) -> Bytes {
    format!("event: {name}\ndata: {json}\n\n").into()
}

/// Makes `stdout` and `stderr` events that do not cut a character in two.
#[derive(Default)]
pub(super) struct OutputEvents {
    /// The start of a character on standard output whose end has not come yet.
    unsent_stdout: Vec<u8>,
    unsent_stderr: Vec<u8>,
}

impl OutputEvents {
    /// `None` if there is nothing to send yet.
    pub fn push(&mut self, stream: Stream, bytes: &[u8]) -> Option<Bytes> {
        let (name, unsent) = match stream {
            Stream::Stdout => ("stdout", &mut self.unsent_stdout),
            Stream::Stderr => ("stderr", &mut self.unsent_stderr),
            Stream::Results => return None,
        };
        unsent.extend_from_slice(bytes);
        let incomplete = unsent.split_off(unsent.len() - incomplete_character_length(unsent));
        output_event(name, &std::mem::replace(unsent, incomplete))
    }

    /// The events for what was held back, when its end will not come.
    pub fn flush(&mut self) -> Vec<Bytes> {
        let held = std::mem::take(self);
        let events = [
            output_event("stdout", &held.unsent_stdout),
            output_event("stderr", &held.unsent_stderr),
        ];
        events.into_iter().flatten().collect()
    }
}

fn output_event(name: &str, bytes: &[u8]) -> Option<Bytes> {
    let data = match str::from_utf8(bytes) {
        Ok("") => return None,
        Ok(text) => json!({ "text": text }),
        Err(_) => json!({
            "text": String::from_utf8_lossy(bytes),
            "base64": BASE64_STANDARD.encode(bytes),
        }),
    };
    Some(event(name, data))
}
