//! Tries one back end by running `true` in it, and explains what it lacks.

use std::ffi::OsString;

use serde::Serialize;
use shutfast_api::{
    BackendName, Cause, Code, Cpus, Enforcement, Error, Guarantee, Language, Mechanism, RunResult,
    Strength,
};
use shutfast_backends::capabilities_of;
use shutfast_gate::Gate;
use shutfast_policy::Policy;
use shutfast_runtime::{
    Judged, LocalRunner, ProcessOptions, RunControl, RunData, Streams, Submission, Work,
    WorkRequest,
};

use super::host::{Gap, HostFacts};
use super::limitations;

#[derive(Serialize)]
pub struct Trial {
    pub name: BackendName,
    pub usable: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub enforcement: Option<Enforcement>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<Error>,
    pub gaps: Vec<Gap>,
    /// What a user could try under this back end that will not work.
    pub limitations: Vec<Gap>,
}

pub fn try_backend(
    runner: &LocalRunner,
    name: BackendName,
    image: Option<String>,
    host: &HostFacts,
) -> Trial {
    let policy = Policy {
        backend: name,
        image,
        ..Policy::default()
    };
    let mut enforcement = match try_policy(runner, &policy) {
        Ok(enforcement) => enforcement,
        Err(error) => {
            return Trial {
                name,
                usable: false,
                enforcement: None,
                gaps: explain_failure(name, &error, host),
                limitations: Vec::new(),
                error: Some(error),
            };
        }
    };
    let mut gaps = Vec::new();
    let mut limitations = limitations::of(&enforcement);
    if policy.image.is_none() {
        gaps = weaknesses(&enforcement, host);
        let limited = try_cpu_limit(runner, policy, host, &mut gaps);
        let held = limited.map(|limited| limited.guarantees[&Guarantee::Cpu].clone());
        limitations.extend(limitations::of_cpu_limit(held.as_ref()));
        if let Some(held) = held {
            enforcement.guarantees.insert(Guarantee::Cpu, held);
        }
    }
    Trial {
        name,
        usable: true,
        enforcement: Some(enforcement),
        error: None,
        gaps,
        limitations,
    }
}

/// Tries root's own Python and current folder, which may be closed to any user that code could run as.
pub fn try_roots_files(runner: &LocalRunner) -> Vec<Gap> {
    let mut refused = Vec::new();
    if !rustix::process::geteuid().is_root() {
        return refused;
    }
    let mut attempt = |what: String, policy: &Policy, command| {
        // Any other error, such as that `/` cannot be a workspace, would be the same on every host.
        if let Err(error) = try_command(runner, policy, command)
            && error.code == Code::IsolationUnavailable
        {
            refused.push(Gap::new(what, error.remedy));
        }
    };
    if let Ok(python) = runner.program_for(Language::Python) {
        let what = format!("running your Python, {}", python.display());
        attempt(what, &Policy::default(), vec![python.into(), "-V".into()]);
    }
    if let Ok(folder) = std::env::current_dir() {
        let what = format!("using this folder, {}, as a workspace", folder.display());
        let policy = Policy {
            workspace: Some(folder),
            ..Policy::default()
        };
        attempt(what, &policy, vec!["true".into()]);
    }
    refused
}

fn try_command(
    runner: &LocalRunner,
    policy: &Policy,
    command: Vec<OsString>,
) -> Result<RunResult, Error> {
    let request = WorkRequest {
        submission: Submission::Work(Work::Command(command)),
        options: ProcessOptions::new(Streams::Merged),
    };
    let admitted = Judged::new(&Gate::new(&policy.gate)?, None, request)?.admit(|_| Ok(()))?;
    let control = RunControl::default();
    let no_ports = shutfast_runtime::HostListeners::default();
    runner.run_once(
        policy,
        admitted,
        RunData::default(),
        no_ports,
        &control,
        &mut (),
    )
}

fn try_policy(runner: &LocalRunner, policy: &Policy) -> Result<Enforcement, Error> {
    let result = try_command(runner, policy, vec!["true".into()])?;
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

/// Why a back end is unusable: what the host shows, or else what the error says.
fn explain_failure(name: BackendName, error: &Error, host: &HostFacts) -> Vec<Gap> {
    let makes_namespaces = capabilities_of(name).makes_namespaces;
    if makes_namespaces {
        let gaps = host.namespace_gaps();
        if !gaps.is_empty() {
            return gaps;
        }
    }
    let gap = match error.cause {
        Cause::NamespacesUsedUp if makes_namespaces => Gap::new(
            "user namespaces are used up, or an enclosing sandbox has switched them off",
            "run shutfast outside that sandbox, or raise user.max_user_namespaces",
        ),
        Cause::LandlockMissing => Gap::new(error.reason(), host.landlock_fix()),
        Cause::HostUnsuitable | Cause::NamespacesUsedUp => Gap::new(
            error.reason(),
            "run shutfast on Linux 5.19 or later, outside any other sandbox",
        ),
        _ => Gap::new(error.reason(), &error.remedy),
    };
    vec![gap]
}

/// Where a usable back end is weaker on this host than it could be.
fn weaknesses(enforcement: &Enforcement, host: &HostFacts) -> Vec<Gap> {
    let held = |guarantee| &enforcement.guarantees[&guarantee];
    let has_landlock = |guarantee| enforcement.is_held_by(guarantee, &Mechanism::Landlock);
    let has_network_namespace =
        enforcement.is_held_by(Guarantee::Network, &Mechanism::NetworkNamespace);
    let mut gaps = Vec::new();
    if !has_landlock(Guarantee::Filesystem) {
        gaps.push(Gap::new(
            "Landlock is off, so files have one wall, not two",
            host.landlock_fix(),
        ));
    } else if has_network_namespace && !has_landlock(Guarantee::Network) {
        gaps.push(Gap::new(
            "this kernel's Landlock cannot deny a Unix socket that lies in a granted folder",
            "keep sockets out of granted folders, or use a kernel with Landlock ABI 9",
        ));
    }
    if held(Guarantee::Memory).strength == Strength::Supervised {
        gaps.push(Gap::new(
            "with no delegated cgroup, memory is measured and can overshoot briefly",
            host.cgroup_fix("memory"),
        ));
    }
    gaps
}

/// Tries half a CPU, which needs a cgroup, and then a whole one. Each failure adds a gap.
fn try_cpu_limit(
    runner: &LocalRunner,
    mut policy: Policy,
    host: &HostFacts,
    gaps: &mut Vec<Gap>,
) -> Option<Enforcement> {
    policy.limits.cpus = Some(Cpus(500));
    if let Ok(enforcement) = try_policy(runner, &policy) {
        return Some(enforcement);
    }
    gaps.push(Gap::new(
        "with no delegated cpu cgroup, --cpus is rounded down and must be 1 or more",
        host.cgroup_fix("cpu"),
    ));
    policy.limits.cpus = Some(Cpus(1000));
    match try_policy(runner, &policy) {
        Ok(enforcement) => Some(enforcement),
        Err(error) => {
            gaps.push(Gap::new(format!("--cpus: {}", error.message), error.remedy));
            None
        }
    }
}
