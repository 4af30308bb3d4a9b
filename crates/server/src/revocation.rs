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
use shutfast_service::Permit;
use tokio::time::{Instant, Sleep, sleep};

use crate::app::REQUEST_PERMIT;
use crate::body::{CHUNK_BYTES, EVENT_STREAM};
use crate::connections::{BusyConnection, ClientConnection};

/// How soon a quiet request is ended. `shutfast token revoke` only writes to the database, so it is polled.
pub(crate) const CHECK_INTERVAL: Duration = Duration::from_millis(500);
/// An answer this small is sent at once, so the check that precedes it is enough.
const MAX_UNCHECKED_BYTES: u64 = 64 << 10;

/// Fails once the caller may no longer be served. It must be quick enough for any thread.
pub(crate) type AccessCheck = Arc<dyn Fn() -> Result<(), Error> + Send + Sync>;

/// While this lives, a request counts against its tenant's quota and its connection is not evicted.
pub(crate) struct RequestSlot {
    permit: Arc<Permit>,
    _connection: Option<BusyConnection>,
}

impl RequestSlot {
    pub fn new(permit: Permit, request: &Request) -> Self {
        let connection = request.extensions().get::<Arc<ClientConnection>>();
        Self {
            permit: Arc::new(permit),
            _connection: connection.map(ClientConnection::mark_busy),
        }
    }
}

/// Answers a request, and passes no data in either direction once `check` fails. The handler is then
/// dropped, just as if its caller had hung up. `slot` is kept until the client has taken nearly all of
/// the answer, or a slow reader's answers would pile up.
pub(crate) async fn answer_while_valid<F: Future<Output = Response>>(
    check: AccessCheck,
    request: Request,
    handler: impl FnOnce(Request) -> F,
    slot: RequestSlot,
) -> Result<Response, Error> {
    let request = request.map(|body| {
        let watch = AccessWatch::new(check.clone(), false);
        GuardedBody::wrap(body, Some(watch), None)
    });
    let response = tokio::select! {
        response = REQUEST_PERMIT.scope(slot.permit.clone(), handler(request)) => response,
        error = first_failure(&check) => return Err(error),
    };
    check()?;
    let content_type = response.headers().get(header::CONTENT_TYPE);
    let is_event_stream = content_type.is_some_and(|kind| kind == EVENT_STREAM);
    let watch = match response.body().size_hint().exact() {
        Some(..=MAX_UNCHECKED_BYTES) => None,
        _ => Some(AccessWatch::new(check, is_event_stream)),
    };
    Ok(response.map(|body| GuardedBody::wrap(body, watch, Some(slot))))
}

async fn first_failure(check: &AccessCheck) -> Error {
    loop {
        sleep(CHECK_INTERVAL).await;
        if let Err(error) = check() {
            return error;
        }
    }
}

/// What a body needs in order to repeat the access check, and to end properly when it fails.
struct AccessWatch {
    check: AccessCheck,
    timer: Pin<Box<Sleep>>,
    is_event_stream: bool,
    is_between_events: bool,
}

impl AccessWatch {
    fn new(check: AccessCheck, is_event_stream: bool) -> Self {
        Self {
            check,
            timer: Box::pin(sleep(CHECK_INTERVAL)),
            is_event_stream,
            is_between_events: is_event_stream,
        }
    }

    /// An event stream is told why it ends. Any other body fails, so that a part cannot pass for the whole.
    fn last_frame(&self, error: Error) -> Result<Frame<Bytes>, axum::Error> {
        if !self.is_between_events {
            return Err(axum::Error::new(error));
        }
        let event = format!("event: error\ndata: {}\n\n", json!({ "error": error }));
        Ok(Frame::data(event.into()))
    }
}

/// A request's or a response's body, which is passed on in chunks with an access check before each.
struct GuardedBody {
    body: Body,
    /// The rest of a large frame. The connection would take a frame of any size at once.
    unsent: Bytes,
    slot: Option<RequestSlot>,
    watch: Option<AccessWatch>,
}

impl GuardedBody {
    fn wrap(body: Body, watch: Option<AccessWatch>, slot: Option<RequestSlot>) -> Body {
        Body::new(Self {
            body,
            unsent: Bytes::new(),
            slot,
            watch,
        })
    }

    fn poll_chunk(&mut self, context: &mut Context) -> Poll<Option<Result<Bytes, axum::Error>>> {
        if self.unsent.is_empty() {
            let Some(frame) = ready!(Pin::new(&mut self.body).poll_frame(context)?) else {
                return Poll::Ready(None);
            };
            // A frame of trailers counts as an empty chunk.
            self.unsent = frame.into_data().unwrap_or_default();
        }
        let length = self.unsent.len().min(CHUNK_BYTES);
        Poll::Ready(Some(Ok(self.unsent.split_to(length))))
    }
}

impl HttpBody for GuardedBody {
    type Data = Bytes;
    type Error = axum::Error;

    fn poll_frame(
        self: Pin<&mut Self>,
        context: &mut Context,
    ) -> Poll<Option<Result<Frame<Bytes>, Self::Error>>> {
        let this = self.get_mut();
        if this.is_end_stream() {
            return Poll::Ready(None);
        }
        loop {
            let polled = this.poll_chunk(context);
            let Some(watch) = &mut this.watch else {
                return polled.map_ok(Frame::data);
            };
            if polled.is_pending() {
                ready!(watch.timer.as_mut().poll(context));
                watch.timer.as_mut().reset(Instant::now() + CHECK_INTERVAL);
            }
            if let Err(error) = (watch.check)() {
                this.body = Body::empty();
                this.unsent = Bytes::new();
                this.slot = None;
                return Poll::Ready(Some(watch.last_frame(error)));
            }
            if let Poll::Ready(Some(Ok(chunk))) = &polled {
                watch.is_between_events = watch.is_event_stream && chunk.ends_with(b"\n\n");
            }
            if polled.is_ready() {
                return polled.map_ok(Frame::data);
            }
        }
    }

    fn is_end_stream(&self) -> bool {
        self.unsent.is_empty() && self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        match self.body.size_hint().exact() {
            Some(bytes) => SizeHint::with_exact(bytes + self.unsent.len() as u64),
            None => SizeHint::default(),
        }
    }
}
