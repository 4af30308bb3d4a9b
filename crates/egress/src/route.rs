//! Decides whether a destination is allowed. The result is a route, which is the only thing that can be dialled.

use std::net::IpAddr;

use shutfast_api::BlockedHost;
use shutfast_http::UpstreamProxy;
use shutfast_policy::{Destination, Host};

use crate::addresses;
use crate::decisions::blocked;
use crate::lookup::is_this_machine;
use crate::state::ProxyState;

const MAX_ADDRESSES: usize = 8;

/// An allowed destination, with the addresses that were checked. Its name is never looked up again.
#[derive(Clone)]
pub(crate) struct Route {
    pub destination: Destination,
    pub addresses: Vec<IpAddr>,
    pub upstream: Option<UpstreamProxy>,
}

impl Route {
    /// This blocks while it looks the name up. A name that is not on the allow-list is never looked up.
    pub fn find(
        state: &ProxyState,
        destination: Destination,
        is_tls: bool,
    ) -> Result<Self, BlockedHost> {
        if !state.network.allows(&destination) {
            return Err(BlockedHost {
                grant: Some(destination.grant().to_string()),
                ..blocked(&destination, "it is not on the allow-list")
            });
        }
        state.check_narrowing_by_name(&destination)?;
        state.count_transfer(0, &destination)?;
        let found = match &destination.host {
            Host::Address(address) => vec![*address],
            // An upstream proxy may resolve a name that this host cannot. With none, dialling reports the failure.
            Host::Name(name) => (state.resolver)(name).unwrap_or_default(),
        };
        let mut addresses =
            addresses::permitted(&state.network, &destination, &found, is_this_machine)
                .map_err(|private| leads_to_private(&destination, &private))?;
        let first = addresses.first().copied();
        addresses.retain(|address| state.check_narrowing(&destination, Some(*address)).is_ok());
        if addresses.is_empty() {
            state.check_narrowing(&destination, first)?;
        }
        addresses.truncate(MAX_ADDRESSES);
        let upstream = if addresses.iter().any(IpAddr::is_loopback) {
            None
        } else {
            state.upstream.proxy_for(&destination, is_tls)
        };
        if upstream.is_some() {
            // It looks the name up for itself, so the address is not known.
            state.check_narrowing(&destination, None)?;
        }
        Ok(Self {
            destination,
            addresses,
            upstream,
        })
    }
}

fn leads_to_private(destination: &Destination, private: &Destination) -> BlockedHost {
    let reason = format!(
        "it leads to {}, which is not public and needs its own grant",
        private.host
    );
    BlockedHost {
        grant: Some(private.grant().to_string()),
        ..blocked(destination, reason)
    }
}
