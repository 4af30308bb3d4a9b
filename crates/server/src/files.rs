//! File calls in a sandbox, for every protocol.

use std::ffi::OsString;
use std::sync::Arc;

use axum::body::{Body, Bytes};
use axum::http::header;
use axum::response::IntoResponse;
use shutfast_api::text::quoted;
use shutfast_api::{Code, Error, Size};
use shutfast_runtime::call::Source;
use shutfast_runtime::{FileKind, FileOp, FileStatus, Watch, WatchTarget};
use shutfast_store::Token;
use tokio::sync::mpsc;

use crate::app::App;
use crate::body::{next_chunk, streamed_body};
use crate::error::{ApiResult, internal_error};

/// The sandbox that a request names, and who is asking.
#[derive(Clone)]
pub(crate) struct SandboxFiles {
    pub app: Arc<App>,
    pub who: Token,
    pub sandbox: String,
}

impl SandboxFiles {
    /// Runs `work` on a thread that may block, to its end even if the caller hangs up.
    pub async fn blocking<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Self) -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        let files = self.clone();
        self.app.blocking(move |_| work(&files)).await
    }

    /// Does one operation, with `source` as its input. This blocks.
    pub fn call_blocking(
        &self,
        operation: FileOp,
        source: Source,
    ) -> Result<Vec<FileStatus>, Error> {
        self.app
            .service
            .sandboxes()
            .call_and_decode(&self.who, &self.sandbox, operation, source)
    }

    /// Does one operation, with a request body as its input.
    pub async fn call(&self, operation: FileOp, mut input: Body) -> Result<Vec<FileStatus>, Error> {
        let runtime = tokio::runtime::Handle::current();
        self.blocking(move |files| {
            let mut next = || Ok(runtime.block_on(next_chunk(&mut input))?.map(Vec::from));
            files.call_blocking(operation, Source::Chunks(&mut next))
        })
        .await
    }

    /// Does an operation that answers with the status of one file.
    pub async fn call_for_status(
        &self,
        operation: FileOp,
        input: Body,
    ) -> Result<FileStatus, Error> {
        self.call(operation, input)
            .await?
            .pop()
            .ok_or_else(internal_error)
    }

    /// Lists a folder, sorted by name.
    pub async fn list(&self, path: OsString) -> Result<Vec<FileStatus>, Error> {
        self.blocking(|files| {
            let mut entries = files.call_blocking(FileOp::List(path), Source::Nothing)?;
            entries.sort_by(|a, b| a.name.cmp(&b.name));
            Ok(entries)
        })
        .await
    }

    /// Returns once the watch is in place.
    pub async fn watch(&self, target: WatchTarget) -> Result<Watch, Error> {
        let begun = self.blocking(|Self { app, who, sandbox }| {
            app.service.sandboxes().watch(who, sandbox, target)
        });
        let mut watch = begun.await?;
        watch.started().await?;
        Ok(watch)
    }

    /// Reads a whole file into memory, for a protocol that answers with it inside JSON.
    pub async fn read(&self, path: OsString, max_size: Size) -> Result<Vec<u8>, Error> {
        let message = format!(
            "{} is over the {max_size} that this call reads",
            quoted(&path.to_string_lossy())
        );
        self.blocking(move |Self { app, who, sandbox }| {
            let mut content = Vec::new();
            let mut collect = |chunk: Vec<u8>| {
                if (content.len() + chunk.len()) as u64 > max_size.0 {
                    return Err(Error::new(
                        Code::TooLarge,
                        &message,
                        "read it in parts, with code",
                    ));
                }
                content.extend(chunk);
                Ok(())
            };
            app.service.sandboxes().call(
                who,
                sandbox,
                FileOp::Read(path),
                Source::Nothing,
                &mut collect,
            )?;
            Ok(content)
        })
        .await
    }

    /// Streams what an operation reads. An error before the first chunk is an ordinary response.
    pub async fn download(self, operation: FileOp, media_type: &'static str) -> ApiResult {
        let (sender, mut chunks) = mpsc::channel(4);
        let done = self.app.blocking(move |app| {
            let hung_up = |_| Error::invalid("the caller hung up", "read the whole answer");
            let mut sink = |bytes: Vec<u8>| sender.blocking_send(Ok(bytes.into())).map_err(hung_up);
            let read = app.service.sandboxes().call(
                &self.who,
                &self.sandbox,
                operation,
                Source::Nothing,
                &mut sink,
            );
            if let Err(error) = read {
                sender.blocking_send(Err(error)).map_err(hung_up)?;
            }
            Ok(())
        });
        let first = match chunks.recv().await {
            Some(first) => first?,
            None => {
                done.await?;
                Bytes::new()
            }
        };
        let headers = [
            (header::CONTENT_TYPE, media_type),
            (header::CONTENT_DISPOSITION, "attachment"),
        ];
        Ok((headers, streamed_body(first, chunks, ())).into_response())
    }
}

pub(crate) fn kind_name(kind: FileKind) -> &'static str {
    match kind {
        FileKind::File => "file",
        FileKind::Directory => "directory",
        FileKind::Symlink => "symlink",
        FileKind::Other => "other",
    }
}
