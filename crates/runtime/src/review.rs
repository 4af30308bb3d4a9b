//! Ties an instance to the review of its workspace.

use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use shutfast_api::{Changes, Error, RunResult, SetAside, policy_advice};
use shutfast_backends::{Backends, FolderOwner, LayerStack, SandboxSpec, Workspace};
use shutfast_changes::{ChangeSet, Review, counts, withheld_note};
use shutfast_policy::Policy;

/// The review of one instance. When that ends, the changes are kept if there are any.
pub struct InstanceReview {
    review: Review,
    /// What the instance is built with.
    policy: Policy,
    layers: Option<LayerStack>,
    /// What a user must know about this review.
    pub caveats: Vec<String>,
    outcome: OnceLock<Result<Changes, Error>>,
}

impl InstanceReview {
    pub fn open(backends: &Backends, spec: &SandboxSpec) -> Result<Self, Error> {
        let id = match spec.sandbox_id {
            Some(sandbox) => ChangeSet::id_for(sandbox),
            None => ChangeSet::id_for(&shutfast_store::new_id("run")?),
        };
        let review = Review::open(&id, spec, backends)?;
        let mut caveats = Vec::from_iter(review.copied().map(String::from));
        caveats.extend(review.unreviewed_note(spec.policy));
        let mut opened = Self {
            policy: spec.policy.clone(),
            layers: review.layers(),
            caveats,
            review,
            outcome: OnceLock::new(),
        };
        opened.policy = opened.review.policy_for(spec.policy)?;
        Ok(opened)
    }

    /// The spec of an instance that cannot write to the folder under review.
    pub fn added_to<'a>(&'a self, spec: SandboxSpec<'a>) -> SandboxSpec<'a> {
        let workspace = match &self.layers {
            Some(layers) => Workspace::Layered {
                layers,
                owner: FolderOwner::Operator,
            },
            None => SandboxSpec::new(&self.policy).workspace,
        };
        SandboxSpec {
            policy: &self.policy,
            workspace,
            ..spec
        }
    }

    pub fn copies(&self) -> Vec<(PathBuf, PathBuf)> {
        self.review.copies()
    }

    pub fn name_originals(&self, error: Error) -> Error {
        self.review.name_originals(error)
    }

    /// Takes out what was undone in a copy, which no user needs to look at, and returns a note on it.
    pub fn take_undone(&self, undone: &mut Vec<SetAside>) -> Option<String> {
        let mut names = Vec::new();
        undone.retain(|each| {
            let name = self.review.name_of_copy(Path::new(&each.path));
            names.extend(name.iter().map(|it| it.to_string_lossy().into_owned()));
            name.is_none()
        });
        withheld_note(&names)
    }

    /// Call once every process has ended.
    pub fn finish(&self) -> Result<Changes, Error> {
        self.outcome.get_or_init(|| self.review.finish()).clone()
    }

    /// Tells the caller of a run in a one-shot instance, which has ended, of its changes.
    pub fn report(&self, ran: Result<RunResult, Error>) -> Result<RunResult, Error> {
        let id = self.review.id();
        let look = policy_advice(format_args!("see them with `shutfast changes diff {id}`"));
        let kept = format!("the changes are kept, and not applied; {look}");
        let with_kept = |error: Error| Error {
            remedy: format!("{}; {kept}", error.remedy),
            ..error
        };
        let changes = self.finish().map_err(with_kept)?;
        let mut result = match ran {
            Err(error) if changes.id.is_some() => return Err(with_kept(error)),
            ran => ran?,
        };
        result.notes.extend(self.caveats.iter().cloned());
        result.notes.extend(withheld_note(&changes.withheld));
        if changes.id.is_some() {
            let apply = format!("then run `shutfast changes apply {id}`, or `discard`");
            let counts = counts(&changes);
            result.notes.push(format!("{counts}: {kept}, {apply}"));
        }
        result.changes = Some(changes);
        Ok(result)
    }
}

impl Drop for InstanceReview {
    fn drop(&mut self) {
        match self.finish() {
            Ok(Changes { id: None, .. }) => {}
            Ok(Changes { id: Some(id), .. }) => tracing::info!(id, "changes wait for review"),
            Err(error) => tracing::error!(id = self.review.id(), "{error}"),
        }
    }
}
