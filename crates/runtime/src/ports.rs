//! Connections from the host to a port on an instance's own loopback. They go through the guest's channel, so the
//! instance needs no network.

use std::fmt::Display;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use shutfast_api::{Cause, Code, Error, Guarantee};
use shutfast_backends::{PROXY, ProgramSource, capabilities_for};
use shutfast_policy::Policy;
use shutfast_protocol::TunnelId;
use tokio::net::UnixStream;
use tokio::sync::oneshot;
use tokio::time::timeout;

use crate::link::GuestLink;
use crate::port_orders::{ConnectFailure, PendingConnection, PortOrder};
use crate::port_tunnels::MAX_PORT_CONNECTIONS;

/// A listener whose queue is full makes a connection wait.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);

/// Fails unless the host may connect to this port of a sandbox that has this policy.
pub fn check_port(policy: &Policy, port: u16) -> Result<(), Error> {
    let capabilities = capabilities_for(policy);
    if port == 0 {
        return Err(Error::invalid(
            "0 is not a port",
            "give a number from 1 to 65535",
        ));
    }
    if !capabilities.confines || capabilities.programs == ProgramSource::Server {
        return Err(Error::invalid(
            format!(
                "the `{}` back end cannot connect to a sandbox's ports",
                policy.backend
            ),
            "use `native`, `landlock`, a container engine or `kubernetes`",
        ));
    }
    // Its loopback would be the host's, and so every service there would be reached.
    if !policy.requires(Guarantee::Network) {
        return Err(Error::invalid(
            "a sandbox whose `network` guarantee is waived has no ports of its own",
            "connect to its server directly, or use an allow-list in place of the waiver",
        ));
    }
    if port == PROXY.port() && !policy.network.allow.is_empty() {
        return Err(Error::invalid(
            format!("port {port} is the sandbox's proxy, which holds its allow-list and secrets"),
            "have the server listen on another port",
        ));
    }
    Ok(())
}

/// For a request or a connection that did not reach a server inside.
pub fn port_unreachable(port: u16, cause: impl Display, remedy: &str) -> Error {
    let message = format!("port {port} of the sandbox did not answer: {cause}");
    Error::new(Code::Conflict, message, remedy).caused_by(Cause::PortUnreachable)
}

/// The way to one port of an instance. It does not keep the instance alive.
#[derive(Clone)]
pub struct PortConnector {
    link: Arc<GuestLink>,
    port: u16,
}

/// Dropping this resets its connection. Closing the socket is not enough, since a server could leave its own
/// half open for ever.
pub struct ResetOnDrop {
    link: Option<Arc<GuestLink>>,
    id: TunnelId,
}

impl PortConnector {
    /// `policy` is the one that the link's instance was verified under.
    pub(crate) fn new(link: Arc<GuestLink>, policy: &Policy, port: u16) -> Result<Self, Error> {
        check_port(policy, port)?;
        Ok(Self { link, port })
    }

    /// Returns a socket that stands for the connection. This must be called within a Tokio runtime.
    pub async fn connect(&self) -> Result<(UnixStream, ResetOnDrop), Error> {
        let (ours, monitors) = UnixStream::pair().map_err(out_of_sockets)?;
        let (answer, answered) = oneshot::channel();
        let pending = PendingConnection {
            socket: monitors.into_std().map_err(out_of_sockets)?.into(),
            answer,
        };
        let reset = ResetOnDrop {
            link: Some(self.link.clone()),
            id: self.link.port_orders.next_id(),
        };
        give_order(&self.link, reset.id, PortOrder::Connect(self.port, pending));
        let unreachable = |cause: &str, remedy| port_unreachable(self.port, cause, remedy);
        Err(match timeout(CONNECT_TIMEOUT, answered).await {
            Ok(Ok(Ok(()))) => return Ok((ours, reset)),
            Ok(Ok(Err(failure))) => self.explain(failure),
            Ok(Err(_)) => unreachable("the sandbox has stopped", "start the server again"),
            Err(_) => unreachable("its server accepts no connection", "see why it is busy"),
        })
    }

    fn explain(&self, failure: ConnectFailure) -> Error {
        let error = match failure {
            ConnectFailure::Errno(errno) => io::Error::from_raw_os_error(errno),
            ConnectFailure::TooMany => {
                let message =
                    format!("the sandbox's ports have {MAX_PORT_CONNECTIONS} connections already");
                return Error::new(Code::QuotaExceeded, message, "wait for one to end");
            }
        };
        if error.kind() != io::ErrorKind::ConnectionRefused {
            return port_unreachable(self.port, error, "try again");
        }
        port_unreachable(
            self.port,
            "nothing is listening there",
            "start a server on localhost at that port, and wait until it is ready",
        )
    }
}

impl ResetOnDrop {
    /// For a connection that has ended in both directions. What is still on its way is delivered.
    pub fn disarm(mut self) {
        self.link = None;
    }
}

impl Drop for ResetOnDrop {
    fn drop(&mut self) {
        if let Some(link) = &self.link {
            give_order(link, self.id, PortOrder::Reset);
        }
    }
}

fn give_order(link: &GuestLink, id: TunnelId, order: PortOrder) {
    link.port_orders.push(id, order);
    link.wake_monitor();
}

fn out_of_sockets(error: io::Error) -> Error {
    Error::new(
        Code::ServerBusy,
        format!("could not make a connection to the sandbox: {error}"),
        "try again, or raise the limit on open files",
    )
}
