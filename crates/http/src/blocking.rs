//! The client for callers that are threads. None of it may be called from an asynchronous task.

use std::io::{self, BufRead, Read};
use std::net::SocketAddr;
use std::sync::LazyLock;
use std::time::Duration;

use http_body_util::{BodyExt, Either};
use hyper::body::{Buf, Bytes, Incoming};
use hyper::{Request, Response, Uri};
use tokio::runtime::Runtime;
use tokio::sync::mpsc;
use tokio::time::Instant;

use crate::client::{ConnectionSettings, HttpClient, root_cause};
use crate::upload::{UploadBody, UploadPart};

const MAX_THREADS: usize = 4;
const UPLOAD_CHUNK_BYTES: usize = 128 << 10;

/// Drives the connections of all blocking clients, so that it notices when a server closes an idle one.
static RUNTIME: LazyLock<io::Result<Runtime>> = LazyLock::new(|| {
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    tokio::runtime::Builder::new_multi_thread()
        .worker_threads(cores.min(MAX_THREADS))
        .enable_all()
        .build()
});

/// A client of one server, whose calls block.
pub struct BlockingClient {
    client: HttpClient,
    runtime: &'static Runtime,
}

/// A response's body, read as it arrives. Dropping it before the end closes the connection.
pub struct BodyReader {
    body: Incoming,
    unread: Bytes,
    deadline: Option<Instant>,
    runtime: &'static Runtime,
    /// An upload that the server answered early. Aborting it before the answer is read would cut that off.
    _upload: Option<mpsc::Sender<UploadPart>>,
}

impl BlockingClient {
    pub fn new(server: &Uri, settings: ConnectionSettings) -> io::Result<Self> {
        Self::at_addresses(server, None, settings)
    }

    /// Given `addresses`, which the caller has checked, it dials no other but an upstream proxy's.
    pub fn at_addresses(
        server: &Uri,
        addresses: Option<Vec<SocketAddr>>,
        settings: ConnectionSettings,
    ) -> io::Result<Self> {
        let runtime = RUNTIME
            .as_ref()
            .map_err(|error| io::Error::other(format!("could not start a thread: {error}")))?;
        let client =
            HttpClient::at_addresses(server, addresses, settings).map_err(io::Error::other)?;
        Ok(Self { client, runtime })
    }

    /// Sends a request. `timeout` covers everything up to the last byte of the response's body.
    pub fn send(
        &self,
        request: Request<Vec<u8>>,
        timeout: Option<Duration>,
    ) -> io::Result<Response<BodyReader>> {
        let deadline = timeout.map(|timeout| Instant::now() + timeout);
        let response = block_until(self.runtime, deadline, self.client.send(request))??;
        Ok(response.map(|body| BodyReader {
            body,
            unread: Bytes::new(),
            deadline,
            runtime: self.runtime,
            _upload: None,
        }))
    }

    /// Sends a request whose body is read as it is sent, for as long as that takes. If the body cannot be read to its
    /// end, the connection is aborted.
    pub fn upload(&self, request: Request<&mut dyn Read>) -> io::Result<Response<BodyReader>> {
        let (head, source) = request.into_parts();
        let (sender, receiver) = mpsc::channel(1);
        let request = Request::from_parts(head, Either::Right(UploadBody(receiver)));
        let mut exchange = self.runtime.spawn(self.client.send_body(request));
        let mut buffer = vec![0; UPLOAD_CHUNK_BYTES];
        let outcome = loop {
            let count = source.read(&mut buffer)?;
            let part = match count {
                0 => UploadPart::End,
                _ => UploadPart::Data(Bytes::copy_from_slice(&buffer[..count])),
            };
            // A server may answer, and stop reading, before it has the whole body.
            let outcome = self.runtime.block_on(async {
                tokio::select! {
                    outcome = &mut exchange => Some(outcome),
                    sent = sender.send(part) => match sent {
                        Ok(()) if count > 0 => None,
                        // The body has ended, or the connection has, and the outcome says which.
                        _ => Some((&mut exchange).await),
                    },
                }
            });
            if let Some(outcome) = outcome {
                break outcome;
            }
        };
        let response = outcome??;
        Ok(response.map(|body| BodyReader {
            body,
            unread: Bytes::new(),
            deadline: None,
            runtime: self.runtime,
            _upload: Some(sender),
        }))
    }
}

fn block_until<T>(
    runtime: &Runtime,
    deadline: Option<Instant>,
    work: impl Future<Output = T>,
) -> io::Result<T> {
    runtime.block_on(async {
        match deadline {
            Some(deadline) => Ok(tokio::time::timeout_at(deadline, work).await?),
            None => Ok(work.await),
        }
    })
}

impl BodyReader {
    /// Replaces the request's timeout with one that starts now.
    pub fn set_timeout(&mut self, timeout: Duration) {
        self.deadline = Some(Instant::now() + timeout);
    }
}

impl BufRead for BodyReader {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        while self.unread.is_empty() {
            let Some(frame) = block_until(self.runtime, self.deadline, self.body.frame())? else {
                break;
            };
            let frame = frame.map_err(|error| root_cause(&error))?;
            // Any other frame holds trailers, which no caller uses.
            if let Ok(data) = frame.into_data() {
                self.unread = data;
            }
        }
        Ok(&self.unread)
    }

    fn consume(&mut self, count: usize) {
        self.unread.advance(count);
    }
}

impl Read for BodyReader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.fill_buf()?.read(buffer)?;
        self.consume(count);
        Ok(count)
    }
}
