//! The listener that pods try to reach, which shows whether the cluster enforces its NetworkPolicy.

use std::io;
use std::net::{IpAddr, SocketAddr, TcpListener, ToSocketAddrs, UdpSocket};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use shutfast_api::Error;

use super::client::ClusterClient;

const ADDRESS_REMEDY: &str =
    "set kubernetes.canary_address to an address of this machine that pods can reach";

/// A thread accepts its connections all the time, because a full backlog would look like an enforced policy.
pub(super) struct CanaryListener {
    pub address: SocketAddr,
    socket: TcpListener,
    was_reached: Arc<AtomicBool>,
}

impl CanaryListener {
    /// With no `address`, it listens on the one from which this machine reaches the API server.
    pub fn start(client: &ClusterClient, address: Option<IpAddr>) -> Result<Self, Error> {
        let address = match address {
            Some(address) => Ok(address),
            None => address_facing_cluster(client),
        };
        address.and_then(Self::listen).map_err(|error| {
            Error::unavailable(
                format_args!("could not listen for the network's canary: {error}"),
                ADDRESS_REMEDY,
            )
        })
    }

    fn listen(address: IpAddr) -> io::Result<Self> {
        let socket = TcpListener::bind((address, 0))?;
        let accepting = socket.try_clone()?;
        let was_reached = Arc::new(AtomicBool::new(false));
        let listener = Self {
            address: socket.local_addr()?,
            socket,
            was_reached: was_reached.clone(),
        };
        std::thread::Builder::new()
            .spawn(move || accept_until_shut_down(&accepting, &was_reached))?;
        Ok(listener)
    }

    pub fn was_reached(&self) -> bool {
        self.was_reached.load(Ordering::SeqCst)
    }

    /// The error for a control pod that did not reach this listener.
    pub fn unreachable(&self) -> Error {
        let cause = format!(
            "a pod with no NetworkPolicy could not reach the canary at {}, so a pod's silence would prove nothing",
            self.address
        );
        Error::unavailable(cause, ADDRESS_REMEDY)
    }
}

impl Drop for CanaryListener {
    fn drop(&mut self) {
        // This makes the thread's `accept` fail with EINVAL.
        rustix::net::shutdown(&self.socket, rustix::net::Shutdown::Read)
            .expect("it is a listening socket");
    }
}

fn accept_until_shut_down(socket: &TcpListener, was_reached: &AtomicBool) {
    loop {
        match socket.accept() {
            Ok(_connection) => was_reached.store(true, Ordering::SeqCst),
            Err(error) if error.kind() == io::ErrorKind::InvalidInput => return,
            // Other errors pass, and a control pod whose connection is not counted is refused.
            Err(_) => {}
        }
    }
}

/// Connecting a UDP socket chooses a route, and sends nothing.
fn address_facing_cluster(client: &ClusterClient) -> io::Result<IpAddr> {
    let server = (client.server_host.as_str(), client.server_port)
        .to_socket_addrs()?
        .next()
        .ok_or(io::ErrorKind::NotFound)?;
    let any_address = if server.is_ipv4() {
        "0.0.0.0:0"
    } else {
        "[::]:0"
    };
    let socket = UdpSocket::bind(any_address)?;
    socket.connect(server)?;
    Ok(socket.local_addr()?.ip())
}
