//! One profile's Python templates. Forks share a template's hash seed and layout, so each tenant has its own.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use shutfast_api::Error;
use shutfast_backends::Template;

const IDLE: Duration = Duration::from_secs(15 * 60);
/// One that cannot be started again is not tried for every request.
const RETRY: Duration = Duration::from_secs(10);

/// By tenant. Under the empty name is the one that proved the profile, until a tenant claims it.
pub(crate) struct Templates(Mutex<HashMap<String, Slot>>);

struct Slot {
    used: Instant,
    state: State,
}

enum State {
    Ready(Arc<Template>),
    Starting,
    Failed(Instant),
}

impl Templates {
    pub fn new(first: Arc<Template>) -> Self {
        Self(Mutex::new(
            [(
                String::new(),
                Slot {
                    used: Instant::now(),
                    state: State::Ready(first),
                },
            )]
            .into(),
        ))
    }

    /// The tenant's, which is started if it has none that lives. `None` means a cold start.
    pub fn of(
        &self,
        tenant: &str,
        start: impl FnOnce() -> Result<Template, Error>,
    ) -> Option<Arc<Template>> {
        let mut all = self.0.lock();
        let known = all
            .remove(tenant)
            .or_else(|| all.remove(""))
            .map(|slot| slot.state);
        let usable = known.filter(|state| match state {
            State::Ready(template) => template.is_alive(),
            State::Starting => true,
            State::Failed(when) => when.elapsed() < RETRY,
        });
        let keep = |all: &mut HashMap<_, _>, state| {
            let template = if let State::Ready(template) = &state {
                Some(Arc::clone(template))
            } else {
                None
            };
            all.insert(
                tenant.to_owned(),
                Slot {
                    used: Instant::now(),
                    state,
                },
            );
            template
        };
        if let Some(state) = usable {
            return keep(&mut all, state);
        }
        keep(&mut all, State::Starting);
        drop(all);
        let state = start()
            .map(Arc::new)
            .map(State::Ready)
            .unwrap_or_else(|refusal| {
                tracing::error!(
                    tenant,
                    "runs start cold, for want of a template: {}",
                    refusal.reason()
                );
                State::Failed(Instant::now())
            });
        keep(&mut self.0.lock(), state)
    }

    pub fn expire(&self) {
        let idle: Vec<_> = self
            .0
            .lock()
            .extract_if(|_, slot| slot.used.elapsed() > IDLE)
            .collect();
        drop(idle);
    }
}
