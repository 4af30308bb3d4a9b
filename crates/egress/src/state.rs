//! What all the connections of one proxy share.

use std::net::IpAddr;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

use parking_lot::RwLock;
use shutfast_api::BlockedHost;
use shutfast_http::UpstreamProxies;
use shutfast_policy::{Destination, Network, NetworkNarrowing};
use tokio::runtime::Runtime;
use tokio::sync::{Semaphore, watch};

use crate::decisions::{DecisionLog, ProxyDecision, blocked};
use crate::lookup::NameResolver;
use crate::secrets::ProxySecrets;

pub(crate) const MAX_CONNECTIONS_PER_INSTANCE: usize = 256;

pub(crate) struct ProxyState {
    pub network: Network,
    /// Present if the instance is a persistent sandbox's, whose owner can change this at any time.
    pub narrowing: OnceLock<Arc<RwLock<NetworkNarrowing>>>,
    pub secrets: ProxySecrets,
    pub upstream: UpstreamProxies,
    pub resolver: NameResolver,
    pub decisions: DecisionLog,
    /// Each open connection from the instance holds a permit.
    pub connections: Arc<Semaphore>,
    /// The bytes sent and received so far, which `network.transfer` limits.
    pub transferred: AtomicU64,
    pub runtime: &'static Runtime,
    /// Its sender is dropped with the proxy.
    pub closed: watch::Receiver<()>,
}

impl ProxyState {
    /// Starts a task that ends with the proxy at the latest. Its result is not needed: if it fails, its sockets
    /// close, which tells the client.
    pub fn spawn(&self, task: impl Future + Send + 'static) {
        let mut closed = self.closed.clone();
        self.runtime.spawn(async move {
            tokio::select! {
                _ = closed.changed() => {}
                _ = task => {}
            }
        });
    }

    /// Fails if the sandbox has given up the destination at this address.
    pub fn check_narrowing(
        &self,
        destination: &Destination,
        address: Option<IpAddr>,
    ) -> Result<(), BlockedHost> {
        self.require(destination, |rules| rules.permits(destination, address))
    }

    /// Fails if the sandbox has given up the destination, whatever its address.
    pub fn check_narrowing_by_name(&self, destination: &Destination) -> Result<(), BlockedHost> {
        self.require(destination, |rules| rules.may_permit(destination))
    }

    fn require(
        &self,
        destination: &Destination,
        permits: impl FnOnce(&NetworkNarrowing) -> bool,
    ) -> Result<(), BlockedHost> {
        let narrowing = self.narrowing.get();
        if narrowing.is_none_or(|rules| permits(&rules.read())) {
            return Ok(());
        }
        let reason = "the sandbox's own `network` rules leave it out";
        Err(blocked(destination, reason))
    }

    /// Adds `bytes` to the count, and fails if the count is then over the transfer limit.
    pub fn count_transfer(
        &self,
        bytes: usize,
        destination: &Destination,
    ) -> Result<(), BlockedHost> {
        let bytes = bytes as u64;
        let total = self.transferred.fetch_add(bytes, Ordering::Relaxed) + bytes;
        let limit = self.network.transfer;
        if total > limit.0 {
            let reason = format!("the sandbox has used its network.transfer of {limit}");
            return Err(blocked(destination, reason));
        }
        Ok(())
    }

    /// Records that a limit has stopped something. Repeats are recorded once.
    pub fn record_limit(self: &Arc<Self>, blocked: BlockedHost) {
        let decision = ProxyDecision::from(&blocked);
        let is_new = self.decisions.remember(blocked);
        if !is_new {
            return;
        }
        let state = self.clone();
        self.runtime.spawn_blocking(move || {
            // The traffic is stopped already, so there is nothing left to refuse.
            if let Err(error) = state.decisions.record(&decision) {
                tracing::warn!(code = %error.code, "a limit that the proxy enforced was not recorded");
            }
        });
    }
}
