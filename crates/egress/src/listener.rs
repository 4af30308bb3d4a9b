//! The socket on which an instance's connections to the proxy arrive.

use std::io;
use std::os::fd::OwnedFd;

use rustix::net::AddressFamily;
use tokio::net::{TcpListener, TcpStream, UnixListener};

pub(crate) enum ProxyListener {
    Tcp(TcpListener),
    /// Under `landlock`, what the instance takes for a TCP socket is a Unix one.
    Unix(UnixListener),
}

impl ProxyListener {
    pub fn new(socket: std::net::TcpListener) -> io::Result<Self> {
        if rustix::net::sockopt::socket_domain(&socket)? == AddressFamily::UNIX {
            UnixListener::from_std(OwnedFd::from(socket).into()).map(Self::Unix)
        } else {
            TcpListener::from_std(socket).map(Self::Tcp)
        }
    }

    /// The connection is only read, written and shut down, which is the same for both kinds.
    pub async fn accept(&self) -> io::Result<TcpStream> {
        match self {
            Self::Tcp(listener) => {
                let (socket, _address) = listener.accept().await?;
                socket.set_nodelay(true)?;
                Ok(socket)
            }
            Self::Unix(listener) => {
                let (socket, _address) = listener.accept().await?;
                TcpStream::from_std(OwnedFd::from(socket.into_std()?).into())
            }
        }
    }
}
