//! Ties a sandbox to the protection of its granted folders.

use std::path::{Path, PathBuf};

use shutfast_backends::{Additions, Backends, Preload, Proven, Template};
use shutfast_policy::text::quoted;
use shutfast_policy::{Backend, Overlays, Policy, Refusal};
use shutfast_protect::{Confinement, Guard, ProcessTree, Survey};

use crate::toolchain::Caller;

/// What a sandbox gets beyond its policy because of what its grants hold.
struct Extras {
    overlays: Overlays,
    /// The operator's interpreters, and the bases of the project's venvs.
    implicit_reads: Vec<PathBuf>,
    repository: Option<PathBuf>,
    env: Vec<(String, String)>,
}

/// Opens a box with the secrets in its grants hidden. It has a guard if it has any host path.
pub(crate) fn open(
    backends: &Backends,
    policy: &Policy,
    additions: Additions,
    meanwhile: impl FnOnce(),
) -> Result<(Proven, Option<Guard>), Refusal> {
    let Some(mut survey) = Survey::take(policy, additions.private)? else {
        let (proven, _) = backends.open(policy, additions, meanwhile)?;
        return Ok((proven, None));
    };
    let extras = Extras::of(&mut survey, policy, additions.implicit_reads)?;
    let mut watchdog = Ok(());
    let (mut proven, read_only) = backends.open(policy, extras.added_to(additions), || {
        meanwhile();
        watchdog = survey.start_watchdog();
    })?;
    watchdog?;
    let confinement = extras.report(&mut proven, read_only);
    Ok((proven, Some(Guard::new(survey, confinement))))
}

/// The template sees no writable folder, and none of the secrets in the others.
pub(crate) fn start_template(
    backends: &Backends,
    policy: &Policy,
    additions: Additions,
    preload: Preload,
) -> Result<Template, Refusal> {
    let policy = Policy {
        workspace: None,
        write: Vec::new(),
        ..policy.clone()
    };
    let Some(mut survey) = Survey::take(&policy, additions.private)? else {
        return backends.start_template(&policy, additions, preload);
    };
    let extras = Extras::of(&mut survey, &policy, additions.implicit_reads)?;
    backends.start_template(&policy, extras.added_to(additions), preload)
}

impl Extras {
    fn of(
        survey: &mut Survey,
        policy: &Policy,
        implicit_reads: &[PathBuf],
    ) -> Result<Self, Refusal> {
        let mut implicit_reads = implicit_reads.to_vec();
        // An image has its own interpreters.
        if !policy.has_own_system() {
            let writable: Vec<_> = policy
                .workspace
                .iter()
                .chain(&policy.write)
                .cloned()
                .collect();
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

    fn added_to<'a>(&'a self, additions: Additions<'a>) -> Additions<'a> {
        Additions {
            implicit_reads: &self.implicit_reads,
            repository: self.repository.as_deref(),
            overlays: Some(&self.overlays),
            ..additions
        }
    }

    /// Adds what is hidden and protected to the box's report and environment.
    fn report(self, proven: &mut Proven, read_only: Vec<PathBuf>) -> Confinement {
        let Proven {
            enforcement,
            layout,
            keeper,
            ..
        } = proven;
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
        // Above the workloads are the guest and, under `landlock`, its tracer.
        let own_generations = match enforcement.backend {
            Backend::Native => Some(1),
            Backend::Landlock => Some(2),
            _ => None,
        };
        let grants = &enforcement.grants;
        Confinement {
            read_only,
            visible: grants
                .read
                .iter()
                .chain(&grants.write)
                .map(PathBuf::from)
                .collect(),
            processes: keeper
                .process_id()
                .map(|top| ProcessTree::new(top, own_generations)),
        }
    }
}
