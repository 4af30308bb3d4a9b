//! What will not work under a back end, named by what a user would try to do.

use shutfast_api::{Enforcement, Feature, Guarantee, Held, Mechanism, Strength};
use shutfast_backends::capabilities_of;

use super::host::Gap;

const USE_NATIVE: &str = "get the `native` back end";
const GET_CGROUP: &str = "give shutfast a cgroup, or limit its container too";

/// The limitations that follow from a report, and from what its back end declares.
pub fn of(enforcement: &Enforcement) -> Vec<Gap> {
    let capabilities = capabilities_of(enforcement.backend);
    let is_traced = enforcement.is_held_by(Guarantee::Processes, &Mechanism::Tracer);
    let mut lacking = Vec::new();
    for feature in Feature::ALL {
        if !enforcement.features.contains(feature) {
            lacking.extend(use_of(*feature));
        }
    }
    if is_traced {
        lacking.extend([
            "programs that use UDP or Unix datagram sockets, such as a test's DNS or syslog server",
            "PostgreSQL, and other programs that use System V shared memory or semaphores",
            "gdb, strace and other debuggers and tracers, even with a waiver",
            "listing network interfaces, as `ip addr` and Node's os.networkInterfaces() do",
            "in a project that has a hidden file such as .env: a new FIFO, and a new program's libraries beside it",
        ]);
    }
    if !capabilities.allow_list {
        lacking.push("--allow-host, secrets and installing packages");
    }
    if !capabilities.terminal {
        lacking.push("giving a program a terminal");
    }
    if !capabilities.preload {
        lacking.push("--preload, which imports Python's modules ahead of a run");
    }
    let mut limitations = Vec::new();
    for what in lacking {
        limitations.push(Gap::new(what, USE_NATIVE));
    }
    if enforcement.shares_its_user() {
        limitations.push(Gap::new(
            "one server for several tenants",
            format!("start the server as root with no writable grant, or {USE_NATIVE}"),
        ));
    }
    limitations.extend(of_supervised_limits(enforcement));
    limitations
}

/// What code would use a feature for. No ordinary program needs a root of its own.
fn use_of(feature: Feature) -> Option<&'static str> {
    Some(match feature {
        Feature::PrivateRoot => return None,
        Feature::PrivateTmp => "writing to /tmp or /dev/shm, as Python's multiprocessing does",
        Feature::PrivateProc => "reading /proc/self, as DuckDB and scikit-learn do",
        Feature::Loopback => "starting a server on localhost and calling it",
        Feature::UnixSockets => "listening on a Unix socket",
        Feature::Terminal => "opening a terminal from code, as pexpect and tmux do",
    })
}

fn of_supervised_limits(enforcement: &Enforcement) -> Vec<Gap> {
    let is_supervised = |guarantee| {
        let held = enforcement.guarantees.get(&guarantee);
        held.is_some_and(|held| held.strength == Strength::Supervised)
    };
    let limits = [
        (
            Guarantee::Memory,
            "an exact --memory: use is measured, so code can pass the limit briefly before it is stopped",
            GET_CGROUP,
        ),
        (
            Guarantee::Pids,
            "having the kernel hold --pids: shutfast counts the forks itself",
            GET_CGROUP,
        ),
        (
            Guarantee::Disk,
            "an exact --disk: files are measured, so code can pass the limit briefly before it is stopped",
            "put TMPDIR on a file system with a size limit of its own",
        ),
    ];
    let supervised = limits.into_iter().filter(|limit| is_supervised(limit.0));
    supervised
        .map(|(_, what, fix)| Gap::new(what, fix))
        .collect()
}

/// `held` is how a CPU limit was held, if one could be set.
pub fn of_cpu_limit(held: Option<&Held>) -> Option<Gap> {
    match held {
        None => Some(Gap::new("--cpus", GET_CGROUP)),
        Some(held) if held.by.contains(&Mechanism::CpuAffinity) => Some(Gap::new(
            "a fraction of a CPU, as in --cpus 0.5",
            "use a whole number, or give shutfast a cgroup",
        )),
        Some(_) => None,
    }
}
