//! The list of back ends, and which of them a policy may use.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use shutfast_api::{BackendName, Error, PolicyOption};
use shutfast_images::{ImageStore, LayerProgress};
use shutfast_launcher::ResolvedGrants;
use shutfast_policy::{Overlays, Policy, TenantRegistries};

use crate::backend::{Backend, HostContext, Launch};
use crate::capabilities::Capabilities;
use crate::engines::ContainerEngine;
use crate::host::Unconfined;
use crate::image_choice::{self, ENGINES};
use crate::image_root::require_landlock;
use crate::kubernetes::Cluster;
use crate::landlock::Landlock;
use crate::native::Native;
use crate::overlay_trial::OverlayTrials;
use crate::remote::Remote;
use crate::resident::ResidentLauncher;
use crate::settings::check_settings;
use crate::spec::{FolderOwner, Root, SandboxSpec, Workspace};
use crate::starting::Starting;
use crate::verified::Layout;
use crate::warm::{Preload, Template};

static NO_OVERLAYS: std::sync::LazyLock<Overlays> = std::sync::LazyLock::new(Overlays::default);

/// A new back end gets a line here, and a name in [`BackendName`].
fn construct(name: BackendName) -> Box<dyn Backend> {
    match name {
        // `auto` promises what its first choice does.
        BackendName::Auto | BackendName::Native => Box::new(Native),
        BackendName::Landlock => Box::new(Landlock),
        BackendName::Docker | BackendName::Podman | BackendName::Nerdctl => {
            Box::new(ContainerEngine::new(name))
        }
        BackendName::Kubernetes => Box::new(Cluster::default()),
        BackendName::Remote => Box::new(Remote),
        BackendName::Host => Box::new(Unconfined),
    }
}

/// The back ends that `auto` tries for a root, strongest first. For an image, it may take `native` in their place.
pub fn auto_order(root: Root) -> &'static [BackendName] {
    match root {
        Root::Host => &[BackendName::Native, BackendName::Landlock],
        Root::Image(_) => &ENGINES,
    }
}

/// What the back end that a report names can do.
pub fn capabilities_of(name: BackendName) -> Capabilities {
    construct(name).capabilities()
}

/// What the first back end that would be tried for a policy can do.
pub fn capabilities_for(policy: &Policy) -> Capabilities {
    capabilities_of(candidates(&SandboxSpec::new(policy))[0]).under(policy)
}

fn candidates<'a>(spec: &SandboxSpec<'a>) -> &'a [BackendName] {
    if spec.policy.backend != BackendName::Auto {
        return std::slice::from_ref(&spec.policy.backend);
    }
    let order = auto_order(spec.root);
    // Once `native` has held a policy, its failure is a fault to report and no reason to step down.
    let was_native = spec.previous_backend == Some(BackendName::Native);
    if spec.policy.runtime.is_none() && (was_native || spec.warm.is_some()) {
        &[BackendName::Native]
    } else {
        order
    }
}

/// Every back end, with what it remembers between sandboxes.
pub struct Backends {
    by_name: BTreeMap<BackendName, Box<dyn Backend>>,
    host: HostContext,
    overlay_trials: OverlayTrials,
}

impl Backends {
    /// For a process that has one thread until its first sandbox has started. To start a second, its binary
    /// must call `run_internal_command`.
    pub fn for_one_run(unsafe_host: bool) -> Self {
        Self::new(HostContext::new(false, unsafe_host))
    }

    /// For a process that has threads. Its binary must call `run_internal_command`.
    pub fn for_server(unsafe_host: bool) -> Self {
        Self::new(HostContext::new(true, unsafe_host))
    }

    /// For a server that only the user who started it can reach.
    pub fn for_private_server(unsafe_host: bool) -> Self {
        let mut host = HostContext::new(true, unsafe_host);
        host.serves_its_caller = true;
        Self::new(host)
    }

    fn new(host: HostContext) -> Self {
        let by_name = BackendName::ALL
            .iter()
            .map(|name| (*name, construct(*name)))
            .collect();
        Self {
            by_name,
            host,
            overlay_trials: OverlayTrials::default(),
        }
    }

    /// Begins to build a sandbox. Nothing can run in it until [`Starting::verify`] has succeeded.
    pub fn start<'a>(&'a self, mut spec: SandboxSpec<'a>) -> Result<Starting<'a>, Error> {
        if image_choice::skips_engines(&self.host, &spec)? {
            spec.previous_backend = Some(BackendName::Native);
        }
        let names = candidates(&spec);
        check_settings(
            spec.policy,
            self.by_name[&names[0]].capabilities().under(spec.policy),
        )?;
        let launch = Launch {
            spec,
            grants: resolve_grants(&spec)?,
            overlays: spec.overlays.unwrap_or(&NO_OVERLAYS),
            host: &self.host,
        };
        let backends = names.iter().map(|name| (*name, &*self.by_name[name]));
        Starting::new(launch, backends.collect())
    }

    /// Whether a sandbox with this policy can have `lower`, or layers in it, beneath an upper layer that is kept in
    /// `upper`. Both folders must exist, and be given by their real paths. The error is a clause that says why not.
    ///
    /// The first call for two folders builds a sandbox, and later ones remember a success.
    pub fn can_overlay(&self, policy: &Policy, lower: &Path, upper: &Path) -> Result<(), String> {
        let name = candidates(&SandboxSpec::new(policy))[0];
        if !self.by_name[&name].capabilities().layers {
            return Err(format!("the `{name}` back end cannot mount layers"));
        }
        let build = |spec: SandboxSpec| self.start(spec)?.verify().map(drop);
        self.overlay_trials.ask(policy, lower, upper, build)
    }

    /// Whether layers can be kept beside the image store, and then whether an image can be a root. Each error is a
    /// clause that says why not. This does not make the store.
    pub fn try_layers(&self) -> [Result<(), String>; 2] {
        let try_overlay = || {
            let store = ImageStore::of_user().map_err(|error| error.message)?;
            let folder = tempfile::Builder::new()
                .prefix(".shutfast-trial-")
                .tempdir_in(place_like(store.path()))
                .map_err(|error| format!("{} cannot be made: {error}", store.path().display()))?;
            self.can_overlay(&Policy::default(), folder.path(), folder.path())
        };
        let overlays = try_overlay();
        let has_landlock = require_landlock().map_err(|error| error.reason().to_owned());
        [overlays.clone(), overlays.and(has_landlock)]
    }

    /// The back end that is to hold the spec's image. `auto` takes `native` if the store has the image, if a
    /// shared server's tenant has named it, or if no engine answers.
    pub fn choose_for_image(&self, spec: &SandboxSpec) -> Result<BackendName, Error> {
        image_choice::choose(&self.host, spec, candidates(spec))
    }

    /// Pulls the spec's image for a back end that lacks it. `registries` apply to a shared server's tenant.
    pub fn fetch_image(
        &self,
        spec: &SandboxSpec,
        backend: BackendName,
        registries: &TenantRegistries,
        progress: &mut dyn FnMut(LayerProgress),
    ) -> Result<(), Error> {
        check_settings(spec.policy, capabilities_of(backend).under(spec.policy))?;
        image_choice::fetch(&self.host, spec, backend, registries, progress)
    }

    /// The id of the image that the store has under the spec's name for it.
    pub fn stored_image_id(&self, spec: &SandboxSpec) -> Option<String> {
        Some(image_choice::find(&self.host, spec).ok()??.id)
    }

    /// Starts a launcher for one tenant's `native` sandboxes.
    pub fn start_launcher(&self) -> Result<ResidentLauncher, Error> {
        // The cgroups must be found while this process has no child.
        self.host.cgroups()?;
        ResidentLauncher::start(crate::native::RESIDENT_ENTRY_POINT)
    }

    /// Starts a Python that has done its imports, for sandboxes to be given forks of.
    pub fn start_template(&self, spec: SandboxSpec, preload: Preload) -> Result<Template, Error> {
        if !capabilities_for(spec.policy).preload {
            return Err(Error::invalid(
                "nothing ran: only the `native` back end can preload, and only with no image",
                format!("remove {}", PolicyOption::Preload),
            ));
        }
        check_settings(spec.policy, capabilities_for(spec.policy))?;
        let cgroups = self.host.cgroups()?;
        let grants = spec.resolve_grants(spec.policy)?;
        let mounted = grants.mounted_natively(spec.overlays.unwrap_or(&NO_OVERLAYS))?;
        Template::start(
            self.start_launcher()?,
            spec.policy,
            &mounted,
            cgroups,
            preload,
        )
    }

    /// Where things are for a template, and for the sandboxes that its forks join.
    pub fn template_layout(&self) -> Layout {
        let mut layout = crate::native::layout();
        layout.env.extend(self.host.callers_variables(Root::Host));
        layout
    }
}

/// An existing folder on the file system that `path` is or would be on. A temporary one leaves the home folder alone.
fn place_like(path: &Path) -> PathBuf {
    let existing = path.ancestors().find_map(|it| it.canonicalize().ok());
    let existing = existing.unwrap_or_default();
    let device = |path: &Path| rustix::fs::stat(path).ok().map(|found| found.st_dev);
    [std::env::temp_dir(), "/var/tmp".into()]
        .iter()
        .filter_map(|temporary| temporary.canonicalize().ok())
        .find(|temporary| device(temporary) == device(&existing))
        .unwrap_or(existing)
}

fn resolve_grants(spec: &SandboxSpec) -> Result<ResolvedGrants, Error> {
    let mut policy = spec.policy.clone();
    let repository = spec.repository.map(Path::to_owned);
    // A commit there would change the host's files with no review.
    match spec.workspace.under_review() {
        Some(_) => policy.read.extend(repository),
        None => policy.write.extend(repository),
    }
    let grants = spec.resolve_grants(&policy)?;
    Ok(match spec.workspace {
        Workspace::Folder {
            path,
            owner: FolderOwner::Server,
        } => grants.with_persistent_workspace(path),
        Workspace::Layered {
            layers,
            owner: FolderOwner::Server,
        } => grants.with_persistent_workspace(&layers.upper.files()),
        _ => grants,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn auto_does_not_step_down_once_native_has_held_the_policy() {
        let policy = Policy::default();
        let mut spec = SandboxSpec::new(&policy);
        assert_eq!(
            candidates(&spec),
            [BackendName::Native, BackendName::Landlock]
        );
        spec.previous_backend = Some(BackendName::Native);
        assert_eq!(candidates(&spec), [BackendName::Native]);
    }

    #[test]
    fn an_image_stays_with_native_or_with_the_engines() {
        let policy = Policy {
            image: Some("python".into()),
            ..Policy::default()
        };
        let mut spec = SandboxSpec::new(&policy);
        spec.previous_backend = Some(BackendName::Native);
        assert_eq!(candidates(&spec), [BackendName::Native]);
        spec.previous_backend = Some(BackendName::Podman);
        assert_eq!(candidates(&spec), ENGINES);
    }

    #[test]
    fn no_template_is_started_for_settings_that_would_be_refused() {
        let policy = Policy {
            backend: BackendName::Native,
            image: Some("python".into()),
            ..Policy::default()
        };
        let preload = Preload {
            python: Path::new("/nonexistent"),
            env: Vec::new(),
            writable: &[],
        };
        let started =
            Backends::for_server(false).start_template(SandboxSpec::new(&policy), preload);
        assert!(started.is_err_and(|error| error.message.contains("only with no image")));
    }

    #[test]
    fn a_named_back_end_is_the_only_candidate() {
        let policy = Policy {
            backend: BackendName::Landlock,
            ..Policy::default()
        };
        assert_eq!(
            candidates(&SandboxSpec::new(&policy)),
            [BackendName::Landlock]
        );
    }
}
