//! The policy that shuts pods' network, and the listener that shows whether it does.

use std::io;
use std::net::{IpAddr, SocketAddr, TcpListener, ToSocketAddrs, UdpSocket};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use serde_json::{Value, json};
use shutfast_api::Error;
use shutfast_api::text::quoted;
use ureq::http::Method;

use super::api::Api;
use super::manifest::{MANAGED, NETWORK, Purpose};

const POLICY: &str = "shutfast-deny-all";

/// It accepts all the while, since a full queue would look like a shut network.
pub(super) struct Listener {
    pub address: SocketAddr,
    socket: TcpListener,
    was_reached: Arc<AtomicBool>,
}

impl Listener {
    pub fn was_reached(&self) -> bool {
        self.was_reached.load(Ordering::SeqCst)
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        // This ends the thread's wait.
        rustix::net::shutdown(&self.socket, rustix::net::Shutdown::Read)
            .expect("it is a listening socket");
    }
}

pub(super) fn listen(api: &Api, address: Option<IpAddr>) -> Result<Listener, Error> {
    // Choosing a route sends nothing.
    let facing_the_cluster = || {
        let server = api
            .server
            .to_socket_addrs()?
            .next()
            .ok_or(io::ErrorKind::NotFound)?;
        let socket = UdpSocket::bind(if server.is_ipv4() {
            "0.0.0.0:0"
        } else {
            "[::]:0"
        })?;
        socket
            .connect(server)
            .and_then(|()| socket.local_addr())
            .map(|own| own.ip())
    };
    let listen = || {
        let socket = TcpListener::bind((address.map_or_else(facing_the_cluster, Ok)?, 0))?;
        let (accepting, was_reached) = (socket.try_clone()?, Arc::new(AtomicBool::new(false)));
        let listener = Listener {
            address: socket.local_addr()?,
            socket,
            was_reached: was_reached.clone(),
        };
        let is_open = |accepted: &io::Result<_>| {
            !accepted
                .as_ref()
                .is_err_and(|error| error.kind() == io::ErrorKind::InvalidInput)
        };
        let accept = move || {
            accepting
                .incoming()
                .take_while(is_open)
                .flatten()
                .for_each(|_| was_reached.store(true, Ordering::SeqCst))
        };
        std::thread::Builder::new().spawn(accept).map(|_| listener)
    };
    listen().map_err(|error| {
        Error::unavailable(
            format_args!("could not listen for the network's canary: {error}"),
            ADDRESS_REMEDY,
        )
    })
}

const ADDRESS_REMEDY: &str =
    "set kubernetes.canary_address to an address of this machine that pods can reach";

pub(super) fn unreachable(canary: SocketAddr) -> Error {
    let cause = format!(
        "a pod with no NetworkPolicy could not reach the canary at {canary}, so a pod's silence would prove nothing"
    );
    Error::unavailable(cause, ADDRESS_REMEDY)
}

/// Makes the deny-all policy if it is missing, and says whether it was there. Policies only add up, so any other
/// that allows is a hole.
pub(super) fn check_policies(api: &Api) -> Result<bool, Error> {
    let wanted = json!({ "podSelector": { "matchLabels": { NETWORK: Purpose::Shut.label() } }, "policyTypes": ["Ingress", "Egress"] });
    let policies = api.list("networkpolicies")?;
    if let Some(hole) = policies.iter().find(|policy| may_allow(&policy["spec"])) {
        return Err(Error::unavailable(
            format_args!(
                "the NetworkPolicy {} may allow the sandboxes traffic",
                quoted(hole["metadata"]["name"].as_str().unwrap_or_default())
            ),
            "give the sandboxes a namespace of their own, with kubernetes.namespace",
        ));
    }
    if policies.iter().any(|policy| policy["spec"] == wanted) {
        return Ok(true);
    }
    if policies
        .iter()
        .any(|policy| policy["metadata"]["name"] == POLICY)
    {
        let cause = format!(
            "the NetworkPolicy `{POLICY}` has been changed, and no longer denies all traffic"
        );
        return Err(Error::unavailable(
            cause,
            "delete it, or upgrade the chart, so that it is made again",
        ));
    }
    let policy = json!({ "apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy", "metadata": { "name": POLICY }, "spec": wanted });
    // Another server may have just made it. If that is not the right one, the canary will say so.
    api.call(Method::POST, "networkpolicies", &policy)
        .map(|_| false)
}

/// An expression is taken to select our pods.
fn may_allow(spec: &Value) -> bool {
    let has_rules = ["ingress", "egress"]
        .iter()
        .any(|way| spec[way].as_array().is_some_and(|rules| !rules.is_empty()));
    let own = json!({ MANAGED.0: MANAGED.1, NETWORK: Purpose::Shut.label() });
    let mut labels = spec["podSelector"]["matchLabels"]
        .as_object()
        .into_iter()
        .flatten();
    has_rules && labels.all(|(key, value)| own[key] == *value)
}
