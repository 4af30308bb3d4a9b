//! `shutfast doctor`: what this host can prove, found by running a sandbox.

mod host;

use std::collections::BTreeMap;

use serde::Serialize;
use shutfast_api::text::visible;
use shutfast_api::{BackendName, Cause, Cpus, Enforcement, Error, Guarantee, Language, Strength};
use shutfast_backends::{Root, auto_order, reach_engine};
use shutfast_gate::Gate;
use shutfast_policy::Policy;
use shutfast_runtime::{Engine, Judged, Request, Streams, Submission, Work};

use self::host::Host;
use crate::{output, report};

#[derive(Serialize)]
struct Findings {
    /// What `--backend auto` would choose.
    auto: Option<BackendName>,
    host: Host,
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

#[derive(Serialize)]
struct Trial {
    name: BackendName,
    usable: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    enforcement: Option<Enforcement>,
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<Error>,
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
pub fn doctor(json: bool, image: Option<String>) -> Result<u8, Error> {
    let (engine, host) = (Engine::new(false, Vec::new()), Host::inspect());
    let names = auto_order(image.as_deref().map_or(Root::Host, Root::Image));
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
        engines: auto_order(Root::Image(""))
            .iter()
            .map(|name| (*name, reach_engine(*name).err()))
            .map(|(name, error)| EngineState {
                name,
                reachable: error.is_none(),
                error,
            })
            .collect(),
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

fn try_policy(engine: &Engine, policy: &Policy) -> Result<Enforcement, Error> {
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
        return Err(Error::unavailable(cause, "install coreutils under /usr"));
    }
    Ok(result.enforcement)
}

fn try_backend(engine: &Engine, name: BackendName, image: Option<String>, host: &Host) -> Trial {
    let mut policy = Policy {
        backend: name,
        image,
        ..Policy::default()
    };
    let mut enforcement = match try_policy(engine, &policy) {
        Ok(enforcement) => enforcement,
        Err(error) => {
            let mut gaps = match name {
                BackendName::Native
                    if host.namespace_gaps().is_empty()
                        && error.cause == Cause::NamespacesUsedUp =>
                {
                    let what = "user namespaces are used up, or an enclosing sandbox has switched them off";
                    vec![Gap::new(
                        what,
                        "run shutfast outside that sandbox, or raise user.max_user_namespaces",
                    )]
                }
                BackendName::Native => host.namespace_gaps(),
                _ if error.cause == Cause::LandlockMissing => {
                    vec![Gap::new(error.reason(), host.landlock_fix())]
                }
                _ => Vec::new(),
            };
            if gaps.is_empty() {
                let elsewhere = "run shutfast on Linux 5.19 or later, outside any other sandbox";
                let fix = if matches!(error.cause, Cause::HostUnsuitable | Cause::NamespacesUsedUp)
                {
                    elsewhere
                } else {
                    &error.remedy
                };
                gaps.push(Gap::new(error.reason(), fix));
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
    } else if name == BackendName::Native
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
            error.as_ref().map_or("answers", Error::reason)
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
