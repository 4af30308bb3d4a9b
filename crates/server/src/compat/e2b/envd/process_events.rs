//! A run's events as envd's Process service streams them.

use std::sync::Arc;
use std::time::Duration;

use axum::response::Response;
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};
use shutfast_api::{Code, Error, Outcome};
use shutfast_runtime::Stream;
use shutfast_service::{ReaderOptions, RunEnding, RunEvent, RunHandle, RunReader};

use super::connect::{MessageSource, deadline_exceeded, stream_response};
use crate::error::internal_error;

/// A client has no way to ask for output that it missed, so a run waits long for it. It must not wait for ever,
/// since clients leave the streams of background commands unread.
const PATIENCE: Duration = Duration::from_secs(20);
const NO_ROOT_NOTE: &str =
    "the command ran as `user`, since only a sandbox that is made from an image has a root";

/// As in envd, a client that connects gets only the output that follows.
pub(super) fn reader_options(with_history: bool) -> ReaderOptions {
    ReaderOptions {
        with_history,
        patience: PATIENCE,
    }
}

pub(super) struct ProcessStream {
    pub reader: RunReader,
    /// Absent if the run had ended before it was followed.
    pub run: Option<Arc<RunHandle>>,
    pub has_terminal: bool,
    pub lacks_root: bool,
    pub has_ended: bool,
}

impl ProcessStream {
    /// Waits until the run has started. A refusal to start it is the error.
    pub async fn respond(mut self, timeout: Option<Duration>) -> Result<Response, Error> {
        let pid = match self.reader.next().await {
            RunEvent::Started(run) => run.pid,
            RunEvent::Ended(Err(error)) => return Err(error),
            // It was cancelled in the queue, and the reader gives its end again.
            RunEvent::Ended(Ok(_)) => None,
            RunEvent::Output(..) | RunEvent::Missed(_) => return Err(internal_error()),
        };
        let start = json!({ "event": { "start": { "pid": pid.unwrap_or(0) } } });
        Ok(stream_response(&start, self, timeout))
    }

    fn data(&self, stream: Stream, bytes: &[u8]) -> Value {
        let name = match stream {
            _ if self.has_terminal => "pty",
            Stream::Stderr => "stderr",
            _ => "stdout",
        };
        json!({ "data": { name: BASE64_STANDARD.encode(bytes) } })
    }

    fn end(&self, ending: Result<RunEnding, Error>) -> Result<Value, Error> {
        let exited = ending
            .as_ref()
            .is_ok_and(|ending| ending.outcome == Outcome::Exited);
        if !exited
            && self
                .run
                .as_ref()
                .is_some_and(|run| run.has_lost_its_sandbox())
        {
            let message = "the sandbox was killed or reached its end of life while the command ran";
            return Err(Error::new(Code::SandboxLost, message, "create another"));
        }
        let RunEnding {
            outcome,
            exit_code,
            signal,
            mut notes,
        } = ending?;
        let status = match (outcome, signal) {
            (Outcome::Exited, _) => format!("exit status {exit_code}"),
            (Outcome::Timeout, _) => {
                notes.insert(0, "the command was killed at its time limit".into());
                return Err(deadline_exceeded(&notes.join("; ")));
            }
            (Outcome::Signaled, Some(signal)) => format!("signal: {signal}"),
            _ => outcome.to_string(),
        };
        // envd gives -1 for a process that did not exit by itself.
        let mut end = json!({ "exitCode": if exited { exit_code } else { -1 }, "exited": exited, "status": status });
        if !exited || exit_code != 0 {
            notes.insert(0, status);
            notes.extend(self.lacks_root.then(|| NO_ROOT_NOTE.into()));
            end["error"] = notes.join("; ").into();
        }
        Ok(json!({ "end": end }))
    }
}

impl MessageSource for ProcessStream {
    async fn next(&mut self) -> Result<Option<Value>, Error> {
        if self.has_ended {
            return Ok(None);
        }
        let event = match self.reader.next().await {
            RunEvent::Started(_) => return Ok(Some(Self::keep_alive())),
            RunEvent::Output(stream, bytes) => self.data(stream, &bytes),
            RunEvent::Missed(counts) => {
                let bytes = counts.stdout_bytes + counts.stderr_bytes;
                let note = format!(
                    "\n[shutfast: {bytes} bytes of output were dropped, because they were not read]\n"
                );
                self.data(Stream::Stderr, note.as_bytes())
            }
            RunEvent::Ended(ending) => {
                self.has_ended = true;
                self.end(ending)?
            }
        };
        Ok(Some(json!({ "event": event })))
    }

    fn keep_alive() -> Value {
        json!({ "event": { "keepalive": {} } })
    }
}
