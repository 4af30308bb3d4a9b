//! Puts the decisions of an instance's proxy in the audit log.

use std::sync::Arc;

use serde_json::json;
use shutfast_runtime::Instance;
use shutfast_store::{Actor, Store};

/// Call this before the instance's first workload. Each entry has `id`, a run's or a sandbox's, under `id_key`.
pub(crate) fn record_network(
    store: &Arc<Store>,
    instance: &Instance,
    tenant: &str,
    id_key: &'static str,
    id: &str,
) {
    let Some(proxy) = &instance.proxy else { return };
    let store = store.clone();
    let tenant = tenant.to_owned();
    let id = id.to_owned();
    proxy.report_to(Arc::new(move |decision| {
        let mut details = json!(decision);
        details[id_key] = id.clone().into();
        let event = if decision.allowed {
            "network_allowed"
        } else {
            "network_blocked"
        };
        store.record(event, Actor::server_for(&tenant), &details)
    }));
}
