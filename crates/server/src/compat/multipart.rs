//! A multipart form, whose files are streamed into a sandbox.

use std::ffi::OsString;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use axum::body::{Body, Bytes};
use axum::extract::Request;
use axum::http::header;
use multer::{Field, Multipart};
use shutfast_api::{Code, Error};
use shutfast_runtime::call::Source;
use shutfast_runtime::{FileOp, FileStatus};
use tokio::runtime::Handle;

use crate::body::next_chunk;
use crate::error::internal_error;
use crate::files::SandboxFiles;

/// The limit for all that is not a file's content, which the parser holds in memory.
const MAX_BUFFERED_BYTES: usize = 1 << 20;

/// Every method but [`Self::of`] blocks.
pub(super) struct UploadForm {
    parts: Multipart<'static>,
    /// How much has been received since the last chunk of the file was passed on.
    buffered_bytes: Arc<AtomicUsize>,
    runtime: Handle,
}

impl UploadForm {
    pub fn of(request: Request) -> Result<Self, Error> {
        // A header that is not ASCII is refused as a missing one is.
        let media_type = request
            .headers()
            .get(header::CONTENT_TYPE)
            .and_then(|value| value.to_str().ok());
        let boundary = multer::parse_boundary(media_type.unwrap_or_default()).map_err(malformed)?;
        let buffered_bytes = Arc::new(AtomicUsize::new(0));
        let next = |(mut body, buffered_bytes): (Body, Arc<AtomicUsize>)| async move {
            // Without this, the parser would gather chunks for as long as they were ready.
            tokio::task::yield_now().await;
            let Some(chunk) = next_chunk(&mut body).await? else {
                return Ok(None);
            };
            if buffered_bytes.fetch_add(chunk.len(), Ordering::Relaxed) > MAX_BUFFERED_BYTES {
                let message = "the form has over 1M that is not its file";
                return Err(Error::new(
                    Code::TooLarge,
                    message,
                    "check the boundary and the parts' names",
                ));
            }
            Ok(Some((chunk, (body, buffered_bytes))))
        };
        let chunks =
            futures_util::stream::try_unfold((request.into_body(), buffered_bytes.clone()), next);
        Ok(Self {
            parts: Multipart::new(chunks, boundary),
            buffered_bytes,
            runtime: Handle::current(),
        })
    }

    pub fn next_part(&mut self) -> Result<Option<Field<'static>>, Error> {
        self.runtime
            .block_on(self.parts.next_field())
            .map_err(malformed)
    }

    /// Reads a part that is not a file.
    pub fn read(&self, part: Field) -> Result<Bytes, Error> {
        self.runtime.block_on(part.bytes()).map_err(malformed)
    }

    pub fn write(
        &self,
        files: &SandboxFiles,
        path: OsString,
        mut part: Field,
    ) -> Result<FileStatus, Error> {
        let mut next = || {
            let chunk = self.runtime.block_on(part.chunk()).map_err(malformed)?;
            self.buffered_bytes.store(0, Ordering::Relaxed);
            Ok(chunk.map(Vec::from))
        };
        let operation = FileOp::Write { path, mode: None };
        let mut written = files.call_blocking(operation, Source::Chunks(&mut next))?;
        written.pop().ok_or_else(internal_error)
    }
}

fn malformed(error: multer::Error) -> Error {
    match &error {
        multer::Error::StreamReadFailed(cause) => {
            cause.downcast_ref().cloned().unwrap_or_else(internal_error)
        }
        _ => Error::invalid(
            format!("the upload is malformed: {error}"),
            "send multipart/form-data",
        ),
    }
}
