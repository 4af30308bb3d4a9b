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
use shutfast_service::Source;
use shutfast_store::new_id;
use tokio::runtime::Handle;

use crate::body::next_chunk;
use crate::compat::session::Session;
use crate::error::internal;
use crate::files::Files;

const MAX_PARTS: usize = 16;
/// For all that is not the file's content: the parser holds it in memory.
const MAX_OTHER_BYTES: usize = 1 << 20;

/// Returns the file's path, as `check` gave it, and its size.
pub(super) async fn receive<E: From<Error> + Send + 'static>(
    session: &Session,
    request: Request,
    path_field: &'static str,
    check: fn(OsString) -> Result<OsString, E>,
) -> Result<(OsString, u64), E> {
    let mut form = Form::of(request)?;
    let store = move |files: &Files| {
        let draft = OsString::from(new_id(".shutfast-upload")?);
        let stored = form.store(files, &draft, path_field, check);
        if stored.is_err() {
            // It may never have been made, and the first failure is the one to tell.
            drop(files.ask_now(
                FileOp::Delete {
                    path: draft,
                    recursive: false,
                },
                Source::Nothing,
            ));
        }
        Ok(stored)
    };
    session.files.blocking(store).await?
}

struct Form {
    parts: Multipart<'static>,
    /// Bytes that were received since the file last had any.
    held: Arc<AtomicUsize>,
    runtime: Handle,
}

impl Form {
    fn of(request: Request) -> Result<Self, Error> {
        let media_type = request
            .headers()
            .get(header::CONTENT_TYPE)
            .and_then(|value| value.to_str().ok());
        let boundary = multer::parse_boundary(media_type.unwrap_or_default()).map_err(malformed)?;
        let held = Arc::new(AtomicUsize::new(0));
        let next = |(mut body, held): (Body, Arc<AtomicUsize>)| async move {
            // Or the parser would gather chunks for as long as they were ready.
            tokio::task::yield_now().await;
            let Some(chunk) = next_chunk(&mut body).await? else {
                return Ok(None);
            };
            if held.fetch_add(chunk.len(), Ordering::Relaxed) > MAX_OTHER_BYTES {
                let message = "the form has over 1M that is not its file";
                return Err(Error::new(
                    Code::TooLarge,
                    message,
                    "check the boundary and the parts' names",
                ));
            }
            Ok(Some((chunk, (body, held))))
        };
        let chunks = futures_util::stream::try_unfold((request.into_body(), held.clone()), next);
        Ok(Self {
            parts: Multipart::new(chunks, boundary),
            held,
            runtime: Handle::current(),
        })
    }

    /// Blocks. The file gets its name only once the whole form has been read.
    fn store<E: From<Error>>(
        &mut self,
        files: &Files,
        draft: &OsString,
        path_field: &str,
        check: fn(OsString) -> Result<OsString, E>,
    ) -> Result<(OsString, u64), E> {
        let (mut path, mut size, mut room) = (None, None, 0..MAX_PARTS);
        while let Some(part) = self
            .runtime
            .block_on(self.parts.next_field())
            .map_err(malformed)?
        {
            room.next()
                .ok_or_else(|| wrong(format!("the form has over {MAX_PARTS} parts"), path_field))?;
            if part.name() == Some("file") {
                if size.is_some() {
                    return Err(
                        wrong("the form has more than one `file`".into(), path_field).into(),
                    );
                }
                size = Some(self.write(files, draft.clone(), part)?);
            } else if part.name() == Some(path_field) {
                let given = self.runtime.block_on(part.bytes()).map_err(malformed)?;
                path = Some(check(OsString::from_vec(given.into()))?);
            }
        }
        let (path, size) = path
            .zip(size)
            .ok_or_else(|| wrong("the form lacks a part".into(), path_field))?;
        files
            .ask_now(
                FileOp::Move {
                    from: draft.clone(),
                    to: path.clone(),
                },
                Source::Nothing,
            )
            .map_err(|refusal| {
                let message = refusal
                    .message
                    .replace(&*draft.to_string_lossy(), &path.to_string_lossy());
                Error { message, ..refusal }
            })?;
        Ok((path, size))
    }

    fn write(&self, files: &Files, path: OsString, mut part: Field) -> Result<u64, Error> {
        let mut next = || {
            let chunk = self.runtime.block_on(part.chunk()).map_err(malformed)?;
            self.held.store(0, Ordering::Relaxed);
            Ok(chunk.map(Vec::from))
        };
        let written = files.ask_now(
            FileOp::Write { path, mode: None },
            Source::Chunks(&mut next),
        )?;
        written.first().map(|entry| entry.size).ok_or_else(internal)
    }
}

fn wrong(message: String, path_field: &str) -> Error {
    Error::invalid(message, format!("send the parts `file` and `{path_field}`"))
}

fn malformed(error: multer::Error) -> Error {
    match &error {
        multer::Error::StreamReadFailed(cause) => {
            cause.downcast_ref().cloned().unwrap_or_else(internal)
        }
        _ => Error::invalid(
            format!("the upload is malformed: {error}"),
            "send multipart/form-data",
        ),
    }
}
