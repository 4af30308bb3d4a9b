//! What `native` and `landlock` share: the limits, the environment and the shape of the report.

use shutfast_api::{BackendName, Enforcement, Guarantee, Held, Isolation, Strength};
use shutfast_launcher::cgroup::CgroupVersion;
use shutfast_launcher::{ResolvedGrants, USER};
use shutfast_policy::Policy;

use crate::proof::{LimitMechanism, Proof};
use crate::verified::Layout;

const SYSTEM_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
pub(crate) const MEASURED_DISK_CAVEAT: &str = "disk use in host folders is measured from outside: a workload can \
     overshoot briefly, and can hide deleted files that it still holds";

pub(crate) fn environment(home: &str, private_bin: &str) -> Vec<(String, String)> {
    let path = format!("{SYSTEM_PATH}:{private_bin}");
    let env = [
        ("PATH", &*path),
        ("HOME", home),
        ("USER", USER),
        ("LOGNAME", USER),
    ];
    env.map(|(name, value)| (name.into(), value.into())).into()
}

/// It claims no feature. `walls` says how the back end holds what is not a limit or the allow-list.
pub(crate) fn report(
    backend: BackendName,
    policy: &Policy,
    visible: &ResolvedGrants,
    proof: &Proof,
    layout: &Layout,
    walls: fn(Guarantee, &Proof) -> Held,
) -> Enforcement {
    let of_limits = [
        (
            proof.memory == Some(LimitMechanism::Supervisor),
            "memory is measured from outside: a workload can overshoot briefly",
        ),
        (
            proof.disk == Some(LimitMechanism::Supervisor),
            MEASURED_DISK_CAVEAT,
        ),
    ];
    let held = |guarantee| match guarantee {
        Guarantee::Syscalls if proof.allow_list => kernel(&["seccomp"], None),
        Guarantee::Disk => limit(proof.disk),
        Guarantee::Memory => limit(proof.memory),
        Guarantee::Pids => limit(proof.pids),
        Guarantee::Cpu => limit(proof.cpu),
        _ => walls(guarantee, proof),
    };
    Enforcement {
        backend,
        isolation: if policy.waive.is_empty() {
            Isolation::Full
        } else {
            Isolation::Partial
        },
        waived: policy.waive.iter().copied().collect(),
        caveats: proof
            .caveats
            .iter()
            .chain(&visible.caveats)
            .cloned()
            .chain(those_that_apply(of_limits))
            .chain(crash_caveat())
            .collect(),
        policy_digest: policy.digest(),
        guarantees: Guarantee::ALL
            .iter()
            .map(|guarantee| (*guarantee, held(*guarantee)))
            .collect(),
        features: Vec::new(),
        grants: visible.listed.clone(),
        workspace: layout.workspace.to_string_lossy().into_owned(),
        warm: false,
    }
}

fn crash_caveat() -> Option<String> {
    let pattern = std::fs::read("/proc/sys/kernel/core_pattern").ok()?;
    let most = rustix::process::getrlimit(rustix::process::Resource::Core).maximum;
    reaches_handler(&pattern, most)
        .then(|| "a crash's memory goes to the host's crash handler".into())
}

/// A limit of exactly one byte keeps a dump from a pipe, and nothing keeps it from a socket.
fn reaches_handler(core_pattern: &[u8], hard_limit: Option<u64>) -> bool {
    core_pattern.starts_with(b"@") || core_pattern.starts_with(b"|") && hard_limit == Some(0)
}

pub(crate) fn those_that_apply<const N: usize>(
    caveats: [(bool, &str); N],
) -> impl Iterator<Item = String> {
    caveats
        .into_iter()
        .filter(|(applies, _)| *applies)
        .map(|(_, text)| text.into())
}

pub(crate) fn kernel(mechanisms: &[&'static str], more: Option<&'static str>) -> Held {
    Held::by(Strength::Kernel, mechanisms.iter().copied().chain(more))
}

fn limit(holder: Option<LimitMechanism>) -> Held {
    match holder {
        Some(LimitMechanism::Cgroup(CgroupVersion::V1)) => kernel(&["cgroup v1"], None),
        Some(LimitMechanism::Cgroup(CgroupVersion::V2)) => kernel(&["cgroup v2"], None),
        Some(LimitMechanism::Rlimit) => kernel(&["RLIMIT_NPROC"], None),
        Some(LimitMechanism::Tmpfs) => kernel(&["tmpfs size"], None),
        Some(LimitMechanism::Affinity) => kernel(&["CPU affinity", "seccomp"], None),
        Some(LimitMechanism::Supervisor) => Held::by(Strength::Supervised, ["supervisor"]),
        Some(LimitMechanism::Tracer) => Held::by(Strength::Supervised, ["seccomp", "warden"]),
        None => Held::NOT,
    }
}

#[test]
fn test_a_crash_handler_that_cannot_be_kept_out_is_noticed() {
    assert!(reaches_handler(b"@/run/dumps", None) && reaches_handler(b"|/bin/handler", Some(0)));
    assert!(!reaches_handler(b"|/bin/handler", None) && !reaches_handler(b"core", Some(0)));
}
