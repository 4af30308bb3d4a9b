//! A profile that has been verified, and the instances that are made from it.

use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};
use std::time::Duration;

use serde::Serialize;
use shutfast_api::{BackendName, Code, Enforcement, Error, Language};
use shutfast_backends::{Backends, SandboxSpec, Template, UserAccount, capabilities_for};
use shutfast_gate::Gate;
use shutfast_policy::{GateSettings, Limits, Policy, TenantRegistries, Verdict};
use shutfast_protocol::Lifetime;
use shutfast_runtime::{Instance, InstancePool, PoolKey, Tools};
use shutfast_store::{Label, SandboxRecord, new_id};
use utoipa::ToSchema;

use crate::descriptors::DescriptorShares;
use crate::launches::ProfileLaunches;
use crate::pools::{GrantIds, PooledInstance};
use crate::sandbox_files::InstanceFolders;
use crate::state_folder::{StateFolder, ready_workspace};
use crate::warm_starts::WarmStarts;

/// A trial has a share of the CPUs like any tenant's, so that its report says what holds theirs.
const TRIAL_TENANT: &str = "";

pub(crate) struct Profile {
    pub name: String,
    pub policy: Policy,
    pub tools: Tools,
    /// Those of any image that a request names.
    image_tools: Tools,
    pub gate: Gate,
    pub info: ProfileInfo,
    /// The files that no grant may overlap.
    private: Vec<PathBuf>,
    /// The host paths that any profile lets code write.
    writable: Vec<PathBuf>,
    pub launches: ProfileLaunches,
    pub pools: Arc<InstancePool<PooledInstance>>,
    warm_starts: WarmStarts,
}

/// What held a trial of the profile.
#[derive(Clone, Serialize, ToSchema)]
#[schema(as = Profile)]
pub struct ProfileInfo {
    pub limits: Limits,
    languages: Vec<Language>,
    pub gate: GateSettings,
    /// The image of a request that names none.
    #[serde(skip_serializing_if = "Option::is_none")]
    image: Option<String>,
    /// Patterns of the other images that a request may name.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    images: Vec<String>,
    /// For a run in a fresh sandbox.
    pub enforcement: Enforcement,
    /// For a persistent sandbox.
    pub sandbox_enforcement: Enforcement,
}

impl ProfileInfo {
    pub(crate) fn enforcement_of(&self, is_persistent: bool) -> &Enforcement {
        if is_persistent {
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

    /// Whether its own image is one that a persistent sandbox changes, and so cannot swap for another.
    pub fn has_writable_root(&self) -> bool {
        self.policy.image.is_some() && self.info.sandbox_enforcement.backend == BackendName::Native
    }

    pub fn has_templates(&self) -> bool {
        self.warm_starts.has_templates()
    }

    /// The profile's policy with other limits.
    pub fn with(&self, limits: Limits) -> Policy {
        Policy {
            limits,
            ..self.policy.clone()
        }
    }

    /// `policy` is the profile's, perhaps with other limits and another image.
    pub fn tools_for(&self, policy: &Policy) -> &Tools {
        if policy.image == self.policy.image {
            &self.tools
        } else {
            &self.image_tools
        }
    }

    /// Pulls the image of `policy` if need be, and returns the back end that is to hold it.
    pub fn fetch_image(
        &self,
        backends: &Backends,
        tenant: &str,
        policy: &Policy,
        registries: &TenantRegistries,
    ) -> Result<BackendName, Error> {
        let spec = self.spec(tenant, policy, None);
        let backend = backends.choose_for_image(&spec)?;
        backends.fetch_image(&spec, backend, registries, &mut drop)?;
        Ok(backend)
    }

    /// The back end that held the profile when it was first verified.
    fn backend(&self, stored_workspace: Option<&Path>) -> BackendName {
        self.info.enforcement_of(stored_workspace.is_some()).backend
    }

    /// Opens an instance for a persistent sandbox, whose files are in `folders`.
    pub fn open_persistent(
        &self,
        backends: &Backends,
        record: &SandboxRecord,
        policy: &Policy,
        folders: &InstanceFolders,
    ) -> Result<Arc<Instance>, Error> {
        let tenant = &record.tenant;
        let pinned_backend = record.image.as_ref().map(|image| image.backend);
        let mut spec = folders.give_to(self.spec(tenant, policy, None));
        let verified = self.info.sandbox_enforcement.backend;
        spec.previous_backend = pinned_backend.or(spec.previous_backend.and(Some(verified)));
        spec.sandbox_id = Some(&record.id);
        let account = record.label.as_ref().and_then(Label::account);
        spec.account = account.map(|name| UserAccount { name });
        self.launches
            .for_tenant(tenant, policy, Lifetime::Persistent, || {
                // Waiting forks would double the memory of an idle sandbox, and a launcher's end would be its end too.
                if !self.policy.preload.is_empty()
                    && let Some((instance, _)) =
                        self.open_warm(backends, tenant, spec, Lifetime::Persistent)
                {
                    return Ok(instance);
                }
                open_cold(backends, spec)
            })
    }

    /// Opens an instance for one run. If a fork waits in it, its template is returned too.
    pub fn open_one_shot(
        &self,
        backends: &Backends,
        key: &PoolKey,
        policy: &Policy,
    ) -> Result<(Arc<Instance>, Option<Weak<Template>>), Error> {
        let tenant = &key.tenant;
        let spec = self.spec(tenant, policy, None);
        let mut forked_from = None;
        let instance = self
            .launches
            .for_tenant(tenant, policy, Lifetime::OneShot, || {
                if key.with_fork
                    && let Some((instance, template)) =
                        self.open_warm(backends, tenant, spec, Lifetime::OneShot)
                {
                    forked_from = Some(Arc::downgrade(&template));
                    return Ok(instance);
                }
                let opened = self
                    .warm_starts
                    .open_through_launcher(backends, tenant, spec);
                opened.map_or_else(|| open_cold(backends, spec), Ok)
            })?;
        Ok((instance, forked_from))
    }

    /// Opens an instance that will run nothing, to learn whether that can be done.
    pub fn open_trial(&self, backends: &Backends) -> Result<Arc<Instance>, Error> {
        let mut spec = self.spec(TRIAL_TENANT, &self.policy, None);
        spec.is_trial = true;
        self.launches.note(open_cold(backends, spec), true)
    }

    fn spec<'a>(
        &'a self,
        tenant: &'a str,
        policy: &'a Policy,
        stored_workspace: Option<&'a Path>,
    ) -> SandboxSpec<'a> {
        let tools = self.tools_for(policy);
        let has_own_root = policy.image == self.policy.image;
        SandboxSpec {
            implicit_reads: &tools.implicit_reads,
            optional_reads: &tools.optional_reads,
            private: &self.private,
            tenant: Some(tenant),
            previous_backend: has_own_root.then(|| self.backend(stored_workspace)),
            ..SandboxSpec::new(policy).stored_in(stored_workspace)
        }
    }

    /// Opens an instance in which a fork of the tenant's template waits, if that can be done.
    fn open_warm(
        &self,
        backends: &Backends,
        tenant: &str,
        spec: SandboxSpec,
        lifetime: Lifetime,
    ) -> Option<(Arc<Instance>, Arc<Template>)> {
        // The template is the host's Python, and its numerical libraries have counted the profile's CPUs.
        if spec.policy.image.is_some() || spec.policy.limits.cpus != self.policy.limits.cpus {
            return None;
        }
        let start = || self.start_template(backends);
        self.warm_starts
            .open_with_fork(backends, tenant, spec, lifetime, start)
    }

    fn start_template(&self, backends: &Backends) -> Result<Template, Error> {
        let spec = self.spec(TRIAL_TENANT, &self.policy, None);
        start_template(backends, &self.tools, spec, &self.writable)
    }

    /// Ends what the profile keeps ready, and returns when its pooled instances are gone.
    pub fn close(&self) {
        self.pools.close();
        self.warm_starts.close();
    }

    pub fn renew_residents(self: &Arc<Self>, backends: &Arc<Backends>, lifetime: Duration) {
        let (profile, shared) = (self.clone(), backends.clone());
        let start = move || profile.start_template(&shared);
        self.warm_starts.renew(backends, lifetime, start);
    }

    pub fn identify_grants(&self) -> GrantIds {
        let policy = &self.policy;
        let granted = [
            policy.workspace.as_slice(),
            &policy.read,
            &policy.write,
            &self.tools.implicit_reads,
        ];
        GrantIds::of(granted.into_iter().flatten().map(PathBuf::as_path))
    }

    pub fn take_pooled(
        &self,
        backends: &Backends,
        key: &PoolKey,
        policy: &Policy,
    ) -> Option<Arc<Instance>> {
        let is_fit = |pooled: &PooledInstance| {
            pooled.image_id == backends.stored_image_id(&self.spec(&key.tenant, policy, None))
                && pooled.is_fit(&self.identify_grants())
        };
        Some(self.pools.take(key, is_fit)?.instance)
    }

    /// Starts to build instances for this key, until at most `max_ready` are waiting.
    pub fn refill(self: &Arc<Self>, backends: &Arc<Backends>, key: &PoolKey, max_ready: usize) {
        let profile = self.clone();
        let backends = backends.clone();
        self.pools.refill(key, max_ready, move |key| {
            let grants = profile.identify_grants();
            let policy = profile.with(key.limits).in_image(key.image.as_deref())?;
            let image_id = backends.stored_image_id(&profile.spec(&key.tenant, &policy, None));
            let (instance, template) = profile.open_one_shot(&backends, key, &policy)?;
            Ok(PooledInstance {
                instance,
                grants,
                image_id,
                template,
                workspace: None,
            })
        });
    }

    /// Verifies a policy by opening a one-shot instance and a persistent one. `before` is the profile of the
    /// same name in the config that is being replaced.
    pub fn verify(
        name: &str,
        policy: &Policy,
        tools: Tools,
        (private, writable): (&[PathBuf], &[PathBuf]),
        (backends, shares): (&Backends, Option<Arc<DescriptorShares>>),
        state: &StateFolder,
        before: Option<&Self>,
    ) -> Result<Arc<Self>, Error> {
        let spec = SandboxSpec {
            implicit_reads: &tools.implicit_reads,
            optional_reads: &tools.optional_reads,
            private,
            tenant: Some(TRIAL_TENANT),
            is_trial: true,
            ..SandboxSpec::new(policy)
        };
        let has_same_root = |before: &&Self| {
            before.policy.image == policy.image
                && (policy.image.is_none() || before.policy.backend == policy.backend)
        };
        let before = before.filter(has_same_root);
        if policy.image.is_some() {
            let spec = SandboxSpec {
                previous_backend: before.map(|before| before.backend(None)),
                ..spec
            };
            // An engine pulls when it finds the image missing.
            if backends.choose_for_image(&spec)? == BackendName::Native {
                let registries = TenantRegistries::default();
                backends.fetch_image(&spec, BackendName::Native, &registries, &mut drop)?;
            }
        }
        let trial = |stored_workspace, warm| {
            let spec = SandboxSpec {
                warm,
                previous_backend: before.map(|before| before.backend(stored_workspace)),
                ..spec.stored_in(stored_workspace)
            };
            Instance::open(backends, spec).map(|instance| instance.enforcement.clone())
        };
        let enforcement = trial(None, None)?;

        let start = || start_template(backends, &tools, spec, writable);
        let (warm_starts, template) = WarmStarts::new(name, policy, enforcement.backend, start)?;
        let id = new_id("sbx")?;
        let folders = state.of_sandbox(&id, 0);
        let workspace = ready_workspace(folders.plain())?;
        let warm = template.as_deref().map(|it| (it, Lifetime::Persistent));
        let sandbox_enforcement = trial(Some(&workspace), warm);
        folders.remove()?;

        let mut shown_gate = policy.gate.clone();
        if asks_for_everything(policy) {
            shown_gate.default = Some(Verdict::Ask);
        }
        Ok(Arc::new(Self {
            name: name.into(),
            policy: policy.clone(),
            gate: Gate::new(&policy.gate)?,
            info: ProfileInfo {
                limits: policy.limits,
                languages: tools.languages(),
                gate: shown_gate,
                image: policy.image.clone(),
                images: policy.images.iter().map(ToString::to_string).collect(),
                enforcement,
                sandbox_enforcement: sandbox_enforcement?,
            },
            tools,
            image_tools: Tools::by_name(&Policy::default()),
            private: private.into(),
            writable: writable.into(),
            launches: ProfileLaunches::new(shares),
            pools: Arc::default(),
            warm_starts,
        }))
    }
}

fn open_cold(backends: &Backends, spec: SandboxSpec) -> Result<Arc<Instance>, Error> {
    Instance::open(backends, spec).map_err(|error| match error.code {
        // The policy was verified once, so a fault in it now is the host's and not the caller's.
        Code::InvalidRequest => Error::unavailable(error.reason(), &error.remedy),
        _ => error,
    })
}

fn start_template(
    backends: &Backends,
    tools: &Tools,
    spec: SandboxSpec,
    writable: &[PathBuf],
) -> Result<Template, Error> {
    shutfast_runtime::start_template(
        backends,
        spec,
        &tools.for_language(Language::Python)?,
        writable,
    )
}
