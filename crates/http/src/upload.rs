//! A request body that is sent while it is still being produced.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use hyper::body::{Body, Bytes, Frame};
use tokio::sync::mpsc;

pub(crate) enum UploadPart {
    Data(Bytes),
    End,
}

/// The body is complete only after [`UploadPart::End`]. If the sender is dropped before that, the connection is
/// aborted, so the server cannot take a part for the whole.
pub(crate) struct UploadBody(pub mpsc::Receiver<UploadPart>);

impl Body for UploadBody {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context,
    ) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        Poll::Ready(match ready!(self.0.poll_recv(context)) {
            Some(UploadPart::Data(bytes)) => Some(Ok(Frame::data(bytes))),
            Some(UploadPart::End) => None,
            None => Some(Err(io::ErrorKind::ConnectionAborted.into())),
        })
    }
}
