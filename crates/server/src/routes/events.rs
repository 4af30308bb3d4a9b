//! A run as server-sent events.

use std::sync::Arc;
use std::time::Duration;

use axum::body::Bytes;
use axum::http::header;
use axum::response::IntoResponse;
use base64::prelude::{BASE64_STANDARD, Engine};
use parking_lot::Mutex;
use serde_json::json;
use shutfast_api::Enforcement;
use shutfast_runtime::Stream;
use shutfast_service::{Executed, Observer, RunHandle, RunRequest};
use shutfast_store::StoredAnswer;
use tokio::sync::mpsc;

use super::respond;
use crate::App;
use crate::body::{Piece, next_piece, streamed};
use crate::error::{Answer, internal};
use crate::runs::CancelOnDrop;

pub(super) const MEDIA_TYPE: &str = "text/event-stream";
/// So that a proxy or client does not give up on a quiet run.
const KEEP_ALIVE: Duration = Duration::from_secs(4);

struct Events {
    run: Arc<RunHandle>,
    out: mpsc::Sender<Piece>,
    started: bool,
    /// Stops the keep-alive, which must not land inside an event that is sent in pieces.
    ending: Arc<Mutex<bool>>,
    /// For each stream, the start of a character whose end has not come.
    unfinished: [Vec<u8>; 2],
}

/// A refusal before the run starts is an ordinary response, as is a wait for approval.
pub(super) async fn stream(app: &Arc<App>, run: Arc<RunHandle>, request: RunRequest) -> Answer {
    let (out, mut pieces) = mpsc::channel(4);
    let (cancel, quiet, ending) = (
        CancelOnDrop(run.clone()),
        out.downgrade(),
        Arc::<Mutex<bool>>::default(),
    );
    let mut events = Events {
        run: run.clone(),
        out,
        started: false,
        ending: ending.clone(),
        unfinished: Default::default(),
    };
    let unstarted = app.blocking(move |app| {
        let executed = app.execute(&run, request, &mut events);
        [Stream::Stdout, Stream::Stderr]
            .into_iter()
            .for_each(|stream| events.flush(stream, 0));
        match executed {
            Ok(Executed::Ended(ended)) => {
                drop(ended.result);
                events.send_result(ended.answer);
            }
            Err(refusal) if events.started => {
                events.send("error", &json!({ "error": refusal }).to_string())
            }
            unstarted => return unstarted.map(|executed| Some(respond(executed))),
        }
        Ok(None)
    });
    let Some(first) = pieces.recv().await else {
        return Ok(unstarted.await?.ok_or_else(internal)?);
    };
    tokio::spawn(keep_alive(quiet, ending));
    Ok((
        [(header::CONTENT_TYPE, MEDIA_TYPE)],
        streamed(first?, pieces, cancel),
    )
        .into_response())
}

async fn keep_alive(out: mpsc::WeakSender<Piece>, ending: Arc<Mutex<bool>>) {
    loop {
        tokio::time::sleep(KEEP_ALIVE).await;
        let ending = ending.lock();
        let Some(out) = out.upgrade().filter(|_| !*ending) else {
            return;
        };
        // A full queue is traffic enough.
        drop(out.try_send(Ok(Bytes::from_static(b":\n\n"))));
    }
}

impl Events {
    fn send(&self, name: &str, json: &str) {
        // With no reader left, the run has been cancelled.
        drop(
            self.out
                .blocking_send(Ok(format!("event: {name}\ndata: {json}\n\n").into())),
        );
    }

    fn send_result(&self, answer: StoredAnswer) {
        let file = match answer {
            StoredAnswer::Text(text) => return self.send("result", &text),
            StoredAnswer::File(file, _) => file,
        };
        *self.ending.lock() = true;
        let json = std::iter::from_fn(|| next_piece(&file).map_err(|_| internal()).transpose());
        let mut pieces = [Ok("event: result\ndata: ".into())]
            .into_iter()
            .chain(json)
            .chain([Ok("\n\n".into())]);
        drop(pieces.try_for_each(|piece| self.out.blocking_send(piece)));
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
        self.send(
            if stream == Stream::Stderr {
                "stderr"
            } else {
                "stdout"
            },
            &data.to_string(),
        );
    }
}

impl Observer for Events {
    fn started(&mut self, enforcement: &Enforcement) {
        self.started = true;
        self.send(
            "started",
            &json!({ "id": self.run.id(), "enforcement": enforcement }).to_string(),
        );
    }

    fn output(&mut self, stream: Stream, bytes: &[u8]) {
        if stream != Stream::Results {
            let waiting = &mut self.unfinished[usize::from(stream == Stream::Stderr)];
            waiting.extend_from_slice(bytes);
            let last = waiting
                .utf8_chunks()
                .last()
                .map_or(&[][..], |chunk| chunk.invalid());
            let is_cut = str::from_utf8(last).is_err_and(|error| error.error_len().is_none());
            let kept = if is_cut { last.len() } else { 0 };
            self.flush(stream, kept);
        }
    }
}
