//! Finds out whether layers can be mounted, by building a sandbox that has some.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use shutfast_api::{BackendName, Error};
use shutfast_launcher::error::SetupContext;
use shutfast_layers::{LayerStack, UpperLayer};
use shutfast_meter::tree;
use shutfast_policy::Policy;

use crate::layered;
use crate::spec::SandboxSpec;

/// A failure may have come from a passing shortage, so it is remembered only for this long.
const RETRY_INTERVAL: Duration = Duration::from_secs(60);
const MAX_REMEMBERED: usize = 256;

struct TrialResult {
    answer: Result<(), String>,
    made: Instant,
}

/// By the lower and the upper folder.
#[derive(Default)]
pub(crate) struct OverlayTrials(Mutex<HashMap<(PathBuf, PathBuf), TrialResult>>);

impl OverlayTrials {
    pub fn ask(
        &self,
        policy: &Policy,
        lower: &Path,
        upper: &Path,
        build: impl Fn(SandboxSpec) -> Result<(), Error>,
    ) -> Result<(), String> {
        let key = (lower.to_owned(), upper.to_owned());
        if let Some(known) = self.0.lock().get(&key)
            && (known.answer.is_ok() || known.made.elapsed() < RETRY_INTERVAL)
        {
            return known.answer.clone();
        }
        let answer = try_once(policy, lower, upper, build);
        let answer = answer.map_err(|error| error.reason().to_string());
        let mut known = self.0.lock();
        if known.len() >= MAX_REMEMBERED {
            known.clear();
        }
        let result = TrialResult {
            answer: answer.clone(),
            made: Instant::now(),
        };
        known.insert(key, result);
        answer
    }
}

fn try_once(
    policy: &Policy,
    lower: &Path,
    upper: &Path,
    build: impl Fn(SandboxSpec) -> Result<(), Error>,
) -> Result<(), Error> {
    layered::check_lower(lower)?;
    let folder = tempfile::Builder::new().prefix(".trial-").tempdir_in(upper);
    let folder = folder.context("make a folder for the upper layer")?.keep();
    let mut layers = LayerStack {
        lower: vec![lower.to_owned()],
        upper: UpperLayer(folder.join("layer")),
    };
    let mut made = Ok(());
    // Layers that are kept side by side have the same folder for both.
    if lower == upper {
        layers.lower[0] = folder.join("lower");
        made = std::fs::create_dir(&layers.lower[0]).context("make a lower layer");
    }
    let policy = Policy {
        backend: BackendName::Native,
        waive: policy.waive.clone(),
        limits: policy.limits,
        ..Policy::default()
    };
    let spec = SandboxSpec {
        volatile_layers: true,
        ..SandboxSpec::new(&policy).layered_in(&layers)
    };
    let built = made.and_then(|()| build(spec));
    tree::remove_tree(&folder).context("remove the trial's layer")?;
    built
}
