//! Ties a sandbox to the protection of its granted folders.

use std::path::{Path, PathBuf};

use shutfast_backends::Proven;
use shutfast_policy::text::quoted;
use shutfast_policy::{Backend, Overlays, Policy, Refusal};
use shutfast_protect::{Confinement, Guard, ProcessTree, Survey};

use crate::toolchain::Caller;

/// What the grants bring to a sandbox that is about to be launched.
pub(crate) struct Protection {
    survey: Survey,
    pub overlays: Overlays,
    /// The operator's interpreters, and the bases of the project's venvs.
    pub implicit_reads: Vec<PathBuf>,
    env: Vec<(String, String)>,
}

impl Protection {
    /// `None` if the sandbox is given nothing of this host's.
    pub fn plan(
        policy: &Policy,
        implicit_reads: &[PathBuf],
        private: &[PathBuf],
    ) -> Result<Option<Self>, Refusal> {
        let Some(mut survey) = Survey::take(policy, private)? else { return Ok(None) };
        let mut implicit_reads = implicit_reads.to_vec();
        // An image has its own interpreters.
        if !policy.has_own_system() {
            let writable: Vec<_> = policy.workspace.iter().chain(&policy.write).cloned().collect();
            for venv in survey.venvs() {
                let base = Caller::from_process().base_of_venv(venv, &writable);
                let new: Vec<_> = base.into_iter().filter(|path| !implicit_reads.contains(path)).collect();
                implicit_reads.extend(new);
            }
        }
        let (overlays, env) = survey.overlays(&implicit_reads)?;
        Ok(Some(Self { survey, overlays, implicit_reads, env }))
    }

    pub fn repository(&self) -> Option<&Path> {
        self.survey.repository()
    }

    /// Adds what is hidden and protected to the box's report and environment.
    pub fn into_guard(self, proven: &mut Proven, read_only: Vec<PathBuf>) -> Guard {
        let Proven { enforcement, layout, keeper, .. } = proven;
        let text = |paths: &[PathBuf]| paths.iter().map(|path| path.to_string_lossy().into_owned()).collect();
        enforcement.grants.hidden = text(&self.overlays.hidden);
        enforcement.grants.protected = text(&self.overlays.protected);
        layout.env.extend(self.env);
        let is_unmounted = |path: &&PathBuf| !read_only.contains(path) && !path.is_symlink();
        let unmounted: Vec<_> = self.overlays.protected.iter().filter(is_unmounted).collect();
        if let Some(first) = unmounted.first() {
            enforcement.caveats.push(format!(
                "protected paths such as {} can change during a run, and are put back when it ends",
                quoted(&first.to_string_lossy())
            ));
        }
        // Python would otherwise add compiled modules to the venv, and each run would have some set aside.
        if unmounted.iter().any(|path| path.join("bin/python").exists()) {
            layout.env.push(("PYTHONDONTWRITEBYTECODE".into(), "1".into()));
        }
        // Above the workloads are the guest and, under `landlock`, its tracer.
        let own_generations = match enforcement.backend {
            Backend::Native => Some(1),
            Backend::Landlock => Some(2),
            _ => None,
        };
        let grants = &enforcement.grants;
        let confinement = Confinement {
            read_only,
            visible: grants.read.iter().chain(&grants.write).map(PathBuf::from).collect(),
            processes: keeper.process_id().map(|top| ProcessTree::new(top, own_generations)),
        };
        Guard::new(self.survey, confinement)
    }
}
