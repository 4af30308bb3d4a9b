//! Ties a sandbox to the protection of its granted folders.

use std::path::{Path, PathBuf};

use shutfast_api::Error;
use shutfast_api::text::quoted;
use shutfast_backends::{
    Backends, Preload, SandboxSpec, Template, Verified, Workspace, capabilities_for,
    capabilities_of,
};
use shutfast_policy::{Overlays, Policy};
use shutfast_protect::{Confinement, Guard, ProcessTree, Survey};
use shutfast_toolchain::Caller;

/// What a sandbox gets beyond its policy because of what its grants hold.
pub struct Extras {
    overlays: Overlays,
    /// The operator's interpreters, and the bases of the project's venvs.
    implicit_reads: Vec<PathBuf>,
    repository: Option<PathBuf>,
    env: Vec<(String, String)>,
}

/// The protection of a sandbox's granted folders, from before it is built until it is verified.
pub struct Protection {
    pub survey: Survey,
    pub extras: Extras,
}

impl Protection {
    /// `None` if the sandbox is given no host path.
    pub fn plan(spec: &SandboxSpec) -> Result<Option<Self>, Error> {
        let Some(mut survey) = Survey::take(spec.policy, spec.private)? else {
            return Ok(None);
        };
        let extras = Extras::of(&mut survey, spec.policy, spec.implicit_reads)?;
        Ok(Some(Self { survey, extras }))
    }

    /// Completes the report, and returns what guards the folders from now on.
    pub fn into_guard(self, verified: &mut Verified) -> Guard {
        let confinement = self.extras.report(verified);
        Guard::new(self.survey, confinement)
    }
}

/// The template sees no writable folder, and none of the secrets in the others.
pub fn start_template(
    backends: &Backends,
    spec: SandboxSpec,
    preload: Preload,
) -> Result<Template, Error> {
    let policy = Policy {
        workspace: None,
        write: Vec::new(),
        ..spec.policy.clone()
    };
    let spec = SandboxSpec {
        policy: &policy,
        workspace: Workspace::Scratch,
        ..spec
    };
    let Some(mut survey) = Survey::take(&policy, spec.private)? else {
        return backends.start_template(spec, preload);
    };
    let extras = Extras::of(&mut survey, &policy, spec.implicit_reads)?;
    backends.start_template(extras.added_to(spec), preload)
}

impl Extras {
    fn of(survey: &mut Survey, policy: &Policy, implicit_reads: &[PathBuf]) -> Result<Self, Error> {
        let mut implicit_reads = implicit_reads.to_vec();
        // An image has its own interpreters.
        if capabilities_for(policy).uses_host_programs() {
            let writable: Vec<_> = policy.writable_paths();
            for venv in survey.venvs() {
                let base = Caller::from_process().base_of_venv(venv, &writable);
                let new: Vec<_> = base
                    .into_iter()
                    .filter(|path| !implicit_reads.contains(path))
                    .collect();
                implicit_reads.extend(new);
            }
        }
        let (overlays, env) = survey.overlays(&implicit_reads)?;
        let repository = survey.repository().map(Path::to_owned);
        Ok(Self {
            overlays,
            implicit_reads,
            repository,
            env,
        })
    }

    pub fn added_to<'a>(&'a self, spec: SandboxSpec<'a>) -> SandboxSpec<'a> {
        SandboxSpec {
            implicit_reads: &self.implicit_reads,
            repository: self.repository.as_deref(),
            overlays: Some(&self.overlays),
            ..spec
        }
    }

    /// Adds what is hidden and protected to the box's report and environment.
    fn report(self, verified: &mut Verified) -> Confinement {
        let read_only = std::mem::take(&mut verified.read_only);
        let Verified {
            enforcement,
            layout,
            handle,
            ..
        } = verified;
        let text = |paths: &[PathBuf]| {
            paths
                .iter()
                .map(|path| path.to_string_lossy().into_owned())
                .collect()
        };
        enforcement.grants.hidden = text(&self.overlays.hidden);
        enforcement.grants.protected = text(&self.overlays.protected);
        layout.env.extend(self.env);
        let is_unmounted = |path: &&PathBuf| !read_only.contains(path) && !path.is_symlink();
        let unmounted: Vec<_> = self
            .overlays
            .protected
            .iter()
            .filter(is_unmounted)
            .collect();
        if let Some(first) = unmounted.first() {
            enforcement.caveats.push(format!(
                "protected paths such as {} can change during a run, and are put back when it ends",
                quoted(&first.to_string_lossy())
            ));
        }
        // Python would otherwise add compiled modules to the venv, and each run would have some set aside.
        if unmounted
            .iter()
            .any(|path| path.join("bin/python").exists())
        {
            layout
                .env
                .push(("PYTHONDONTWRITEBYTECODE".into(), "1".into()));
        }
        let own_generations = capabilities_of(enforcement.backend).own_generations;
        let grants = &enforcement.grants;
        Confinement {
            read_only,
            visible: grants
                .read
                .iter()
                .chain(&grants.write)
                .map(PathBuf::from)
                .collect(),
            processes: handle
                .process_id()
                .map(|top| ProcessTree::new(top, own_generations)),
        }
    }
}
