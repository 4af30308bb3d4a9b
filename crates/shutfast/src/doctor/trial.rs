//! Tries one back end by running `true` in it, and explains what it lacks.

use serde::Serialize;
use shutfast_api::{BackendName, Cause, Cpus, Enforcement, Error, Guarantee, Mechanism, Strength};
use shutfast_gate::Gate;
use shutfast_policy::Policy;
use shutfast_runtime::{
    Judged, LocalRunner, ProcessOptions, RunControl, RunData, Streams, Submission, Work,
    WorkRequest,
};

use super::host::{Gap, HostFacts};

#[derive(Serialize)]
pub struct Trial {
    pub name: BackendName,
    pub usable: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub enforcement: Option<Enforcement>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<Error>,
    pub gaps: Vec<Gap>,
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
                error: Some(error),
            };
        }
    };
    let mut gaps = Vec::new();
    if policy.image.is_none() {
        gaps = weaknesses(name, &enforcement, host);
        if let Some(limited) = try_cpu_limit(runner, policy, host, &mut gaps) {
            let held = limited.guarantees[&Guarantee::Cpu].clone();
            enforcement.guarantees.insert(Guarantee::Cpu, held);
        }
    }
    Trial {
        name,
        usable: true,
        enforcement: Some(enforcement),
        error: None,
        gaps,
    }
}

fn try_policy(runner: &LocalRunner, policy: &Policy) -> Result<Enforcement, Error> {
    let request = WorkRequest {
        submission: Submission::Work(Work::Command(vec!["true".into()])),
        options: ProcessOptions::new(Streams::Merged),
    };
    let admitted = Judged::new(&Gate::new(&policy.gate)?, None, request)?.admit(|_| Ok(()))?;
    let control = RunControl::default();
    let result = runner.run_once(policy, admitted, RunData::default(), &control, &mut ())?;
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
    let is_native = name == BackendName::Native;
    if is_native {
        let gaps = host.namespace_gaps();
        if !gaps.is_empty() {
            return gaps;
        }
    }
    let gap = match error.cause {
        Cause::NamespacesUsedUp if is_native => Gap::new(
            "user namespaces are used up, or an enclosing sandbox has switched them off",
            "run shutfast outside that sandbox, or raise user.max_user_namespaces",
        ),
        Cause::LandlockMissing if !is_native => Gap::new(error.reason(), host.landlock_fix()),
        Cause::HostUnsuitable | Cause::NamespacesUsedUp => Gap::new(
            error.reason(),
            "run shutfast on Linux 5.19 or later, outside any other sandbox",
        ),
        _ => Gap::new(error.reason(), &error.remedy),
    };
    vec![gap]
}

/// Where a usable back end is weaker on this host than it could be.
fn weaknesses(name: BackendName, enforcement: &Enforcement, host: &HostFacts) -> Vec<Gap> {
    let held = |guarantee| &enforcement.guarantees[&guarantee];
    let has_landlock = |guarantee| enforcement.is_held_by(guarantee, &Mechanism::Landlock);
    let mut gaps = Vec::new();
    if !has_landlock(Guarantee::Filesystem) {
        gaps.push(Gap::new(
            "Landlock is off, so files have one wall, not two",
            host.landlock_fix(),
        ));
    } else if name == BackendName::Native && !has_landlock(Guarantee::Network) {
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
