//! A run's server-sent events.

use std::io::{self, BufRead, Read};

use shutfast_api::{Error, RunResult};
use shutfast_http::BodyReader;

use super::schemas::{ErrorEnvelope, RemoteOutput, RemoteStart, exact_bytes};
use super::transport::{bounded, relayed};

const MAX_LINE_BYTES: u64 = 256 << 20;

pub enum RemoteEvent {
    Started(Box<RemoteStart>),
    Stdout(Vec<u8>),
    Stderr(Vec<u8>),
    /// The last event of a run that ended.
    Result(Box<RunResult>),
    /// The last event of a run that the server could not finish.
    Error(Error),
}

/// The events of one run. If this is dropped before the last event, the server cancels the run.
pub struct RemoteEvents<R = BodyReader>(pub(super) R);

impl<R: BufRead> RemoteEvents<R> {
    /// Waits for the next event. The end of the stream is an error, because callers stop at a run's last event.
    pub fn next_event(&mut self) -> io::Result<RemoteEvent> {
        let mut name = String::new();
        loop {
            let line = self.next_line()?;
            if let Some(value) = line.strip_prefix("event:") {
                name = value.trim().to_owned();
            } else if let Some(data) = line.strip_prefix("data:") {
                let event = parse_event(&name, data).map_err(|error| {
                    let cause = bounded(&error.to_string());
                    io::Error::other(format!(
                        "the remote server's answer is not shutfast's: {cause}"
                    ))
                })?;
                if let Some(event) = event {
                    return Ok(event);
                }
            }
        }
    }

    fn next_line(&mut self) -> io::Result<String> {
        const CUT_OFF: &str = "the remote server's answer was cut off";
        let mut line = String::new();
        match self.0.by_ref().take(MAX_LINE_BYTES).read_line(&mut line) {
            Ok(_) if line.ends_with('\n') => Ok(line),
            Ok(_) => Err(io::Error::other(CUT_OFF)),
            Err(error) => Err(io::Error::other(format!("{CUT_OFF}: {error}"))),
        }
    }
}

/// Returns `None` for a kind of event that only a later version knows.
fn parse_event(name: &str, data: &str) -> io::Result<Option<RemoteEvent>> {
    // Parsing from bytes shares its code with the parsing of responses.
    let data = data.as_bytes();
    Ok(Some(match name {
        "started" => RemoteEvent::Started(serde_json::from_slice(data)?),
        "stdout" => RemoteEvent::Stdout(parse_output(data)?),
        "stderr" => RemoteEvent::Stderr(parse_output(data)?),
        "result" => RemoteEvent::Result(serde_json::from_slice(data)?),
        "error" => {
            let envelope: ErrorEnvelope = serde_json::from_slice(data)?;
            RemoteEvent::Error(relayed(&envelope.error))
        }
        _ => return Ok(None),
    }))
}

fn parse_output(data: &[u8]) -> io::Result<Vec<u8>> {
    let output: RemoteOutput = serde_json::from_slice(data)?;
    exact_bytes(&output.text, output.base64.as_deref()).map_err(io::Error::other)
}

#[cfg(test)]
mod tests {
    use shutfast_api::Code;

    use super::*;

    fn first_event(stream: &str) -> io::Result<RemoteEvent> {
        RemoteEvents(stream.as_bytes()).next_event()
    }

    #[test]
    fn comments_and_unknown_events_are_skipped() {
        let stream = ":\n\nevent: new\ndata: 1\n\nevent: stdout\ndata: {\"text\":\"?\",\"base64\":\"/w==\"}\n\n";
        assert!(matches!(first_event(stream), Ok(RemoteEvent::Stdout(bytes)) if bytes == [0xFF]));
    }

    #[test]
    fn a_stream_that_ends_early_or_is_malformed_is_an_error() {
        for stream in [
            "",
            "event: stdout\ndata: {\"text\":\"a\"}",
            "event: result\ndata: {}\n\n",
        ] {
            assert!(first_event(stream).is_err(), "{stream}");
        }
    }

    #[test]
    fn our_own_bad_token_is_not_blamed_on_the_caller() {
        let data = r#"{"error":{"code":"unauthorized","message":"m","remedy":"r"}}"#;
        let Ok(RemoteEvent::Error(error)) = first_event(&format!("event: error\ndata: {data}\n\n"))
        else {
            panic!("it is an error event");
        };
        assert_eq!(error.code, Code::IsolationUnavailable);
    }
}
