//! Opens a client's connections, either directly or through the operator's proxy.

use std::io;
use std::net::SocketAddr;
use std::pin::Pin;
use std::task::{Context, Poll};

use hyper::Uri;
use hyper::rt::{Read, ReadBufCursor, Write};
use hyper_util::client::legacy::connect::{Connected, Connection, HttpConnector};
use hyper_util::rt::TokioIo;
use shutfast_policy::Destination;
use tokio::net::TcpStream;
use tower_service::Service;

use crate::upstream::UpstreamProxy;

type BoxedError = Box<dyn std::error::Error + Send + Sync>;

/// Gives a TCP stream, on which the caller adds TLS for an `https` URL.
#[derive(Clone)]
pub struct TcpConnector {
    pub proxy: Option<UpstreamProxy>,
    /// A direct connection goes to one of these, and the server's name is not looked up again.
    pub addresses: Option<Vec<SocketAddr>>,
}

pub struct ServerStream {
    socket: TokioIo<TcpStream>,
    /// The other end is a proxy, so each request must name its whole URL.
    is_forwarded: bool,
}

impl TcpConnector {
    async fn connect(self, server: Uri) -> Result<ServerStream, BoxedError> {
        let is_tls = server.scheme_str() == Some("https");
        let socket = match &self.proxy {
            None => match &self.addresses {
                Some(addresses) => TcpStream::connect(&addresses[..]).await?,
                None => {
                    let mut direct = HttpConnector::new();
                    direct.enforce_http(false);
                    direct.call(server).await?.into_inner()
                }
            },
            Some(proxy) if is_tls => {
                let destination = Destination::of_url(&server.to_string())?;
                let mut socket = proxy.connect().await?;
                proxy.open_tunnel(&mut socket, &destination).await?;
                socket
            }
            // Proxies commonly refuse a tunnel to any port but 443.
            Some(proxy) => proxy.connect().await?,
        };
        socket.set_nodelay(true)?;
        Ok(ServerStream {
            socket: TokioIo::new(socket),
            is_forwarded: self.proxy.is_some() && !is_tls,
        })
    }
}

impl Service<Uri> for TcpConnector {
    type Response = ServerStream;
    type Error = BoxedError;
    type Future = Pin<Box<dyn Future<Output = Result<ServerStream, BoxedError>> + Send>>;

    fn poll_ready(&mut self, _: &mut Context) -> Poll<Result<(), BoxedError>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, server: Uri) -> Self::Future {
        Box::pin(self.clone().connect(server))
    }
}

impl Connection for ServerStream {
    fn connected(&self) -> Connected {
        Connected::new().proxy(self.is_forwarded)
    }
}

impl Read for ServerStream {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        buffer: ReadBufCursor,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_read(context, buffer)
    }
}

impl Write for ServerStream {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.socket).poll_write(context, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_shutdown(context)
    }
}
