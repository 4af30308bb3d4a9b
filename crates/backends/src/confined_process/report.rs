//! Turns what was verified of an instance into its report.

use shutfast_api::{BackendName, Enforcement, Guarantee, Held, Mechanism, Strength};
use shutfast_launcher::ResolvedGrants;
use shutfast_launcher::cgroup::CgroupVersion;
use shutfast_policy::Policy;

use super::confinement::{LimitMechanism, VerifiedConfinement};
use crate::report::{MEASURED_DISK_CAVEAT, base_report};
use crate::verified::Layout;

/// The report lists no feature yet. `isolation` says how the back end holds the guarantees other than the
/// limits and the system-call allow-list.
pub(crate) fn report(
    backend: BackendName,
    policy: &Policy,
    grants: &ResolvedGrants,
    confinement: &VerifiedConfinement,
    layout: &Layout,
    isolation: fn(Guarantee, &VerifiedConfinement) -> Held,
) -> Enforcement {
    let held = |guarantee| match guarantee {
        Guarantee::Syscalls if confinement.allow_list => Held::by_kernel([Mechanism::Seccomp]),
        Guarantee::Disk => limit(confinement.disk),
        Guarantee::Memory => limit(confinement.memory),
        Guarantee::Pids => limit(confinement.pids),
        Guarantee::Cpu => limit(confinement.cpu),
        _ => isolation(guarantee, confinement),
    };
    let mut caveats = confinement.caveats.clone();
    caveats.extend_from_slice(&grants.caveats);
    if confinement.memory == Some(LimitMechanism::Supervisor) {
        caveats.push("memory is measured from outside: a workload can overshoot briefly".into());
    }
    if confinement.disk == Some(LimitMechanism::Supervisor) {
        caveats.push(MEASURED_DISK_CAVEAT.into());
    }
    if host_collects_crashes() {
        caveats.push("a crash's memory goes to the host's crash handler".into());
    }
    Enforcement {
        caveats,
        grants: grants.listed.clone(),
        workspace: layout.workspace.to_string_lossy().into_owned(),
        ..base_report(backend, policy, held)
    }
}

fn host_collects_crashes() -> bool {
    // A kernel that makes no core dumps does not have this file.
    let Ok(pattern) = std::fs::read("/proc/sys/kernel/core_pattern") else {
        return false;
    };
    let hard_limit = rustix::process::getrlimit(rustix::process::Resource::Core).maximum;
    reaches_handler(&pattern, hard_limit)
}

/// A limit of exactly one byte keeps a dump from a pipe, and nothing keeps it from a socket.
fn reaches_handler(core_pattern: &[u8], hard_limit: Option<u64>) -> bool {
    core_pattern.starts_with(b"@") || core_pattern.starts_with(b"|") && hard_limit == Some(0)
}

fn limit(mechanism: Option<LimitMechanism>) -> Held {
    let Some(mechanism) = mechanism else {
        return Held::NOT;
    };
    match mechanism {
        LimitMechanism::Cgroup(CgroupVersion::V1) => Held::by_kernel([Mechanism::CgroupV1]),
        LimitMechanism::Cgroup(CgroupVersion::V2) => Held::by_kernel([Mechanism::CgroupV2]),
        LimitMechanism::Rlimit => Held::by_kernel([Mechanism::RlimitNproc]),
        LimitMechanism::Tmpfs => Held::by_kernel([Mechanism::TmpfsSize]),
        LimitMechanism::Affinity => Held::by_kernel([Mechanism::CpuAffinity, Mechanism::Seccomp]),
        LimitMechanism::Supervisor => Held::by(Strength::Supervised, [Mechanism::Supervisor]),
        LimitMechanism::Tracer => Held::by(
            Strength::Supervised,
            [Mechanism::Seccomp, Mechanism::Tracer],
        ),
    }
}

#[test]
fn test_a_crash_handler_that_cannot_be_kept_out_is_noticed() {
    assert!(reaches_handler(b"@/run/dumps", None) && reaches_handler(b"|/bin/handler", Some(0)));
    assert!(!reaches_handler(b"|/bin/handler", None) && !reaches_handler(b"core", Some(0)));
}
