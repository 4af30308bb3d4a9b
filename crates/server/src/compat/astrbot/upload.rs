//! A multipart upload, streamed into the sandbox. Its file may come before its path.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use axum::body::Body;
use axum::extract::Request;
use axum::http::header;
use multer::{Field, Multipart};
use shutfast_api::{Code, Error};
use shutfast_runtime::FileOp;
use shutfast_runtime::call::Source;
use shutfast_store::new_id;
use tokio::runtime::Handle;

use crate::body::next_chunk;
use crate::compat::session::CompatSession;
use crate::error::internal_error;
use crate::files::SandboxFiles;

const MAX_PARTS: usize = 16;
/// The limit for all that is not the file's content, which the parser holds in memory.
const MAX_BUFFERED_BYTES: usize = 1 << 20;

/// Stores the uploaded file. Returns its path, as `check_path` gave it, and its size.
pub(super) async fn receive<E: From<Error> + Send + 'static>(
    session: &CompatSession,
    request: Request,
    path_field: &'static str,
    check_path: fn(OsString) -> Result<OsString, E>,
) -> Result<(OsString, u64), E> {
    let mut form = UploadForm::of(request)?;
    let store = move |files: &SandboxFiles| {
        let temporary_name = OsString::from(new_id(".shutfast-upload")?);
        let stored = form.store(files, &temporary_name, path_field, check_path);
        if stored.is_err() {
            // The temporary file may never have been made, and the first error is the one to report.
            let delete = FileOp::Delete {
                path: temporary_name,
                recursive: false,
            };
            drop(files.call_blocking(delete, Source::Nothing));
        }
        Ok(stored)
    };
    session.files.blocking(store).await?
}

struct UploadForm {
    parts: Multipart<'static>,
    /// How much has been received since the last chunk of the file was passed on.
    buffered_bytes: Arc<AtomicUsize>,
    runtime: Handle,
}

impl UploadForm {
    fn of(request: Request) -> Result<Self, Error> {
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

    /// The file gets its name only once the whole form has been read. This blocks.
    fn store<E: From<Error>>(
        &mut self,
        files: &SandboxFiles,
        temporary_name: &OsString,
        path_field: &str,
        check_path: fn(OsString) -> Result<OsString, E>,
    ) -> Result<(OsString, u64), E> {
        let mut path = None;
        let mut size = None;
        let mut part_count = 0;
        while let Some(part) = self
            .runtime
            .block_on(self.parts.next_field())
            .map_err(malformed)?
        {
            part_count += 1;
            if part_count > MAX_PARTS {
                let message = format!("the form has over {MAX_PARTS} parts");
                return Err(invalid_form(message, path_field).into());
            }
            if part.name() == Some("file") {
                if size.is_some() {
                    return Err(invalid_form(
                        "the form has more than one `file`".into(),
                        path_field,
                    )
                    .into());
                }
                size = Some(self.write(files, temporary_name.clone(), part)?);
            } else if part.name() == Some(path_field) {
                let given = self.runtime.block_on(part.bytes()).map_err(malformed)?;
                path = Some(check_path(OsString::from_vec(given.into()))?);
            }
        }
        let (Some(path), Some(size)) = (path, size) else {
            return Err(invalid_form("the form lacks a part".into(), path_field).into());
        };
        let rename = FileOp::Move {
            from: temporary_name.clone(),
            to: path.clone(),
        };
        files
            .call_blocking(rename, Source::Nothing)
            .map_err(|error| {
                // The caller has never heard of the temporary name.
                let message = error
                    .message
                    .replace(&*temporary_name.to_string_lossy(), &path.to_string_lossy());
                Error { message, ..error }
            })?;
        Ok((path, size))
    }

    fn write(&self, files: &SandboxFiles, path: OsString, mut part: Field) -> Result<u64, Error> {
        let mut next = || {
            let chunk = self.runtime.block_on(part.chunk()).map_err(malformed)?;
            self.buffered_bytes.store(0, Ordering::Relaxed);
            Ok(chunk.map(Vec::from))
        };
        let written = files.call_blocking(
            FileOp::Write { path, mode: None },
            Source::Chunks(&mut next),
        )?;
        written
            .first()
            .map(|entry| entry.size)
            .ok_or_else(internal_error)
    }
}

fn invalid_form(message: String, path_field: &str) -> Error {
    Error::invalid(message, format!("send the parts `file` and `{path_field}`"))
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
