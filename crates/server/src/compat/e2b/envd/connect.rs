//! The streams of the Connect protocol, in JSON. A frame is a byte of flags, a 32-bit length, and a message.

use std::convert::Infallible;
use std::pin::pin;
use std::time::Duration;

use axum::body::{Body, Bytes};
use axum::http::HeaderMap;
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, stream};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use shutfast_api::{Code, Error, Size};
use tokio::time::{Instant, timeout_at};

use crate::body::{next_chunk, too_large};
use crate::compat::e2b::credentials::header_text;
use crate::compat::e2b::errors::{connect_code, unsupported};
use crate::json::parse;

const MEDIA_TYPE: &str = "application/connect+json";
const HEADER_BYTES: usize = 5;
const END_OF_STREAM: u8 = 2;
/// This is above what Linux takes as a command's arguments and variables.
const MAX_MESSAGE_BYTES: usize = 8 << 20;
/// This is shorter than what clients ask for, and than the idle timeouts of common proxies.
const KEEP_ALIVE_INTERVAL: Duration = Duration::from_secs(20);

/// The messages in a request's body.
pub(super) struct RequestFrames {
    body: Body,
    unread: Vec<u8>,
}

impl RequestFrames {
    pub fn of(body: Body) -> Self {
        Self {
            body,
            unread: Vec::new(),
        }
    }

    /// For a call that takes one message.
    pub async fn only<T: DeserializeOwned>(body: Body) -> Result<T, Error> {
        let mut frames = Self::of(body);
        let message = frames.next().await?.ok_or_else(malformed)?;
        // A connection whose request was not read to its end could not be used again.
        match frames.next::<Value>().await? {
            None => Ok(message),
            Some(_) => Err(malformed()),
        }
    }

    pub async fn next<T: DeserializeOwned>(&mut self) -> Result<Option<T>, Error> {
        loop {
            if let Some(([flags, length @ ..], rest)) =
                self.unread.split_first_chunk::<HEADER_BYTES>()
            {
                if *flags != 0 {
                    return Err(unsupported(
                        "compressed or unframed Connect messages",
                        &format!("send {MEDIA_TYPE}"),
                    ));
                }
                let length = u32::from_be_bytes(*length) as usize;
                if length > MAX_MESSAGE_BYTES {
                    return Err(too_large(&format!(
                        "has a message over {}",
                        Size(MAX_MESSAGE_BYTES as u64)
                    )));
                }
                if let Some(message) = rest.get(..length) {
                    let message = parse(message)?;
                    self.unread.drain(..HEADER_BYTES + length);
                    return Ok(Some(message));
                }
            }
            match next_chunk(&mut self.body).await? {
                Some(chunk) => self.unread.extend_from_slice(&chunk),
                None if self.unread.is_empty() => return Ok(None),
                None => return Err(malformed()),
            }
        }
    }
}

fn malformed() -> Error {
    Error::invalid(
        "the body is not the Connect frames that this call takes",
        format!("send {MEDIA_TYPE}"),
    )
}

/// How long the client gives a call. It sends no limit as zero, or as no header.
pub(super) fn call_timeout(headers: &HeaderMap) -> Result<Option<Duration>, Error> {
    let text = header_text(headers, "connect-timeout-ms").unwrap_or("0");
    // The protocol allows ten digits.
    match text.parse() {
        Ok(0) => Ok(None),
        Ok(ms) if text.len() <= 10 => Ok(Some(Duration::from_millis(ms))),
        _ => Err(Error::invalid(
            "Connect-Timeout-Ms is not a number of milliseconds",
            "give up to ten digits, or 0 for no limit",
        )),
    }
}

pub(super) fn deadline_exceeded(message: &str) -> Error {
    Error::new(Code::RequestTimeout, message, "give a longer timeout")
}

/// What a streaming call answers with.
pub(super) trait MessageSource: Send + 'static {
    /// `None` at the end. No message may be lost if the future is dropped.
    fn next(&mut self) -> impl Future<Output = Result<Option<Value>, Error>> + Send;

    fn keep_alive() -> Value;
}

/// Answers with `first`, and then with the source's messages until it ends or `timeout` has passed.
pub(super) fn stream_response<S: MessageSource>(
    first: &Value,
    source: S,
    timeout: Option<Duration>,
) -> Response {
    let deadline = timeout.map(|timeout| Instant::now() + timeout);
    let rest = stream::unfold(Some(source), move |source| async move {
        let mut source = source?;
        Some(match next_message(&mut source, deadline).await {
            Ok(Some(message)) => (frame(0, &message), Some(source)),
            ended => (end_frame(ended.err()), None),
        })
    });
    let frames = stream::iter([frame(0, first)]).chain(rest);
    response(Body::from_stream(frames.map(Ok::<_, Infallible>)))
}

async fn next_message<S: MessageSource>(
    source: &mut S,
    deadline: Option<Instant>,
) -> Result<Option<Value>, Error> {
    let quiet_until = Instant::now() + KEEP_ALIVE_INTERVAL;
    let next = pin!(source.next());
    match timeout_at(deadline.unwrap_or(quiet_until).min(quiet_until), next).await {
        Ok(message) => message,
        Err(_) if deadline.is_some_and(|deadline| deadline <= quiet_until) => {
            Err(deadline_exceeded("the call reached its timeout"))
        }
        Err(_) => Ok(Some(S::keep_alive())),
    }
}

/// Answers a call whose request was a stream, and whose reply is an empty message.
pub(super) fn empty_response() -> Response {
    response([frame(0, &json!({})), end_frame(None)].concat().into())
}

/// A streaming call fails in its last frame, with the status 200.
pub(super) fn error_response(error: Error) -> Response {
    let code = error.code;
    let mut response = response(end_frame(Some(error)).into());
    // The guard reads this, to record the refusal.
    response.extensions_mut().insert(code);
    response
}

fn response(body: Body) -> Response {
    let headers = [("content-type", MEDIA_TYPE), ("x-accel-buffering", "no")];
    (headers, body).into_response()
}

fn end_frame(error: Option<Error>) -> Bytes {
    let mut message = json!({});
    if let Some(error) = error {
        message["error"] =
            json!({ "code": connect_code(error.code), "message": error.to_string() });
    }
    frame(END_OF_STREAM, &message)
}

fn frame(flags: u8, message: &Value) -> Bytes {
    let text = message.to_string();
    let length = (text.len() as u32).to_be_bytes();
    [&[flags][..], &length, text.as_bytes()].concat().into()
}
