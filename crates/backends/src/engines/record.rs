//! Reads an engine's record of a container. A guarantee needs both this and what the guest found inside.

use std::path::Path;

use serde_json::Value;
use shutfast_api::{BackendName, Error, Guarantee};
use shutfast_policy::Policy;

use crate::container::{OwnBinary, Staged};

/// What the record says, whatever its form.
struct ContainerRecord<'a> {
    is_locked_down: bool,
    has_no_network: bool,
    has_health_check: bool,
    runtime: &'a str,
    memory: Option<u64>,
    /// In thousandths.
    cpus: Option<u64>,
    bind_sources: Vec<&'a str>,
}

/// The host's id for the container's first process. `None` if the engine runs it on another machine.
pub(super) fn first_process(record: &Value) -> Option<i32> {
    let pid = positive(&record["State"]["Pid"]).or(positive(&record["Process"]["Pid"]))?;
    let container = record["Id"].as_str().or(record["ID"].as_str())?;
    // If no such process is here, the id is from another machine.
    let cgroups = std::fs::read_to_string(format!("/proc/{pid}/cgroup")).ok()?;
    let lists_children = Path::new(&format!("/proc/{pid}/task/{pid}/children")).exists();
    (cgroups.contains(container) && lists_children).then_some(pid as i32)
}

fn list(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}

fn positive(value: &Value) -> Option<u64> {
    value.as_u64().filter(|number| *number > 0)
}

/// Whether the settings of a health check, which every engine writes as Docker does, name a command.
fn runs_a_command(health_check: &Value) -> bool {
    list(&health_check["Test"])
        .next()
        .is_some_and(|kind| kind != "NONE")
}

impl<'a> ContainerRecord<'a> {
    fn of_docker_or_podman(record: &'a Value) -> Self {
        let host = &record["HostConfig"];
        let is_own = |mode: &Value| matches!(mode.as_str(), Some("" | "private" | "shareable"));
        let binds = list(&record["Mounts"]).filter(|mount| mount["Type"] == "bind");
        Self {
            is_locked_down: host["Privileged"] == false
                && host["ReadonlyRootfs"] == true
                && is_own(&host["PidMode"])
                && is_own(&host["IpcMode"])
                && list(&host["CapAdd"])
                    .chain(list(&host["Devices"]))
                    .next()
                    .is_none(),
            has_no_network: host["NetworkMode"] == "none",
            has_health_check: runs_a_command(&record["Config"]["Healthcheck"]),
            runtime: record["OCIRuntime"]
                .as_str()
                .or(host["Runtime"].as_str())
                .unwrap_or_default(),
            memory: positive(&host["Memory"]),
            cpus: positive(&host["NanoCpus"]).map(|nanos| nanos / 1_000_000),
            bind_sources: binds
                .map(|mount| mount["Source"].as_str().unwrap_or_default())
                .collect(),
        }
    }

    /// nerdctl shows containerd's record, which holds the OCI specification.
    fn of_nerdctl(record: &'a Value) -> Self {
        let spec = &record["Spec"];
        let runtime = &record["Runtime"]["Name"];
        let linux = &spec["linux"];
        let capabilities = &spec["process"]["capabilities"];
        let is_new = |kind: &str| {
            list(&linux["namespaces"]).any(|each| each["type"] == kind && each["path"].is_null())
        };
        let resources = &linux["resources"];
        let cpu = &resources["cpu"];
        let health_check = record["Labels"]["nerdctl/healthcheck"].as_str();
        Self {
            is_locked_down: spec["root"]["readonly"] == true
                && ["pid", "ipc", "mount"].into_iter().all(is_new)
                && list(&capabilities["bounding"]).next().is_none(),
            has_no_network: is_new("network"),
            has_health_check: health_check.is_some_and(|json| {
                serde_json::from_str(json).map_or(true, |settings| runs_a_command(&settings))
            }),
            runtime: runtime.as_str().unwrap_or_default(),
            memory: positive(&resources["memory"]["limit"]),
            cpus: positive(&cpu["quota"])
                .zip(positive(&cpu["period"]))
                .map(|(quota, period)| quota.saturating_mul(1000) / period),
            // Its own files are binds too, so only the guest accounts for mounts.
            bind_sources: Vec::new(),
        }
    }
}

/// Returns the guarantees that the record does not contradict.
pub(super) fn check(
    engine: BackendName,
    record: &Value,
    policy: &Policy,
    staged: &Staged,
    own: &OwnBinary,
) -> Result<Vec<Guarantee>, Error> {
    let record = if engine == BackendName::Nerdctl {
        ContainerRecord::of_nerdctl(record)
    } else {
        ContainerRecord::of_docker_or_podman(record)
    };
    let is_ours = |source: &&str| {
        staged.binds.iter().any(|bind| bind.source == **source)
            || own.files.iter().any(|(file, _)| file == Path::new(source))
    };
    let has_its_runtime = |asked: &String| {
        let name = asked.rsplit('/').next().unwrap_or(asked);
        record.runtime.split(['/', '.']).any(|part| part == name) || record.runtime == asked
    };
    let facts = [
        (
            record.is_locked_down,
            "unprivileged, read-only and in namespaces of its own",
        ),
        (
            record.bind_sources.iter().all(is_ours),
            "given only the paths that were granted",
        ),
        (!record.has_health_check, "without a health check"),
        (
            policy.runtime.as_ref().is_none_or(has_its_runtime),
            "under the runtime that was asked for",
        ),
    ];
    if let Some((_, fact)) = facts.iter().find(|(holds, _)| !holds) {
        let cause = format!("{engine}'s record does not say that the container is {fact}");
        return Err(Error::unavailable(
            cause,
            "check the engine's defaults, which have overridden what shutfast asked for",
        ));
    }
    let within = |found: Option<u64>, max: u64| found.is_some_and(|found| found <= max);
    let agrees = |guarantee: &Guarantee| match guarantee {
        Guarantee::Network => record.has_no_network,
        Guarantee::Memory => within(record.memory, policy.limits.memory.0),
        Guarantee::Cpu => within(
            record.cpus,
            policy.limits.cpus.map_or(0, |cpus| cpus.0.into()),
        ),
        // The guest sets and tries a limit on processes where the engine's does not serve.
        _ => true,
    };
    Ok(Guarantee::ALL.iter().copied().filter(agrees).collect())
}
