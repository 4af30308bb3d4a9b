//! A profile that has been proved, and the boxes made from it.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::Serialize;
use shutfast_api::{BackendName, Code, Enforcement, Error, Language};
use shutfast_backends::{
    Backends, Company, SandboxSpec, Template, capabilities_for, capabilities_of,
};
use shutfast_gate::Gate;
use shutfast_policy::{GateSettings, Limits, Policy, Verdict};
use shutfast_runtime::instance::Instance;
use shutfast_runtime::tools::Tools;
use shutfast_store::new_id;
use utoipa::ToSchema;

use crate::pools::{GrantIds, Kind, Pools, Purpose};
use crate::state::StateFolder;
use crate::templates::Templates;

pub(crate) struct Profile {
    pub name: String,
    pub policy: Policy,
    pub tools: Tools,
    pub gate: Gate,
    pub proved: ProfileInfo,
    private: Vec<PathBuf>,
    /// What any profile lets code write.
    writable: Vec<PathBuf>,
    pub pools: Arc<Pools>,
    /// Present if it preloads.
    pub templates: Option<Templates>,
}

/// What held a trial of the profile.
#[derive(Clone, Serialize, ToSchema)]
#[schema(as = Profile)]
pub struct ProfileInfo {
    pub limits: Limits,
    languages: Vec<Language>,
    pub gate: GateSettings,
    /// For a run in a fresh sandbox.
    pub enforcement: Enforcement,
    /// For a lasting sandbox.
    pub sandbox_enforcement: Enforcement,
}

impl ProfileInfo {
    pub(crate) fn enforcement_of(&self, lasting: bool) -> &Enforcement {
        if lasting {
            &self.sandbox_enforcement
        } else {
            &self.enforcement
        }
    }
}

/// Nothing confines a run on the host, so a person decides each one unless the operator has said otherwise.
fn asks_for_everything(policy: &Policy) -> bool {
    !capabilities_for(policy).confines && policy.gate.default.is_none()
}

impl Profile {
    pub fn asks_for_everything(&self) -> bool {
        asks_for_everything(&self.policy)
    }

    pub fn with(&self, limits: Limits) -> Policy {
        Policy {
            limits,
            ..self.policy.clone()
        }
    }

    /// The back end that held the profile when it was first verified.
    fn backend(&self, lasting_workspace: Option<&Path>) -> BackendName {
        self.proved
            .enforcement_of(lasting_workspace.is_some())
            .backend
    }

    pub fn open(
        &self,
        backends: &Backends,
        tenant: &str,
        policy: &Policy,
        lasting_workspace: Option<&Path>,
        purpose: Purpose,
    ) -> Result<Arc<Instance>, Error> {
        let spec = SandboxSpec {
            implicit_reads: &self.tools.implicit_reads,
            private: &self.private,
            previous_backend: Some(self.backend(lasting_workspace)),
            ..SandboxSpec::new(policy).stored_in(lasting_workspace)
        };
        let start = || start_template(backends, &self.policy, &self.tools, spec, &self.writable);
        let company = purpose.company().zip(self.templates.as_ref());
        // Numerical libraries have counted the profile's CPUs.
        let company = company.filter(|_| policy.limits.cpus == self.policy.limits.cpus);
        if let Some((company, templates)) = company
            && let Some(template) = templates.of(tenant, start)
        {
            match Instance::open(
                backends,
                SandboxSpec {
                    warm: Some((&template, company)),
                    ..spec
                },
            ) {
                Ok(sandbox) => return Ok(sandbox),
                // That box is gone, and the one below is proved from nothing.
                Err(refusal) => tracing::warn!(tenant, "a run starts cold: {}", refusal.reason()),
            }
        }
        // The policy was proved once, so a fault in it now is the host's and not the caller's.
        let of_host = |refusal: Error| match refusal.code {
            Code::InvalidRequest => Error::unavailable(refusal.message, refusal.remedy),
            _ => refusal,
        };
        Instance::open(backends, spec).map_err(of_host)
    }

    /// A box holds the folders that it was built with, which the operator may since have moved or replaced.
    fn identify_grants(&self) -> GrantIds {
        let Policy {
            workspace,
            read,
            write,
            ..
        } = &self.policy;
        let paths = workspace
            .iter()
            .chain(read)
            .chain(write)
            .chain(&self.tools.implicit_reads);
        paths
            .map(|path| {
                path.metadata()
                    .map_or(None, |found| Some((found.dev(), found.ino())))
            })
            .collect()
    }

    pub fn take_pooled(&self, kind: &Kind, policy: &Policy) -> Option<Arc<Instance>> {
        let mut sandbox = self.pools.take(kind, || self.identify_grants())?;
        Arc::get_mut(&mut sandbox)?.enforcement.policy_digest = policy.digest();
        Some(sandbox)
    }

    pub fn refill(self: &Arc<Self>, backends: &Arc<Backends>, kind: &Kind, most: usize) {
        let (profile, backends) = (self.clone(), backends.clone());
        self.pools.refill(
            kind,
            most,
            move |Kind {
                      tenant,
                      limits,
                      purpose,
                  }| {
                let grants = profile.identify_grants();
                Ok((
                    profile.open(&backends, tenant, &profile.with(*limits), None, *purpose)?,
                    grants,
                ))
            },
        );
    }

    pub fn prove(
        name: &str,
        policy: &Policy,
        (private, writable): (&[PathBuf], &[PathBuf]),
        backends: &Backends,
        state: &StateFolder,
        before: Option<&Self>,
    ) -> Result<Arc<Self>, Error> {
        let mut gate = policy.gate.clone();
        gate.default = gate
            .default
            .or(asks_for_everything(policy).then_some(Verdict::Ask));
        let tools = Tools::find(policy)?;
        let spec = SandboxSpec {
            implicit_reads: &tools.implicit_reads,
            private,
            ..SandboxSpec::new(policy)
        };
        let trial = |lasting_workspace, warm| {
            let previous_backend = before.map(|before| before.backend(lasting_workspace));
            let spec = SandboxSpec {
                warm,
                previous_backend,
                ..spec.stored_in(lasting_workspace)
            };
            Instance::open(backends, spec).map(|sandbox| sandbox.enforcement.clone())
        };
        let (enforcement, id) = (trial(None, None)?, new_id("sbx")?);
        let can_fork = capabilities_of(enforcement.backend).preload;
        if !policy.preload.is_empty() && !can_fork {
            tracing::warn!(
                profile = name,
                "runs start cold: only the `native` back end can preload"
            );
        }
        let start = || start_template(backends, policy, &tools, spec, writable).map(Arc::new);
        let template = (!policy.preload.is_empty() && can_fork)
            .then(start)
            .transpose()?;
        let workspace = state.workspace(&id)?;
        let lasting = trial(
            Some(&workspace),
            template
                .as_deref()
                .map(|template| (template, Company::Shared)),
        );
        state.remove_workspace(&id)?;
        let (limits, languages) = (policy.limits, tools.languages());
        Ok(Arc::new(Self {
            name: name.into(),
            policy: policy.clone(),
            gate: Gate::new(&policy.gate)?,
            proved: ProfileInfo {
                limits,
                languages,
                gate,
                enforcement,
                sandbox_enforcement: lasting?,
            },
            tools,
            private: private.into(),
            writable: writable.into(),
            pools: Arc::default(),
            templates: template.map(Templates::new),
        }))
    }
}

fn start_template(
    backends: &Backends,
    policy: &Policy,
    tools: &Tools,
    spec: SandboxSpec,
    writable: &[PathBuf],
) -> Result<Template, Error> {
    shutfast_runtime::forking::start_template(
        backends,
        SandboxSpec { policy, ..spec },
        &tools.for_language(Language::Python)?,
        writable,
    )
}
