//! Opens a profile's instances through a tenant's resident launcher or Python template.
//!
//! Whatever fails here leaves no instance. The caller then opens one as the command line would, which is verified
//! from nothing.

use std::sync::Arc;
use std::time::{Duration, Instant};

use shutfast_api::{BackendName, Error};
use shutfast_backends::{Backends, ResidentLauncher, SandboxSpec, Template, capabilities_of};
use shutfast_policy::Policy;
use shutfast_protocol::Lifetime;
use shutfast_runtime::{Instance, lost, wants_template};

use crate::residents::Residents;

const IDLE_TIMEOUT: Duration = Duration::from_secs(50);
/// A template that has imports to do again is kept for longer.
const PRELOADED_IDLE_TIMEOUT: Duration = Duration::from_secs(15 * 60);

#[derive(Default)]
pub(crate) struct WarmStarts {
    /// Present if the profile's back end is `native`.
    launchers: Option<Residents<ResidentLauncher>>,
    /// Present if Python may also start from a template.
    templates: Option<Arc<Residents<Template>>>,
}

impl WarmStarts {
    /// A template with modules to preload is started now, so that a fault in them is a config error. It is returned
    /// for the profile's trial.
    pub fn new(
        profile: &str,
        policy: &Policy,
        backend: BackendName,
        start_template: impl FnOnce() -> Result<Template, Error>,
    ) -> Result<(Self, Option<Arc<Template>>), Error> {
        let preloads = !policy.preload.is_empty() && wants_template(policy);
        if !capabilities_of(backend).under(policy).preload {
            if preloads {
                tracing::warn!(
                    profile,
                    "runs start cold: only the `native` back end can preload, and only with no image"
                );
            }
            return Ok((Self::default(), None));
        }
        let launchers = Residents::new("launcher", IDLE_TIMEOUT, ResidentLauncher::is_alive);
        let idle_timeout = if preloads {
            PRELOADED_IDLE_TIMEOUT
        } else {
            IDLE_TIMEOUT
        };
        let templates = Residents::new("template", idle_timeout, Template::is_current);
        let mut first = None;
        if preloads {
            let began = Instant::now();
            let template = Arc::new(start_template()?);
            templates.offer(template.clone(), began.elapsed());
            first = Some(template);
        }
        let warm_starts = Self {
            launchers: Some(launchers),
            templates: wants_template(policy).then(|| Arc::new(templates)),
        };
        Ok((warm_starts, first))
    }

    pub fn has_templates(&self) -> bool {
        self.templates.is_some()
    }

    pub fn open_through_launcher(
        &self,
        backends: &Backends,
        tenant: &str,
        spec: SandboxSpec,
    ) -> Option<Arc<Instance>> {
        let launchers = self.launchers.as_ref()?;
        let own = launchers.of(tenant, || backends.start_launcher())?;
        let launcher = Some(&own);
        Instance::open(backends, SandboxSpec { launcher, ..spec })
            .inspect_err(|error| launchers.note_failure(tenant, error))
            .ok()
    }

    /// Opens an instance in which a fork waits. Returns it with the template that made the fork.
    pub fn open_with_fork(
        &self,
        backends: &Backends,
        tenant: &str,
        spec: SandboxSpec,
        lifetime: Lifetime,
        start_template: impl FnOnce() -> Result<Template, Error>,
    ) -> Option<(Arc<Instance>, Arc<Template>)> {
        let templates = self.templates.as_ref()?;
        let template = templates.of(tenant, start_template)?;
        let warm = Some((&*template, lifetime));
        let instance = Instance::open(backends, SandboxSpec { warm, ..spec })
            .inspect_err(|error| templates.note_failure(tenant, error))
            .ok()?;
        Some((instance, template))
    }

    /// Ends the launchers and templates that are idle, and replaces those that have served for `lifetime`.
    pub fn renew(
        &self,
        backends: &Backends,
        lifetime: Duration,
        start_template: impl FnOnce() -> Result<Template, Error> + Clone + Send + 'static,
    ) {
        if let Some(launchers) = &self.launchers {
            for tenant in launchers.expire(lifetime) {
                launchers.replace(&tenant, || backends.start_launcher());
            }
        }
        let Some(templates) = &self.templates else {
            return;
        };
        for tenant in templates.expire(lifetime) {
            let (shared, name, start) = (templates.clone(), tenant.clone(), start_template.clone());
            // Imports can take minutes.
            let renewal = std::thread::Builder::new().spawn(move || shared.replace(&name, start));
            if let Err(error) = renewal {
                templates.replace(&tenant, || Err(lost(error)));
            }
        }
    }

    pub fn close(&self) {
        if let Some(launchers) = &self.launchers {
            launchers.close();
        }
        if let Some(templates) = &self.templates {
            templates.close();
        }
    }
}
