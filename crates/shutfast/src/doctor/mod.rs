//! `shutfast doctor`: what this host can verify, found by running a sandbox.

mod apparmor;
mod fix;
mod host;
mod limitations;
mod trial;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde::Serialize;
use shutfast_api::decoding::read_text;
use shutfast_api::text::visible;
use shutfast_api::{BackendName, Error, Language};
use shutfast_backends::{ENGINES, Root, auto_order, reach_engine};
use shutfast_policy::Policy;
use shutfast_runtime::{HostEnvironment, LocalRunner};

pub use self::fix::fix;
use self::host::{Gap, HostFacts};
use self::trial::{Trial, try_backend, try_roots_files};
use crate::image::{choose_backend, pull_if_missing};
use crate::{output, report};

const MAX_WRAPPER_BYTES: usize = 16 << 10;

#[derive(Serialize)]
struct Diagnosis {
    /// What `--backend auto` would choose.
    auto: Option<BackendName>,
    /// What a user could try here that will not work, under that back end.
    limitations: Vec<Gap>,
    host: HostFacts,
    backends: Vec<Trial>,
    /// Whether `native` can mount layers, for reviews and snapshots.
    overlays: LayerSupport,
    /// Whether it can run an image.
    images: LayerSupport,
    engines: Vec<EngineState>,
    /// The program that runs each language, where one is installed.
    languages: BTreeMap<Language, Option<String>>,
}

#[derive(Serialize)]
struct EngineState {
    name: BackendName,
    /// `None` if the engine is installed, but was not asked.
    reachable: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<Error>,
}

#[derive(Serialize)]
struct LayerSupport {
    usable: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    reason: Option<String>,
}

/// With an image, it is the back ends that `auto` would take for it that are tried.
pub fn doctor(json: bool, image: Option<String>) -> Result<u8, Error> {
    let runner = LocalRunner::new(false, Vec::new());
    let host = HostFacts::inspect();
    let mut policy = Policy {
        image: image.clone(),
        ..Policy::default()
    };
    choose_backend(runner.backends(), &mut policy)?;
    pull_if_missing(runner.backends(), &policy)?;
    let names = match policy.backend {
        BackendName::Native => &[BackendName::Native],
        _ => auto_order(Root::of(&policy)),
    };
    let backends: Vec<_> = names
        .iter()
        .map(|name| try_backend(&runner, *name, image.clone(), &host))
        .collect();
    let first_usable = backends.iter().find(|trial| trial.usable);
    let mut limitations = Vec::new();
    if let Some(trial) = first_usable {
        if image.is_none() {
            limitations = try_roots_files(&runner);
        }
        limitations.extend_from_slice(&trial.limitations);
    }
    let [overlays, images] = runner.backends().try_layers().map(|tried| LayerSupport {
        usable: tried.is_ok(),
        reason: tried.err(),
    });
    let diagnosis = Diagnosis {
        auto: first_usable.map(|trial| trial.name),
        limitations,
        host,
        backends,
        overlays,
        images,
        engines: ENGINES
            .iter()
            .map(|name| engine_state(*name, image.is_some()))
            .collect(),
        languages: match image {
            // An image brings its own languages.
            Some(_) => BTreeMap::new(),
            None => find_languages(&runner),
        },
    };
    if json {
        output::print_json(&diagnosis)?;
    } else {
        output::print(visible(&describe(&diagnosis)).as_bytes())?;
    }
    Ok(u8::from(diagnosis.auto.is_none()))
}

/// Only `--image` runs an engine that has no daemon. Any command makes its folders, and Podman's leaves a process.
fn engine_state(name: BackendName, may_start: bool) -> EngineState {
    let program = HostEnvironment::from_process().locate(name.name().as_ref());
    let only_asks_a_daemon =
        |program: PathBuf| name == BackendName::Docker && is_dockers_own(&program);
    if !may_start && !program.is_none_or(only_asks_a_daemon) {
        return EngineState {
            name,
            reachable: None,
            error: None,
        };
    }
    let error = reach_engine(name).err();
    EngineState {
        name,
        reachable: Some(error.is_none()),
        error,
    }
}

/// A `docker` may be a link to another engine, or a script that starts one.
fn is_dockers_own(program: &Path) -> bool {
    // A program that is too large to read, or is not text, is no such script.
    let script = read_text(program, MAX_WRAPPER_BYTES).unwrap_or_default();
    let real = program.canonicalize().unwrap_or_default();
    let is_other = |name: &&str| script.contains(name) || real.ends_with(name);
    !["podman", "nerdctl"].iter().any(is_other)
}

fn find_languages(runner: &LocalRunner) -> BTreeMap<Language, Option<String>> {
    let mut programs = BTreeMap::new();
    for language in Language::ALL {
        // A language that cannot be found is shown as not installed.
        let program = runner.program_for(*language).ok();
        programs.insert(*language, program.map(|path| path.display().to_string()));
    }
    programs
}

fn describe(diagnosis: &Diagnosis) -> String {
    let mut text = format!("{}\n\n", diagnosis.host);
    let mut told = Vec::new();
    for trial in &diagnosis.backends {
        if let Some(enforcement) = &trial.enforcement {
            text += &format!("{}\n", report::table(enforcement));
        }
        if let Some(error) = &trial.error {
            text += &format!("{} back end, unusable\n  {}\n", trial.name, error.message);
        }
        for gap in trial.gaps.iter().filter(|gap| !told.contains(gap)) {
            text += &format!("\n  gap: {}\n  fix: {}\n", gap.what, gap.fix);
        }
        told.extend(&trial.gaps);
        text += "\n";
    }
    text += "layers, under native\n";
    for (name, support) in [
        ("overlays", &diagnosis.overlays),
        ("images", &diagnosis.images),
    ] {
        let state = support.reason.as_deref().unwrap_or("work");
        text += &format!("  {name:<11} {state}\n");
    }
    text += "\ncontainer engines, which `doctor --image REF` tries\n";
    for engine in &diagnosis.engines {
        let state = match (&engine.error, engine.reachable) {
            (Some(error), _) => error.reason(),
            (None, Some(_)) => "answers",
            (None, None) => "installed",
        };
        text += &format!("  {:<11} {state}\n", engine.name);
    }
    if !diagnosis.languages.is_empty() {
        text += "\nlanguages\n";
    }
    for (language, program) in &diagnosis.languages {
        text += &format!(
            "  {language:<11} {}\n",
            program.as_deref().unwrap_or("not installed")
        );
    }
    if !diagnosis.limitations.is_empty() {
        text += "\nwhat will not work here\n";
    }
    for group in diagnosis
        .limitations
        .chunk_by(|one, next| one.fix == next.fix)
    {
        for limitation in group {
            text += &format!("  - {}\n", limitation.what);
        }
        let label = if group.len() > 1 {
            "fix for these"
        } else {
            "fix"
        };
        text += &format!("    {label}: {}\n", group[0].fix);
    }
    text + &match diagnosis.auto {
        Some(backend) => format!("\nReady: `shutfast run` will use the {backend} back end.\n"),
        None => "\nNot ready: `shutfast run` will refuse to run anything.\n".into(),
    }
}
