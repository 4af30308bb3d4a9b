//! The trait that every back end implements, and what it is given.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};

use shutfast_api::Error;
use shutfast_images::ImageStore;
use shutfast_launcher::cgroup::HostCgroups;
use shutfast_launcher::error::SetupContext;
use shutfast_launcher::{ResolvedGrants, SpawnMode};
use shutfast_policy::Overlays;
use shutfast_system::locale;

use crate::capabilities::Capabilities;
use crate::cpu_sharing::{CpuSharing, TenantShares};
use crate::spec::{Root, SandboxSpec};
use crate::verified::Verified;

pub(crate) trait Backend: Send + Sync {
    fn capabilities(&self) -> Capabilities;

    /// Begins to build a sandbox. A back end that forks does so here, while the process may still have
    /// one thread. Everything that waits belongs in the verifier.
    fn start<'a>(&'a self, launch: &Launch<'a>) -> Result<Verifier<'a>, Error>;
}

/// Finishes building a sandbox, and reads its confinement back.
pub(crate) type Verifier<'a> = Box<dyn FnOnce() -> Result<Verified, Error> + 'a>;

/// One request for a sandbox, checked and resolved.
pub(crate) struct Launch<'a> {
    pub spec: SandboxSpec<'a>,
    pub grants: ResolvedGrants,
    pub overlays: &'a Overlays,
    pub host: &'a HostContext,
}

impl Launch<'_> {
    pub fn cpu_sharing(&self) -> Result<CpuSharing, Error> {
        match self.spec.tenant {
            Some(tenant) => self.host.shares.of(tenant, self.host.cgroups()?),
            None => Ok(CpuSharing::Alone),
        }
    }
}

/// What is the same for every sandbox of this process.
pub(crate) struct HostContext {
    pub is_server: bool,
    /// The operator allows a back end that does not confine.
    pub unsafe_host: bool,
    /// Every sandbox is for the user who started this process, and so gets its time zone and language.
    pub serves_its_caller: bool,
    may_have_threads: AtomicBool,
    // Fields are dropped in order, and the tenants' cgroups are beneath the host's.
    shares: TenantShares,
    cgroups: OnceLock<Result<HostCgroups, Error>>,
}

impl HostContext {
    pub fn new(is_server: bool, unsafe_host: bool) -> Self {
        Self {
            is_server,
            unsafe_host,
            serves_its_caller: !is_server,
            may_have_threads: is_server.into(),
            shares: TenantShares::default(),
            cgroups: OnceLock::new(),
        }
    }

    /// Under cgroup v2, this process must have no child when it first calls this.
    pub fn cgroups(&self) -> Result<&HostCgroups, Error> {
        let find = || {
            // A scope would slow each start of a command or a private server, and fill the user's journal.
            let found = match self.serves_its_caller {
                true => HostCgroups::find(),
                false => HostCgroups::find_for_shared_server(),
            };
            found.context("prepare this process's cgroups")
        };
        let found = self.cgroups.get_or_init(find);
        found.as_ref().map_err(Error::clone)
    }

    /// The variables that a sandbox takes from this process. The host's locales are of no use in an image.
    pub fn callers_variables(&self, root: Root) -> Vec<(String, String)> {
        let mut variables = Vec::new();
        if self.serves_its_caller {
            variables.extend(locale::callers_time_zone());
            if root == Root::Host {
                variables.extend(locale::callers_locale());
            }
        }
        variables
    }

    /// The image store as the spec's tenant sees it.
    pub fn image_store(&self, spec: &SandboxSpec) -> Result<ImageStore, Error> {
        let store = ImageStore::of_user()?;
        Ok(match self.shared_tenant(spec) {
            Some(tenant) => store.for_tenant(tenant),
            None => store,
        })
    }

    /// The spec's tenant, unless that is the operator. A trial's tenant, which has no name, is the operator too.
    pub fn shared_tenant<'a>(&self, spec: &SandboxSpec<'a>) -> Option<&'a str> {
        spec.tenant
            .filter(|tenant| !self.serves_its_caller && !tenant.is_empty())
    }

    pub fn spawn_mode(&self) -> SpawnMode {
        if self.may_have_threads.load(Ordering::Relaxed) {
            SpawnMode::Exec
        } else {
            SpawnMode::Fork
        }
    }

    /// A process that may have threads cannot safely fork.
    pub fn stop_forking(&self) {
        self.may_have_threads.store(true, Ordering::Relaxed);
    }
}
