//! One profile's Python templates. Forks share a template's hash seed and layout, so each tenant has its own.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use shutfast_backends::Template;
use shutfast_policy::Refusal;

const IDLE: Duration = Duration::from_secs(15 * 60);
/// One that cannot be started again is not tried for every request.
const RETRY: Duration = Duration::from_secs(10);

pub(super) struct Templates {
    /// The one that proved the profile, which no tenant's code has come near.
    unclaimed: Mutex<Option<Arc<Template>>>,
    by_tenant: Mutex<HashMap<String, (Instant, SharedSlot)>>,
}

/// Locked apart, so that one tenant's import holds up no other.
type SharedSlot = Arc<Mutex<Slot>>;

#[derive(Default)]
struct Slot {
    template: Option<Arc<Template>>,
    failed: Option<Instant>,
}

impl Templates {
    pub fn new(first: Arc<Template>) -> Self {
        Self { unclaimed: Some(first).into(), by_tenant: Mutex::default() }
    }

    /// The tenant's, which is started if it has none that lives. `None` means a cold start.
    pub fn of(
        &self,
        tenant: &str,
        start: impl FnOnce() -> Result<Template, Refusal>,
    ) -> Option<Arc<Template>> {
        let slot = {
            let mut all = self.by_tenant.lock();
            let (used, slot) = all.entry(tenant.into()).or_insert_with(|| {
                (
                    Instant::now(),
                    Arc::new(Slot { template: self.unclaimed.lock().take(), failed: None }.into()),
                )
            });
            *used = Instant::now();
            slot.clone()
        };
        let mut slot = slot.lock();
        slot.template.take_if(|template| !template.is_alive());
        if slot.template.is_none() && slot.failed.is_none_or(|when| when.elapsed() > RETRY) {
            match start() {
                Ok(template) => slot.template = Some(template.into()),
                Err(refusal) => {
                    tracing::error!(tenant, "runs start cold, for want of a template: {}", refusal.cause());
                    slot.failed = Some(Instant::now());
                }
            }
        }
        slot.template.clone()
    }

    pub fn expire(&self) {
        let idle: Vec<_> = self.by_tenant.lock().extract_if(|_, (used, _)| used.elapsed() > IDLE).collect();
        drop(idle);
    }
}
