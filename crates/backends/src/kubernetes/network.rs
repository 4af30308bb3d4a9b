//! The policy that shuts pods' network, and the listener that shows whether it does.

use std::net::{IpAddr, SocketAddr, TcpListener, ToSocketAddrs, UdpSocket};

use serde_json::{Value, json};
use shutfast_policy::Refusal;
use shutfast_policy::text::quoted;
use ureq::http::Method;

use super::api::Api;
use super::manifest::{MANAGED, NETWORK, Purpose};

const POLICY: &str = "shutfast-deny-all";

pub(super) struct Listener {
    pub address: SocketAddr,
    socket: TcpListener,
}

impl Listener {
    pub fn was_reached(&self) -> bool {
        self.socket.accept().is_ok()
    }
}

pub(super) fn listen(api: &Api, address: Option<IpAddr>) -> Result<Listener, Refusal> {
    // Choosing a route sends nothing.
    let facing_the_cluster = || {
        let server = api.server.to_socket_addrs()?.next().ok_or(std::io::ErrorKind::NotFound)?;
        let socket = UdpSocket::bind(if server.is_ipv4() { "0.0.0.0:0" } else { "[::]:0" })?;
        socket.connect(server).and_then(|()| socket.local_addr()).map(|own| own.ip())
    };
    let listen = || {
        let socket = TcpListener::bind((address.map_or_else(facing_the_cluster, Ok)?, 0))?;
        socket.set_nonblocking(true)?;
        std::io::Result::Ok(Listener { address: socket.local_addr()?, socket })
    };
    listen().map_err(|error| {
        Refusal::unavailable(
            format_args!("could not listen for the network's canary: {error}"),
            ADDRESS_REMEDY,
        )
    })
}

const ADDRESS_REMEDY: &str =
    "set kubernetes.canary_address to an address of this machine that pods can reach";

pub(super) fn unreachable(canary: SocketAddr) -> Refusal {
    let cause = format!(
        "a pod with no NetworkPolicy could not reach the canary at {canary}, so a pod's silence would prove nothing"
    );
    Refusal::unavailable(cause, ADDRESS_REMEDY)
}

/// Makes the deny-all policy if it is missing. Policies only add up, so any other that allows is a hole.
pub(super) fn check_policies(api: &Api) -> Result<(), Refusal> {
    let wanted = json!({ "podSelector": { "matchLabels": { NETWORK: Purpose::Shut.label() } }, "policyTypes": ["Ingress", "Egress"] });
    let policies = api.list("networkpolicies")?;
    if let Some(hole) = policies.iter().find(|policy| may_allow(&policy["spec"])) {
        return Err(Refusal::unavailable(
            format_args!(
                "the NetworkPolicy {} may allow the sandboxes traffic",
                quoted(hole["metadata"]["name"].as_str().unwrap_or_default())
            ),
            "give the sandboxes a namespace of their own, with kubernetes.namespace",
        ));
    }
    if !policies.iter().any(|policy| policy["spec"] == wanted) {
        let policy = json!({ "apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy", "metadata": { "name": POLICY }, "spec": wanted });
        // Another server may have just made it. If it is not the right one, the canary will say so.
        api.call(Method::POST, "networkpolicies", &policy)?;
    }
    Ok(())
}

/// An expression is taken to select our pods.
fn may_allow(spec: &Value) -> bool {
    let has_rules =
        ["ingress", "egress"].iter().any(|way| spec[way].as_array().is_some_and(|rules| !rules.is_empty()));
    let own = json!({ MANAGED.0: MANAGED.1, NETWORK: Purpose::Shut.label() });
    let mut labels = spec["podSelector"]["matchLabels"].as_object().into_iter().flatten();
    has_rules && labels.all(|(key, value)| own[key] == *value)
}
