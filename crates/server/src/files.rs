//! File calls in a sandbox, for every protocol.

use std::ffi::OsString;
use std::sync::Arc;

use axum::body::{Body, Bytes};
use axum::http::header;
use axum::response::IntoResponse;
use shutfast_api::text::quoted;
use shutfast_api::{Code, Error, Size};
use shutfast_runtime::{FileKind, FileOp, FileStatus};
use shutfast_service::Source;
use shutfast_store::Token;
use tokio::sync::mpsc;

use crate::App;
use crate::body::{next_chunk, streamed};
use crate::error::{Answer, internal};

/// The sandbox that a request names, and who is asking.
#[derive(Clone)]
pub(crate) struct Files {
    pub app: Arc<App>,
    pub who: Token,
    pub sandbox: String,
}

impl Files {
    /// Runs `work` on a thread that may block, to its end even if the caller hangs up.
    pub async fn blocking<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Self) -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        let files = self.clone();
        self.app.blocking(move |_| work(&files)).await
    }

    /// Blocks.
    pub fn ask_now(&self, call: FileOp, source: Source) -> Result<Vec<FileStatus>, Error> {
        self.app.service.ask(&self.who, &self.sandbox, call, source)
    }

    pub async fn ask(&self, call: FileOp, mut input: Body) -> Result<Vec<FileStatus>, Error> {
        let runtime = tokio::runtime::Handle::current();
        self.blocking(move |files| {
            let mut next = || Ok(runtime.block_on(next_chunk(&mut input))?.map(Vec::from));
            files.ask_now(call, Source::Chunks(&mut next))
        })
        .await
    }

    pub async fn entry(&self, call: FileOp, input: Body) -> Result<FileStatus, Error> {
        self.ask(call, input).await?.pop().ok_or_else(internal)
    }

    /// By name.
    pub async fn list(&self, path: OsString) -> Result<Vec<FileStatus>, Error> {
        self.blocking(|files| {
            let mut entries = files.ask_now(FileOp::List(path), Source::Nothing)?;
            entries.sort_by(|a, b| a.name.cmp(&b.name));
            Ok(entries)
        })
        .await
    }

    /// For a protocol that answers with the whole file inside JSON.
    pub async fn read(&self, path: OsString, most: Size) -> Result<Vec<u8>, Error> {
        let message = format!(
            "{} is over the {most} that this call reads",
            quoted(&path.to_string_lossy())
        );
        self.blocking(move |Self { app, who, sandbox }| {
            let mut content = Vec::new();
            app.service.call(
                who,
                sandbox,
                FileOp::Read(path),
                Source::Nothing,
                &mut |chunk| {
                    if (content.len() + chunk.len()) as u64 > most.0 {
                        return Err(Error::new(
                            Code::TooLarge,
                            &message,
                            "read it in parts, with code",
                        ));
                    }
                    content.extend(chunk);
                    Ok(())
                },
            )?;
            Ok(content)
        })
        .await
    }

    pub async fn download(self, call: FileOp, media_type: &'static str) -> Answer {
        let (out, mut pieces) = mpsc::channel(4);
        let done = self.app.blocking(move |app| {
            let hung_up = |_| Error::invalid("the caller hung up", "read the whole answer");
            let mut sink = |bytes: Vec<u8>| out.blocking_send(Ok(bytes.into())).map_err(hung_up);
            let read = app
                .service
                .call(&self.who, &self.sandbox, call, Source::Nothing, &mut sink);
            read.or_else(|refusal| out.blocking_send(Err(refusal)).map_err(hung_up))
        });
        let first = match pieces.recv().await {
            Some(first) => first?,
            None => done.await.map(|()| Bytes::new())?,
        };
        let headers = [
            (header::CONTENT_TYPE, media_type),
            (header::CONTENT_DISPOSITION, "attachment"),
        ];
        Ok((headers, streamed(first, pieces, ())).into_response())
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
