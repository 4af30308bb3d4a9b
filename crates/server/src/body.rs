//! Request and response bodies, bounded in size and in how long they may stall.

use std::fs::File;
use std::io;
use std::io::Read;
use std::task::Poll;
use std::time::Duration;

use axum::body::{Body, Bytes, HttpBody};
use http_body_util::BodyExt;
use shutfast_api::{Code, Error, Size};
use tokio::sync::mpsc;
use tokio::time::timeout;

pub(crate) const EVENT_STREAM: &str = "text/event-stream";
/// The most that is read from a file, or given to a connection, at once.
pub(crate) const CHUNK_BYTES: usize = 256 << 10;
/// How long a request's body may pause.
const PAUSE_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a body that is read into memory may take in all.
const WHOLE_BODY_TIMEOUT: Duration = Duration::from_secs(120);

/// Returns `None` at the end of the file. This blocks.
pub(crate) fn read_file_chunk(file: &File) -> io::Result<Option<Bytes>> {
    let mut chunk = Vec::with_capacity(CHUNK_BYTES);
    let length = file.take(CHUNK_BYTES as u64).read_to_end(&mut chunk)?;
    Ok((length > 0).then(|| chunk.into()))
}

pub(crate) fn too_large(what: &str) -> Error {
    Error::new(
        Code::TooLarge,
        format!("the body {what}"),
        "upload large data to a persistent sandbox with PUT .../files",
    )
}

pub(crate) async fn read_to_end(mut body: Body, max_bytes: usize) -> Result<Vec<u8>, Error> {
    let gather = async {
        let mut bytes = Vec::new();
        while bytes.len() as u64 + body.size_hint().lower() <= max_bytes as u64 {
            let Some(chunk) = next_chunk(&mut body).await? else {
                return Ok(bytes);
            };
            bytes.extend_from_slice(&chunk);
        }
        Err(too_large(&format!(
            "is over the limit of {}",
            Size(max_bytes as u64)
        )))
    };
    timeout(WHOLE_BODY_TIMEOUT, gather)
        .await
        .map_err(|_| stalled())?
}

fn stalled() -> Error {
    Error::new(
        Code::RequestTimeout,
        "the request's body stalled",
        "send it without a pause of 10 seconds",
    )
}

/// Returns `None` at the end of the body.
pub(crate) async fn next_chunk(body: &mut Body) -> Result<Option<Bytes>, Error> {
    match timeout(PAUSE_TIMEOUT, body.frame())
        .await
        .map_err(|_| stalled())?
    {
        None => Ok(None),
        // A frame of trailers counts as an empty chunk.
        Some(Ok(frame)) => Ok(Some(frame.into_data().unwrap_or_default())),
        Some(Err(error)) => Err(Error::invalid(
            format!("the request's body was cut off: {error}"),
            "send it again",
        )),
    }
}

pub(crate) type BodyChunk = Result<Bytes, Error>;

/// A response body that a blocking thread fills. An error in it cuts the connection, so that the client
/// cannot take a part for the whole. `held` is dropped when the body is.
pub(crate) fn streamed_body(
    first: Bytes,
    mut rest: mpsc::Receiver<BodyChunk>,
    held: impl Send + 'static,
) -> Body {
    let mut first = Some(Ok(first));
    Body::from_stream(futures_util::stream::poll_fn(move |context| {
        let _held = &held;
        match first.take() {
            Some(first) => Poll::Ready(Some(first)),
            None => rest.poll_recv(context),
        }
    }))
}

/// How many bytes at the end are the start of a UTF-8 character that more bytes could complete.
pub(crate) fn incomplete_character_length(bytes: &[u8]) -> usize {
    let Some(last) = bytes.utf8_chunks().last() else {
        return 0;
    };
    match str::from_utf8(last.invalid()) {
        Err(error) if error.error_len().is_none() => last.invalid().len(),
        _ => 0,
    }
}
