//! `shutfast doctor`: what this host can verify, found by running a sandbox.

mod host;
mod trial;

use std::collections::BTreeMap;

use serde::Serialize;
use shutfast_api::text::visible;
use shutfast_api::{BackendName, Error, Language};
use shutfast_backends::{Root, auto_order, reach_engine};
use shutfast_runtime::LocalRunner;

use self::host::HostFacts;
use self::trial::{Trial, try_backend};
use crate::{output, report};

#[derive(Serialize)]
struct Diagnosis {
    /// What `--backend auto` would choose.
    auto: Option<BackendName>,
    host: HostFacts,
    backends: Vec<Trial>,
    engines: Vec<EngineState>,
    /// The program that runs each language, where one is installed.
    languages: BTreeMap<Language, Option<String>>,
}

#[derive(Serialize)]
struct EngineState {
    name: BackendName,
    reachable: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<Error>,
}

/// With an image, it is the container engines that are tried.
pub fn doctor(json: bool, image: Option<String>) -> Result<u8, Error> {
    let runner = LocalRunner::new(false, Vec::new());
    let host = HostFacts::inspect();
    let names = auto_order(image.as_deref().map_or(Root::Host, Root::Image));
    let backends: Vec<_> = names
        .iter()
        .map(|name| try_backend(&runner, *name, image.clone(), &host))
        .collect();
    let first_usable = backends.iter().find(|trial| trial.usable);
    let engines = auto_order(Root::Image("")).iter();
    let diagnosis = Diagnosis {
        auto: first_usable.map(|trial| trial.name),
        host,
        backends,
        engines: engines.map(|name| engine_state(*name)).collect(),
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

fn engine_state(name: BackendName) -> EngineState {
    let error = reach_engine(name).err();
    EngineState {
        name,
        reachable: error.is_none(),
        error,
    }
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
    text += "container engines, which `doctor --image REF` tries\n";
    for EngineState { name, error, .. } in &diagnosis.engines {
        text += &format!(
            "  {name:<11} {}\n",
            error.as_ref().map_or("answers", Error::reason)
        );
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
    text + &match diagnosis.auto {
        Some(backend) => format!("\nReady: `shutfast run` will use the {backend} back end.\n"),
        None => "\nNot ready: `shutfast run` will refuse to run anything.\n".into(),
    }
}
