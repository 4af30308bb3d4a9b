//! Request and response bodies, bounded in size and in how long they may stall.

use std::fs::File;
use std::io::{self, Read};
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use axum::body::{Body, Bytes, HttpBody};
use axum::extract::{FromRequest, Request};
use axum::http::header;
use axum::response::{IntoResponse, Response};
use http_body_util::BodyExt;
use hyper::body::{Frame, SizeHint};
use serde::Serialize;
use serde::de::DeserializeOwned;
use shutfast_api::decoding::decode;
use shutfast_api::text::visible;
use shutfast_api::{Cause, Code, Error, Size};
use shutfast_store::StoredAnswer;
use tokio::sync::mpsc;
use tokio::time::timeout;

use crate::error::ApiError;

const MAX_JSON_BYTES: usize = 64 << 20;
/// A tiny value costs many times its bytes once parsed.
const MAX_JSON_VALUES: usize = 200_000;
/// Anything larger is parsed where it holds up no other request.
const QUICK_JSON_BYTES: usize = 64 << 10;
const PAUSE_TIMEOUT: Duration = Duration::from_secs(10);
const JSON_TIMEOUT: Duration = Duration::from_secs(120);
const PIECE_BYTES: usize = 256 << 10;
const MAX_CAUSE_CHARS: usize = 400;

pub(crate) struct Json<T>(pub T);

impl<T: Serialize> IntoResponse for Json<T> {
    fn into_response(self) -> Response {
        json_text(serde_json::to_string(&self.0).expect("answers are plain data"))
    }
}

pub(crate) fn json_text(text: String) -> Response {
    ([(header::CONTENT_TYPE, "application/json")], text).into_response()
}

pub(crate) fn stored(answer: StoredAnswer) -> Response {
    let (file, length) = match answer {
        StoredAnswer::Text(text) => return json_text(text),
        StoredAnswer::File(file, length) => (file, length),
    };
    let pieces = futures_util::stream::try_unfold(file, |file| async {
        tokio::task::spawn_blocking(|| {
            Ok::<_, io::Error>(next_piece(&file)?.map(|piece| (piece, file)))
        })
        .await?
    });
    let headers = [
        (header::CONTENT_TYPE, "application/json".into()),
        (header::CONTENT_LENGTH, length.to_string()),
    ];
    (headers, Body::from_stream(pieces)).into_response()
}

pub(crate) fn next_piece(file: &File) -> io::Result<Option<Bytes>> {
    let mut piece = Vec::with_capacity(PIECE_BYTES);
    Ok((file.take(PIECE_BYTES as u64).read_to_end(&mut piece)? > 0).then(|| piece.into()))
}

/// Any content type is taken for JSON, since `curl -d` sends a wrong one. An empty body is `{}`.
impl<T: DeserializeOwned + Send + 'static, S: Sync> FromRequest<S> for Json<T> {
    type Rejection = ApiError;

    async fn from_request(request: Request, _: &S) -> Result<Self, ApiError> {
        let bytes = whole(request.into_body(), MAX_JSON_BYTES).await?;
        let parsed = if bytes.len() <= QUICK_JSON_BYTES {
            parse(&bytes)
        } else {
            tokio::task::spawn_blocking(move || parse(&bytes))
                .await
                .map_err(|_| crate::error::internal())?
        };
        Ok(Self(parsed?))
    }
}

fn too_large(what: &str) -> Error {
    Error::new(
        Code::TooLarge,
        format!("the body {what}"),
        "upload large data to a lasting sandbox with PUT .../files",
    )
}

pub(crate) async fn whole(mut body: Body, most: usize) -> Result<Vec<u8>, Error> {
    let gather = async {
        let mut bytes = Vec::new();
        while bytes.len() as u64 + body.size_hint().lower() <= most as u64 {
            let Some(chunk) = next_chunk(&mut body).await? else {
                return Ok(bytes);
            };
            bytes.extend_from_slice(&chunk);
        }
        Err(too_large(&format!(
            "is over the limit of {}",
            Size(most as u64)
        )))
    };
    timeout(JSON_TIMEOUT, gather).await.map_err(|_| stalled())?
}

pub(crate) fn check_value_count(json: &[u8]) -> Result<(), Error> {
    if count_commas(json) > MAX_JSON_VALUES {
        return Err(too_large(&format!(
            "has more than {MAX_JSON_VALUES} values"
        )));
    }
    Ok(())
}

/// For the part of a request whose shape depends on the rest.
pub(crate) fn from_value<T: DeserializeOwned>(value: serde_json::Value) -> Result<T, Error> {
    serde_path_to_error::deserialize(value).map_err(|error| {
        let Error { message, .. } = invalid_json(error.path().to_string(), error.into_inner());
        Error::invalid(message, "correct it")
    })
}

fn invalid_json(place: String, error: serde_json::Error) -> Error {
    let cause: String = error.to_string().chars().take(MAX_CAUSE_CHARS).collect();
    let message = match place.chars().take(MAX_CAUSE_CHARS).collect::<String>() {
        _ if !error.is_data() => format!("the body is not valid JSON: {cause}"),
        place => format!("`{place}`: {cause}"),
    };
    Error::invalid(
        visible(&message),
        "correct or remove it; /openapi.json lists every field",
    )
    .caused_by(Cause::SchemaMismatch)
}

fn parse<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, Error> {
    let decoded = decode(bytes).map_err(|error| {
        Error::invalid(
            format!("the body is not valid JSON: {error}"),
            "send it as UTF-8",
        )
    })?;
    let text = match decoded.as_bytes().trim_ascii() {
        [] => b"{}",
        text @ [b'{', ..] => text,
        _ => {
            return Err(Error::invalid(
                "the body is not a JSON object",
                "send one, as /openapi.json describes",
            )
            .caused_by(Cause::SchemaMismatch));
        }
    };
    check_value_count(text)?;
    let mut reader = serde_json::Deserializer::from_slice(text);
    let value = serde_path_to_error::deserialize(&mut reader)
        .map_err(|error| invalid_json(error.path().to_string(), error.into_inner()))?;
    reader
        .end()
        .map(|()| value)
        .map_err(|error| invalid_json(String::new(), error))
}

/// Those outside strings.
fn count_commas(text: &[u8]) -> usize {
    let (mut in_string, mut escaped, mut commas) = (false, false, 0);
    for byte in text {
        match (byte, std::mem::take(&mut escaped)) {
            (b'\\', false) => escaped = true,
            (b'"', false) => in_string = !in_string,
            (b',', _) if !in_string => commas += 1,
            _ => {}
        }
    }
    commas
}

fn stalled() -> Error {
    Error::new(
        Code::RequestTimeout,
        "the request's body stalled",
        "send it without a pause of 10 seconds",
    )
}

pub(crate) async fn next_chunk(body: &mut Body) -> Result<Option<Bytes>, Error> {
    match timeout(PAUSE_TIMEOUT, body.frame())
        .await
        .map_err(|_| stalled())?
    {
        None => Ok(None),
        Some(Ok(frame)) => Ok(Some(frame.into_data().unwrap_or_default())),
        Some(Err(error)) => Err(Error::invalid(
            format!("the request's body was cut off: {error}"),
            "send it again",
        )),
    }
}

pub(crate) type Piece = Result<Bytes, Error>;

/// A response body that a blocking thread fills. An error in it cuts the connection, so that the client
/// cannot take a part for the whole. `held` is dropped when the body is.
pub(crate) fn streamed(
    first: Bytes,
    mut rest: mpsc::Receiver<Piece>,
    held: impl Send + 'static,
) -> Body {
    let mut first = Some(Ok(first));
    Body::from_stream(futures_util::stream::poll_fn(move |context| {
        let _held = &held;
        first
            .take()
            .map_or_else(|| rest.poll_recv(context), |first| Some(first).into())
    }))
}

/// Keeps `held` until nearly all of the body has been taken by the client.
pub(crate) fn holding(body: Body, held: impl Send + Unpin + 'static) -> Body {
    Body::new(Holding {
        body,
        rest: Bytes::new(),
        _held: held,
    })
}

struct Holding<T> {
    body: Body,
    /// The connection would take a frame of any size at once, so a large one is given out in pieces.
    rest: Bytes,
    _held: T,
}

impl<T: Unpin> HttpBody for Holding<T> {
    type Data = Bytes;
    type Error = axum::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context,
    ) -> Poll<Option<Result<Frame<Bytes>, Self::Error>>> {
        if self.rest.is_empty() {
            match ready!(Pin::new(&mut self.body).poll_frame(context)) {
                Some(Ok(frame)) => self.rest = frame.into_data().unwrap_or_default(),
                end => return Poll::Ready(end),
            }
        }
        let length = self.rest.len().min(PIECE_BYTES);
        Poll::Ready(Some(Ok(Frame::data(self.rest.split_to(length)))))
    }

    fn is_end_stream(&self) -> bool {
        self.rest.is_empty() && self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        let exact = self.body.size_hint().exact();
        exact
            .map(|bytes| SizeHint::with_exact(bytes + self.rest.len() as u64))
            .unwrap_or_default()
    }
}
