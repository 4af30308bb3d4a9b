//! Ends a request that is still open when its token is revoked or expires.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use axum::body::{Body, Bytes, HttpBody};
use axum::extract::Request;
use axum::http::header;
use axum::response::Response;
use hyper::body::{Frame, SizeHint};
use serde_json::json;
use shutfast_api::Error;
use tokio::time::{Instant, Sleep, sleep};

use crate::body::holding;

/// How soon a quiet request is ended. The operator's command revokes through the database, and tells no one.
const CHECK_EVERY: Duration = Duration::from_millis(500);
/// An answer this small is sent at once, so the check that precedes it is enough.
const MAX_UNCHECKED_BYTES: u64 = 64 << 10;
const EVENT_STREAM: &str = "text/event-stream";

/// Fails once the caller may no longer be served. It must be quick enough for any thread.
pub(crate) type AccessCheck = Arc<dyn Fn() -> Result<(), Error> + Send + Sync>;

/// Answers a request, and passes no data in either direction once `check` fails. The handler is then
/// dropped, just as if its caller had hung up. `held` is kept until the answer has been taken.
pub(crate) async fn answer_while_valid<F: Future<Output = Response>>(
    check: AccessCheck,
    request: Request,
    handler: impl FnOnce(Request) -> F,
    held: impl Send + Unpin + 'static,
) -> Result<Response, Error> {
    let request = request.map(|body| CheckedBody::wrap(body, check.clone(), false));
    let response = tokio::select! {
        response = handler(request) => response,
        refusal = first_failure(&check) => return Err(refusal),
    };
    check()?;
    let is_events = response
        .headers()
        .get(header::CONTENT_TYPE)
        .is_some_and(|kind| kind == EVENT_STREAM);
    Ok(response.map(|body| match body.size_hint().exact() {
        Some(..=MAX_UNCHECKED_BYTES) => holding(body, held),
        _ => CheckedBody::wrap(holding(body, held), check, is_events),
    }))
}

async fn first_failure(check: &AccessCheck) -> Error {
    loop {
        sleep(CHECK_EVERY).await;
        if let Err(refusal) = check() {
            return refusal;
        }
    }
}

struct CheckedBody {
    body: Body,
    check: AccessCheck,
    timer: Pin<Box<Sleep>>,
    is_events: bool,
    is_between_events: bool,
}

impl CheckedBody {
    fn wrap(body: Body, check: AccessCheck, is_events: bool) -> Body {
        let timer = Box::pin(sleep(CHECK_EVERY));
        Body::new(Self {
            body,
            check,
            timer,
            is_events,
            is_between_events: is_events,
        })
    }

    /// An event stream is told why it ends. Any other body fails, so that a part cannot pass for the whole.
    fn cut(&mut self, refusal: Error) -> Result<Frame<Bytes>, axum::Error> {
        self.body = Body::empty();
        if !self.is_between_events {
            return Err(axum::Error::new(refusal));
        }
        Ok(Frame::data(
            format!("event: error\ndata: {}\n\n", json!({ "error": refusal })).into(),
        ))
    }
}

impl HttpBody for CheckedBody {
    type Data = Bytes;
    type Error = axum::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context,
    ) -> Poll<Option<Result<Frame<Bytes>, Self::Error>>> {
        if self.body.is_end_stream() {
            return Poll::Ready(None);
        }
        loop {
            let polled = Pin::new(&mut self.body).poll_frame(context);
            if polled.is_pending() {
                ready!(self.timer.as_mut().poll(context));
                self.timer.as_mut().reset(Instant::now() + CHECK_EVERY);
            }
            if let Err(refusal) = (self.check)() {
                return Poll::Ready(Some(self.cut(refusal)));
            }
            if let Poll::Ready(frame) = polled {
                if let Some(Ok(frame)) = &frame {
                    let ends_an_event =
                        frame.data_ref().is_some_and(|data| data.ends_with(b"\n\n"));
                    self.is_between_events = self.is_events && ends_an_event;
                }
                return Poll::Ready(frame);
            }
        }
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
