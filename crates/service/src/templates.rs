//! One profile's Python templates. Forks share a template's hash seed and layout, so each tenant has its own.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use shutfast_api::Error;
use shutfast_backends::Template;

const IDLE_TIMEOUT: Duration = Duration::from_secs(15 * 60);
/// A template that failed to start is not tried again for every request.
const RETRY_DELAY: Duration = Duration::from_secs(10);
/// The template that was started to verify the profile is kept under this name, until a tenant claims it.
const UNCLAIMED: &str = "";

/// The templates by tenant.
pub(crate) struct Templates(Mutex<HashMap<String, TemplateSlot>>);

struct TemplateSlot {
    last_used: Instant,
    state: TemplateState,
}

enum TemplateState {
    Ready(Arc<Template>),
    Starting,
    Failed(Instant),
}

impl TemplateSlot {
    fn new(state: TemplateState) -> Self {
        Self {
            last_used: Instant::now(),
            state,
        }
    }
}

impl TemplateState {
    fn needs_start(&self) -> bool {
        match self {
            Self::Ready(template) => !template.is_alive(),
            Self::Starting => false,
            Self::Failed(when) => when.elapsed() >= RETRY_DELAY,
        }
    }

    fn template(&self) -> Option<Arc<Template>> {
        match self {
            Self::Ready(template) => Some(template.clone()),
            Self::Starting | Self::Failed(_) => None,
        }
    }
}

impl Templates {
    pub fn new(first: Arc<Template>) -> Self {
        let slot = TemplateSlot::new(TemplateState::Ready(first));
        Self(Mutex::new(HashMap::from([(UNCLAIMED.into(), slot)])))
    }

    /// The tenant's template, which is started if it has none that lives. `None` means a cold start.
    pub fn of(
        &self,
        tenant: &str,
        start: impl FnOnce() -> Result<Template, Error>,
    ) -> Option<Arc<Template>> {
        let mut slots = self.0.lock();
        let known = slots.remove(tenant).or_else(|| slots.remove(UNCLAIMED));
        if let Some(slot) = known.filter(|slot| !slot.state.needs_start()) {
            let template = slot.state.template();
            slots.insert(tenant.into(), TemplateSlot::new(slot.state));
            return template;
        }
        // Starting takes long, so the lock is released, and the tenant's other runs start cold meanwhile.
        slots.insert(tenant.into(), TemplateSlot::new(TemplateState::Starting));
        drop(slots);
        let state = match start() {
            Ok(template) => TemplateState::Ready(Arc::new(template)),
            Err(error) => {
                let reason = error.reason();
                tracing::error!(tenant, "runs start cold, for want of a template: {reason}");
                TemplateState::Failed(Instant::now())
            }
        };
        let template = state.template();
        let slot = TemplateSlot::new(state);
        self.0.lock().insert(tenant.into(), slot);
        template
    }

    /// Ends the templates that have long gone unused.
    pub fn expire(&self) {
        let mut slots = self.0.lock();
        let idle: Vec<_> = slots
            .extract_if(|_, slot| slot.last_used.elapsed() > IDLE_TIMEOUT)
            .collect();
        // Ending a template blocks, so the lock is released first.
        drop(slots);
        drop(idle);
    }
}
