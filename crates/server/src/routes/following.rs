//! The events of a run that goes on when its reader hangs up.

use std::fs::File;
use std::pin::pin;
use std::sync::Arc;

use axum::body::Bytes;
use axum::response::Response;
use serde_json::json;
use shutfast_api::Error;
use shutfast_service::{Lookup, PendingRun, ReaderOptions, RunEvent, RunReader};
use shutfast_store::{StoredAnswer, Token};
use tokio::sync::mpsc;
use tokio::time::timeout;

use super::events::{KEEP_ALIVE, KEEP_ALIVE_INTERVAL, event_response};
use super::output_events::{OutputEvents, event};
use crate::app::App;
use crate::body::{BodyChunk, read_file_chunk, streamed_body};
use crate::error::internal_error;

/// A client's request to follow one of its tenant's runs.
pub(super) struct Following {
    pub who: Token,
    pub id: String,
    /// The first event, if there is one before the run's own.
    pub pending: Option<PendingRun>,
    /// Absent if the run waits for approval or has ended. One is then made with `options`.
    pub reader: Option<RunReader>,
    pub options: ReaderOptions,
}

impl Following {
    pub fn respond(self, app: Arc<App>) -> Response {
        let first = self
            .pending
            .map_or(KEEP_ALIVE, |pending| event("pending", json!(pending)));
        let (sender, chunks) = mpsc::channel(1);
        let stream = AttachedStream {
            app,
            who: self.who,
            id: self.id,
            sender,
        };
        tokio::spawn(async move {
            let relay = async {
                if let Err(error) = stream.relay(self.reader, self.options).await {
                    stream.send(event("error", json!({ "error": error }))).await;
                }
            };
            tokio::select! {
                () = relay => {}
                () = stream.sender.closed() => {}
            }
        });
        event_response(streamed_body(first, chunks, ()))
    }
}

/// One client's stream of a run's events.
struct AttachedStream {
    app: Arc<App>,
    who: Token,
    id: String,
    sender: mpsc::Sender<BodyChunk>,
}

impl AttachedStream {
    async fn look_up(&self) -> Result<Lookup, Error> {
        let who = self.who.clone();
        let id = self.id.clone();
        let collect = move |app: &App| app.service.runs().collect(&who, &id);
        self.app.blocking(collect).await
    }

    async fn send(&self, bytes: Bytes) {
        // The send fails only if the client has gone, which ends the task.
        drop(self.sender.send(Ok(bytes)).await);
    }

    async fn with_keep_alive<T>(&self, next: impl Future<Output = T>) -> T {
        let mut next = pin!(next);
        loop {
            match timeout(KEEP_ALIVE_INTERVAL, &mut next).await {
                Ok(value) => return value,
                Err(_) => self.send(KEEP_ALIVE).await,
            }
        }
    }

    async fn relay(&self, reader: Option<RunReader>, options: ReaderOptions) -> Result<(), Error> {
        let mut reader = match reader {
            Some(reader) => reader,
            None => {
                let follow = self.app.follow_run(&self.who, &self.id, options);
                self.with_keep_alive(follow).await?
            }
        };
        let mut output = OutputEvents::default();
        loop {
            match self.with_keep_alive(reader.next()).await {
                RunEvent::Started(run) => {
                    let data =
                        json!({ "id": self.id, "pid": run.pid, "enforcement": run.enforcement });
                    self.send(event("started", data)).await;
                }
                RunEvent::Output(stream, bytes) => {
                    if let Some(text) = output.push(stream, &bytes) {
                        self.send(text).await;
                    }
                }
                RunEvent::Missed(counts) => {
                    self.flush(&mut output).await;
                    self.send(event("missed", json!(counts))).await;
                }
                RunEvent::Ended(ending) => {
                    drop(reader);
                    self.flush(&mut output).await;
                    ending?;
                    return self.send_result().await;
                }
            }
        }
    }

    async fn flush(&self, output: &mut OutputEvents) {
        for text in output.flush() {
            self.send(text).await;
        }
    }

    async fn send_result(&self) -> Result<(), Error> {
        match self.look_up().await? {
            Lookup::Ended(StoredAnswer::Text(text)) => self.send(event("result", text)).await,
            Lookup::Ended(StoredAnswer::File(file, _)) => {
                if let Err(error) = self.send_result_file(Arc::new(file)).await {
                    // No event can follow a part of one, so the connection is cut.
                    drop(self.sender.send(Err(error)).await);
                }
            }
            Lookup::Waiting(_) | Lookup::Running(_) => return Err(internal_error()),
        }
        Ok(())
    }

    async fn send_result_file(&self, file: Arc<File>) -> Result<(), Error> {
        let read = move |_: &App| {
            read_file_chunk(&file)
                .inspect_err(|error| tracing::error!(%error, "a stored result cannot be read"))
                .map_err(|_| internal_error())
        };
        self.send("event: result\ndata: ".into()).await;
        while let Some(chunk) = self.app.blocking(read.clone()).await? {
            self.send(chunk).await;
        }
        self.send("\n\n".into()).await;
        Ok(())
    }
}
