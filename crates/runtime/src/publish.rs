//! `shutfast run --publish`: ports on the host's loopback that lead to ports of an instance.

use std::io;
use std::net::Ipv4Addr;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Duration;

use rustix::net::sockopt::set_socket_linger;
use shutfast_api::{Error, PublishedPort};
use shutfast_policy::Policy;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Semaphore, mpsc, oneshot};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use crate::cookie_screen::ConsoleCookieScreen;
use crate::port_tunnels::MAX_PORT_CONNECTIONS;
use crate::ports::{PortConnector, check_port};

const MAX_PUBLISHED_PORTS: usize = 64;
/// How long clients have, once the run has ended, to take what its server sent.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(2);
const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(50);
const BUFFER_BYTES: usize = 64 << 10;

/// Sockets that listen on the host, before there is an instance for them to lead to.
#[derive(Default)]
pub struct HostListeners {
    pub ports: Vec<PublishedPort>,
    pub(crate) sockets: Vec<std::net::TcpListener>,
}

impl HostListeners {
    /// Listens on `host_port` of 127.0.0.1, or on any free port for 0.
    pub fn add(&mut self, policy: &Policy, host_port: u16, port: u16) -> Result<(), Error> {
        check_port(policy, port)?;
        if self.ports.len() == MAX_PUBLISHED_PORTS {
            let message = format!("at most {MAX_PUBLISHED_PORTS} ports can be published");
            return Err(Error::invalid(message, "publish fewer"));
        }
        let cannot_listen = |error| {
            Error::invalid(
                format!("cannot listen on 127.0.0.1:{host_port}: {error}"),
                format!(
                    "give another with --publish HOST_PORT:{port}, or 0:{port} for any free one"
                ),
            )
        };
        let socket =
            std::net::TcpListener::bind((Ipv4Addr::LOCALHOST, host_port)).map_err(cannot_listen)?;
        socket.set_nonblocking(true).map_err(cannot_listen)?;
        let address = socket.local_addr().map_err(cannot_listen)?.to_string();
        self.ports.push(PublishedPort { port, address });
        self.sockets.push(socket);
        Ok(())
    }
}

/// One thread that relays every connection. Dropping this waits for the last answers, and ends the thread.
pub(crate) struct Publisher {
    stop: Option<oneshot::Sender<()>>,
    thread: Option<JoinHandle<()>>,
}

impl Publisher {
    pub fn start(ports: Vec<(std::net::TcpListener, PortConnector)>) -> io::Result<Self> {
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()?;
        let slots = Arc::new(Semaphore::new(MAX_PORT_CONNECTIONS));
        // Nothing is sent on this. Each connection holds a sender until its client has all of its answer.
        let (answering, mut all_answered) = mpsc::channel::<()>(1);
        let mut accepting = JoinSet::new();
        let context = runtime.enter();
        for (socket, connector) in ports {
            let listener = TcpListener::from_std(socket)?;
            accepting.spawn(accept(
                listener,
                connector,
                slots.clone(),
                answering.clone(),
            ));
        }
        drop(context);
        let (stop, stopped) = oneshot::channel();
        let serve = async move {
            // The sender is only ever dropped.
            drop(stopped.await);
            accepting.shutdown().await;
            // A client that is slower than this is reset.
            drop(timeout(DRAIN_TIMEOUT, all_answered.recv()).await);
        };
        Ok(Self {
            stop: Some(stop),
            thread: Some(std::thread::Builder::new().spawn(move || runtime.block_on(serve))?),
        })
    }
}

impl Drop for Publisher {
    fn drop(&mut self) {
        self.stop = None;
        if let Some(thread) = self.thread.take() {
            // A panic has been printed, and the run's result still stands.
            drop(thread.join());
        }
    }
}

/// At the limit, new connections wait in the listener's queue.
async fn accept(
    listener: TcpListener,
    connector: PortConnector,
    slots: Arc<Semaphore>,
    answering: mpsc::Sender<()>,
) {
    loop {
        let Ok((mut client, _)) = listener.accept().await else {
            // The client has gone, or descriptors have run out. Both pass.
            sleep(ACCEPT_RETRY_DELAY).await;
            continue;
        };
        let slot = slots.clone().acquire_owned().await;
        let connector = connector.clone();
        let answering = answering.clone();
        tokio::spawn(async move {
            // A failure is for the client to see, as a reset.
            drop(relay(&mut client, &connector, answering).await);
            drop(slot);
        });
    }
}

async fn relay(
    client: &mut TcpStream,
    connector: &PortConnector,
    answering: mpsc::Sender<()>,
) -> io::Result<()> {
    // Until the whole answer is sent, closing resets the connection, so that a part cannot pass for the whole.
    set_socket_linger(&*client, Some(Duration::ZERO))?;
    client.set_nodelay(true)?;
    let (mut server, reset) = connector.connect().await.map_err(io::Error::other)?;
    let (from_client, mut to_client) = client.split();
    let (from_server, to_server) = server.split();
    let answer = async move {
        let mut from_server = tokio::io::BufReader::with_capacity(BUFFER_BYTES, from_server);
        // A server that closes with input unread ends its answer with a reset.
        match tokio::io::copy_buf(&mut from_server, &mut to_client).await {
            Err(error) if error.kind() != io::ErrorKind::ConnectionReset => return Err(error),
            _ => set_socket_linger(to_client.as_ref(), None)?,
        }
        to_client.shutdown().await?;
        drop(answering);
        Ok(())
    };
    tokio::try_join!(answer, pass_requests(from_client, to_server))?;
    reset.disarm();
    Ok(())
}

/// A server that stops reading is no error, since its answer may still be on its way.
async fn pass_requests(
    mut from_client: impl AsyncRead + Unpin,
    mut to_server: impl AsyncWrite + Unpin,
) -> io::Result<()> {
    let mut screen = ConsoleCookieScreen::default();
    let mut bytes = Vec::with_capacity(BUFFER_BYTES);
    while from_client.read_buf(&mut bytes).await? > 0 {
        if screen.finds_cookie(&bytes) {
            return Err(io::ErrorKind::PermissionDenied.into());
        }
        if to_server.write_all(&bytes).await.is_err() {
            return Ok(());
        }
        bytes.clear();
    }
    // This fails only if the server has gone.
    drop(to_server.shutdown().await);
    Ok(())
}
