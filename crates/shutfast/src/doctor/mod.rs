//! `shutfast doctor`: what this host can prove, found by running a sandbox.

mod host;

use std::collections::BTreeMap;

use serde::Serialize;
use shutfast_backends::{ENGINES, reach_engine};
use shutfast_engine::{Engine, Judged, Request, Streams, Submission, Work};
use shutfast_gate::Gate;
use shutfast_policy::text::visible;
use shutfast_policy::{Backend, Cpus, Enforcement, Guarantee, Language, Policy, Refusal, Strength};

use self::host::Host;
use crate::{output, report};

#[derive(Serialize)]
struct Findings {
    /// What `--backend auto` would choose.
    auto: Option<Backend>,
    host: Host,
    backends: Vec<Trial>,
    engines: Vec<EngineState>,
    /// The program that runs each language, where one is installed.
    languages: BTreeMap<Language, Option<String>>,
}

#[derive(Serialize)]
struct EngineState {
    name: Backend,
    reachable: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<Refusal>,
}

#[derive(Serialize)]
struct Trial {
    name: Backend,
    usable: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    enforcement: Option<Enforcement>,
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<Refusal>,
    gaps: Vec<Gap>,
}

#[derive(PartialEq, Serialize)]
struct Gap {
    what: String,
    fix: String,
}

impl Gap {
    fn new(what: impl Into<String>, fix: impl Into<String>) -> Self {
        Self {
            what: what.into(),
            fix: fix.into(),
        }
    }
}

/// With an image, it is the container engines that are tried.
pub fn doctor(json: bool, image: Option<String>) -> Result<u8, Refusal> {
    let (engine, host) = (Engine::new(false, Vec::new()), Host::inspect());
    let names = if image.is_some() {
        &ENGINES[..]
    } else {
        &[Backend::Native, Backend::Landlock]
    };
    let backends: Vec<_> = names
        .iter()
        .map(|name| try_backend(&engine, *name, image.clone(), &host))
        .collect();
    let program = |language| {
        engine
            .program_for(language)
            .map_or(None, |path| Some(path.display().to_string()))
    };
    let findings = Findings {
        auto: backends
            .iter()
            .find(|trial| trial.usable)
            .map(|trial| trial.name),
        host,
        backends,
        engines: ENGINES
            .map(|name| (name, reach_engine(name).err()))
            .map(|(name, error)| EngineState {
                name,
                reachable: error.is_none(),
                error,
            })
            .into(),
        // An image brings its own.
        languages: Language::ALL
            .iter()
            .filter(|_| image.is_none())
            .map(|language| (*language, program(*language)))
            .collect(),
    };
    if json {
        output::print_json(&findings)?;
    } else {
        output::print(visible(&describe(&findings)).as_bytes())?;
    }
    Ok(u8::from(findings.auto.is_none()))
}

fn try_policy(engine: &Engine, policy: &Policy) -> Result<Enforcement, Refusal> {
    let work = Submission::Work(Work::Command(vec!["true".into()]));
    let request = Request {
        work,
        env: Vec::new(),
        streams: Streams::Merged,
        folder: None,
    };
    let admitted = Judged::new(&Gate::new(&policy.gate)?, request)?.admit(|_| Ok(()))?;
    let result = engine.run_once(policy, admitted)?.result()?;
    if result.exit_code != 0 {
        let cause = format!(
            "`true` failed in the sandbox: {}{}",
            result.stdout,
            result.notes.join("; ")
        );
        return Err(Refusal::unavailable(cause, "install coreutils under /usr"));
    }
    Ok(result.enforcement)
}

fn try_backend(engine: &Engine, name: Backend, image: Option<String>, host: &Host) -> Trial {
    let mut policy = Policy {
        backend: name,
        image,
        ..Policy::default()
    };
    let mut enforcement = match try_policy(engine, &policy) {
        Ok(enforcement) => enforcement,
        Err(error) => {
            let mut gaps = match name {
                Backend::Native
                    if host.namespace_gaps().is_empty()
                        && error.cause().contains("(os error 28)") =>
                {
                    let what = "user namespaces are used up, or an enclosing sandbox has switched them off";
                    vec![Gap::new(
                        what,
                        "run shutfast outside that sandbox, or raise user.max_user_namespaces",
                    )]
                }
                Backend::Native => host.namespace_gaps(),
                _ if error.cause().starts_with("Landlock is") => {
                    vec![Gap::new(error.cause(), host.landlock_fix())]
                }
                _ => Vec::new(),
            };
            if gaps.is_empty() {
                let elsewhere = "run shutfast on Linux 5.19 or later, outside any other sandbox";
                let fix = if error.remedy.contains("shutfast doctor") {
                    elsewhere
                } else {
                    &error.remedy
                };
                gaps.push(Gap::new(error.cause(), fix));
            }
            return Trial {
                name,
                usable: false,
                enforcement: None,
                error: Some(error),
                gaps,
            };
        }
    };
    let mut gaps = Vec::new();
    if policy.image.is_some() {
        return Trial {
            name,
            usable: true,
            enforcement: Some(enforcement),
            error: None,
            gaps,
        };
    }
    let held = |guarantee| &enforcement.guarantees[&guarantee];
    if !held(Guarantee::Filesystem)
        .by
        .iter()
        .any(|by| by == "landlock")
    {
        gaps.push(Gap::new(
            "Landlock is off, so files have one wall, not two",
            host.landlock_fix(),
        ));
    } else if name == Backend::Native
        && !held(Guarantee::Network)
            .by
            .iter()
            .any(|by| by == "landlock")
    {
        let what = "this kernel's Landlock cannot deny a Unix socket that lies in a granted folder";
        gaps.push(Gap::new(
            what,
            "keep sockets out of granted folders, or use a kernel with Landlock ABI 9",
        ));
    }
    if held(Guarantee::Memory).strength == Strength::Supervised {
        gaps.push(Gap::new(
            "with no delegated cgroup, memory is measured and can overshoot briefly",
            host.cgroup_fix("memory"),
        ));
    }
    policy.limits.cpus = Some(Cpus(500));
    let cpu = try_policy(engine, &policy).or_else(|_| {
        gaps.push(Gap::new(
            "with no delegated cpu cgroup, --cpus is rounded down and must be 1 or more",
            host.cgroup_fix("cpu"),
        ));
        policy.limits.cpus = Some(Cpus(1000));
        try_policy(engine, &policy)
    });
    match cpu {
        Ok(limited) => drop(
            enforcement
                .guarantees
                .insert(Guarantee::Cpu, limited.guarantees[&Guarantee::Cpu].clone()),
        ),
        Err(refusal) => gaps.push(Gap::new(
            format!("--cpus: {}", refusal.message),
            refusal.remedy,
        )),
    }
    Trial {
        name,
        usable: true,
        enforcement: Some(enforcement),
        error: None,
        gaps,
    }
}

fn describe(findings: &Findings) -> String {
    let mut text = format!("{}\n\n", findings.host);
    let mut told = Vec::new();
    for trial in &findings.backends {
        text.extend(
            trial
                .enforcement
                .iter()
                .map(|enforcement| report::table(enforcement) + "\n"),
        );
        text.extend(
            trial
                .error
                .iter()
                .map(|error| format!("{} back end, unusable\n  {}\n", trial.name, error.message)),
        );
        text.extend(
            trial
                .gaps
                .iter()
                .filter(|gap| !told.contains(gap))
                .map(|gap| format!("\n  gap: {}\n  fix: {}\n", gap.what, gap.fix)),
        );
        told.extend(&trial.gaps);
        text += "\n";
    }
    text += "container engines, which `doctor --image REF` tries\n";
    for EngineState { name, error, .. } in &findings.engines {
        text += &format!(
            "  {name:<11} {}\n",
            error.as_ref().map_or("answers", Refusal::cause)
        );
    }
    if !findings.languages.is_empty() {
        text += "\nlanguages\n";
    }
    for (language, program) in &findings.languages {
        text += &format!(
            "  {language:<11} {}\n",
            program.as_deref().unwrap_or("not installed")
        );
    }
    text + &match findings.auto {
        Some(backend) => format!("\nReady: `shutfast run` will use the {backend} back end.\n"),
        None => "\nNot ready: `shutfast run` will refuse to run anything.\n".into(),
    }
}
