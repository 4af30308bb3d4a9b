//! A run as server-sent events.

use std::sync::Arc;
use std::time::Duration;

use axum::body::Bytes;
use axum::http::header;
use axum::response::IntoResponse;
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::json;
use shutfast_engine::Stream;
use shutfast_engine::service::{Observer, RunHandle, RunRequest};
use shutfast_policy::Enforcement;
use tokio::sync::mpsc;

use super::runs::{CancelOnDrop, execute};
use crate::App;
use crate::body::{Piece, streamed};
use crate::error::{Answer, internal};

pub(super) const MEDIA_TYPE: &str = "text/event-stream";
/// So that a proxy or client does not give up on a quiet run.
const KEEP_ALIVE: Duration = Duration::from_secs(4);

struct Events {
    run: Arc<RunHandle>,
    out: mpsc::Sender<Piece>,
    started: bool,
    /// For each stream, the start of a character whose end has not come.
    unfinished: [Vec<u8>; 2],
}

/// A refusal before the run starts is an ordinary error response.
pub(super) async fn stream(app: &Arc<App>, run: Arc<RunHandle>, request: RunRequest) -> Answer {
    let (out, mut pieces) = mpsc::channel(4);
    let (cancel, quiet) = (CancelOnDrop(run.clone()), out.downgrade());
    let ended = app.blocking(move |app| {
        let mut events = Events { run: run.clone(), out, started: false, unfinished: Default::default() };
        let answer = execute(app, &run, request, &mut events);
        [Stream::Stdout, Stream::Stderr].into_iter().for_each(|stream| events.flush(stream, 0));
        match answer {
            Err(refusal) if !events.started => return Err(refusal),
            Err(refusal) => events.send("error", &json!({ "error": refusal }).to_string()),
            Ok(result) => events.send("result", &result),
        }
        Ok(())
    });
    let Some(first) = pieces.recv().await else {
        return Err(ended.await.err().unwrap_or_else(internal).into());
    };
    tokio::spawn(keep_alive(quiet));
    Ok(([(header::CONTENT_TYPE, MEDIA_TYPE)], streamed(first?, pieces, cancel)).into_response())
}

async fn keep_alive(out: mpsc::WeakSender<Piece>) {
    loop {
        tokio::time::sleep(KEEP_ALIVE).await;
        let Some(out) = out.upgrade() else { return };
        // A full queue is traffic enough.
        drop(out.try_send(Ok(Bytes::from_static(b":\n\n"))));
    }
}

impl Events {
    fn send(&self, name: &str, json: &str) {
        // With no reader left, the run has been cancelled.
        drop(self.out.blocking_send(Ok(format!("event: {name}\ndata: {json}\n\n").into())));
    }

    /// Sends what has gathered, but for the last `kept` bytes.
    fn flush(&mut self, stream: Stream, kept: usize) {
        let waiting = &mut self.unfinished[usize::from(stream == Stream::Stderr)];
        let bytes: Vec<u8> = waiting.drain(..waiting.len() - kept).collect();
        let data = match str::from_utf8(&bytes) {
            Ok("") => return,
            Ok(text) => json!({ "text": text }),
            Err(_) => {
                json!({ "text": String::from_utf8_lossy(&bytes), "base64": BASE64_STANDARD.encode(&bytes) })
            }
        };
        self.send(if stream == Stream::Stderr { "stderr" } else { "stdout" }, &data.to_string());
    }
}

impl Observer for Events {
    fn started(&mut self, enforcement: &Enforcement) {
        self.started = true;
        self.send("started", &json!({ "id": self.run.id(), "enforcement": enforcement }).to_string());
    }

    fn output(&mut self, stream: Stream, bytes: &[u8]) {
        if stream != Stream::Results {
            let waiting = &mut self.unfinished[usize::from(stream == Stream::Stderr)];
            waiting.extend_from_slice(bytes);
            let last = waiting.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
            let is_cut = str::from_utf8(last).is_err_and(|error| error.error_len().is_none());
            let kept = if is_cut { last.len() } else { 0 };
            self.flush(stream, kept);
        }
    }
}
