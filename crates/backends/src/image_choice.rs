//! Chooses between `native` and the engines for an image, and has it pulled.

use shutfast_api::text::{quoted, shell_word};
use shutfast_api::{BackendName, Code, Error};
use shutfast_images::{LayerProgress, StoredImage};
use shutfast_policy::TenantRegistries;

use crate::backend::HostContext;
use crate::engines::{fetch_with_engine, reach_engine};
use crate::spec::{Root, SandboxSpec};

pub const ENGINES: [BackendName; 3] = [
    BackendName::Docker,
    BackendName::Podman,
    BackendName::Nerdctl,
];

/// The spec's image, if the store has it.
pub(crate) fn find(host: &HostContext, spec: &SandboxSpec) -> Result<Option<StoredImage>, Error> {
    let Root::Image(name) = spec.root else {
        return Ok(None);
    };
    match host.image_store(spec).and_then(|store| store.find(name)) {
        // An engine needs no home folder, and takes names that the store does not.
        Err(error) if error.code == Code::InvalidRequest => Ok(None),
        found => found,
    }
}

/// Whether `auto` has yet to choose between `native` and the engines.
fn is_open(spec: &SandboxSpec) -> bool {
    spec.root != Root::Host
        && spec.policy.backend == BackendName::Auto
        && spec.policy.runtime.is_none()
        && spec.previous_backend.is_none()
}

/// Whether `auto` takes `native` without asking an engine.
///
/// An engine would pull a tenant's image with the operator's logins, from any address, and keep it for all tenants.
pub(crate) fn skips_engines(host: &HostContext, spec: &SandboxSpec) -> Result<bool, Error> {
    Ok(is_open(spec) && (host.shared_tenant(spec).is_some() || find(host, spec)?.is_some()))
}

/// The back end for a spec that has an image. `candidates` are those that a start would try.
pub(crate) fn choose(
    host: &HostContext,
    spec: &SandboxSpec,
    candidates: &[BackendName],
) -> Result<BackendName, Error> {
    if let [only] = candidates {
        return Ok(*only);
    }
    if skips_engines(host, spec)? {
        return Ok(BackendName::Native);
    }
    let answers = |engine: &&BackendName| reach_engine(**engine).is_ok();
    Ok(match candidates.iter().find(answers) {
        Some(engine) => *engine,
        None if is_open(spec) => BackendName::Native,
        None => candidates[0],
    })
}

/// Pulls the spec's image for `backend`, unless that has it. A cluster pulls for itself.
pub(crate) fn fetch(
    host: &HostContext,
    spec: &SandboxSpec,
    backend: BackendName,
    registries: &TenantRegistries,
    progress: &mut dyn FnMut(LayerProgress),
) -> Result<(), Error> {
    if ENGINES.contains(&backend) {
        return fetch_with_engine(backend, spec.policy);
    }
    let (BackendName::Native, Root::Image(name)) = (backend, spec.root) else {
        return Ok(());
    };
    let mut store = host.image_store(spec)?;
    if store.find(name)?.is_some() {
        return Ok(());
    }
    if spec.policy.pull == Some(false) {
        return Err(Error::unavailable(
            format_args!(
                "the store has no image {}, and `pull` is false",
                quoted(name)
            ),
            format!("run `shutfast image pull {}`", shell_word(name)),
        ));
    }
    if host.shared_tenant(spec).is_some() {
        store = store.with_registries(registries.clone().with_hosts_of(spec.policy));
    }
    // A pull starts threads.
    host.stop_forking();
    store.pull(name, progress).map(drop)
}
