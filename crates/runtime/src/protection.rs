//! Ties an instance to the protection of its granted folders.

use std::path::{Path, PathBuf};

use shutfast_api::Error;
use shutfast_api::text::quoted;
use shutfast_backends::{
    Backends, Preload, SandboxSpec, Template, Verified, Workspace, capabilities_for,
    capabilities_of,
};
use shutfast_policy::{Overlays, Policy};
use shutfast_protect::{Confinement, Guard, ProcessTree, Survey};
use shutfast_toolchain::HostEnvironment;

/// What an instance gets beyond its policy because of what its grants hold.
pub struct GrantExtras {
    overlays: Overlays,
    /// The operator's interpreters, and the bases of the project's venvs.
    implicit_reads: Vec<PathBuf>,
    repository: Option<PathBuf>,
    env: Vec<(String, String)>,
}

/// The protection of an instance's granted folders, from before the instance is built until it is verified.
pub struct Protection {
    pub survey: Survey,
    pub extras: GrantExtras,
}

/// What the protection adds to an instance's report.
pub struct ReportedPaths {
    pub hidden: Vec<String>,
    pub protected: Vec<String>,
    /// Present if some protected path is put back after a run, because no mount holds it.
    pub caveat: Option<String>,
}

impl Protection {
    /// `None` if the instance is given no host path.
    /// `copies` are the folders that are granted as copies, each with its copy.
    pub fn plan(
        spec: &SandboxSpec,
        copies: Vec<(PathBuf, PathBuf)>,
    ) -> Result<Option<Self>, Error> {
        let Some(mut survey) = Survey::take(spec.policy, spec.private)? else {
            return Ok(None);
        };
        if let Some(layers) = spec.workspace.under_review() {
            survey.set_layered(&layers.lower[0], &layers.upper.files());
        } else if spec.policy.review && spec.is_trial {
            // A trial is given the folders themselves, and must make nothing in them.
            survey.set_layered(Path::new("/"), Path::new("/"));
        }
        let mut extras = GrantExtras::of(&mut survey, spec.policy, spec.implicit_reads)?;
        extras.overlays.copies = copies;
        Ok(Some(Self { survey, extras }))
    }

    /// Adds to the workload's environment. Returns what guards the folders from now on, and what to report.
    pub fn apply(self, verified: &mut Verified) -> (Guard, ReportedPaths) {
        let overlays = self.extras.overlays;
        let read_only = std::mem::take(&mut verified.read_only);
        let is_unmounted = |path: &&PathBuf| !read_only.contains(path) && !path.is_symlink();
        let unmounted: Vec<_> = overlays.protected.iter().filter(is_unmounted).collect();

        let env = &mut verified.layout.env;
        env.extend(self.extras.env);
        // Python would otherwise add compiled modules to the venv, and each run would have some set aside.
        if unmounted
            .iter()
            .any(|path| path.join("bin/python").exists())
        {
            env.push(("PYTHONDONTWRITEBYTECODE".into(), "1".into()));
        }

        let paths = ReportedPaths {
            hidden: texts(&overlays.hidden),
            protected: texts(&overlays.protected),
            caveat: unmounted.first().map(|first| {
                format!(
                    "protected paths such as {} can change during a run, and are put back when it ends",
                    quoted(&first.to_string_lossy())
                )
            }),
        };
        let own_generations = capabilities_of(verified.enforcement.backend).own_generations;
        let grants = &verified.enforcement.grants;
        let granted = grants.read.iter().chain(&grants.write);
        let top_process = verified.handle.process_id();
        let confinement = Confinement {
            read_only,
            visible: granted.map(PathBuf::from).collect(),
            processes: top_process.map(|top| ProcessTree::new(top, own_generations)),
        };
        (Guard::new(self.survey, confinement), paths)
    }
}

/// Starts a Python template that sees no writable folder, and none of the secrets in the others.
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
    let extras = GrantExtras::of(&mut survey, &policy, spec.implicit_reads)?;
    backends.start_template(extras.added_to(spec), preload)
}

impl GrantExtras {
    fn of(survey: &mut Survey, policy: &Policy, implicit_reads: &[PathBuf]) -> Result<Self, Error> {
        let mut implicit_reads = implicit_reads.to_vec();
        // An image has its own interpreters.
        if capabilities_for(policy).uses_host_programs() {
            let writable: Vec<_> = policy.writable_paths();
            for venv in survey.venvs() {
                let base = HostEnvironment::from_process().base_of_venv(venv, &writable);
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
}

fn texts(paths: &[PathBuf]) -> Vec<String> {
    let texts = paths.iter().map(|path| path.to_string_lossy().into_owned());
    texts.collect()
}
