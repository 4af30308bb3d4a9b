//! Builds a container's report from what its guest read back.

use shutfast_api::{BackendName, Enforcement, Feature, Guarantee, Held, Mechanism};
use shutfast_launcher::WORKSPACE;
use shutfast_policy::Policy;

use super::handshake::max_tasks;
use super::messages::{ContainerReadback, Limit, SCRIPTS};
use crate::report::base_report;
use crate::verified::Layout;

pub(crate) fn layout(readback: &ContainerReadback) -> Layout {
    Layout {
        is_system_writable: false,
        workspace: WORKSPACE.into(),
        scripts: SCRIPTS.into(),
        env: readback.env.clone(),
    }
}

/// The back end says how `network` and `disk` are held, since it verifies those in its own way.
pub(crate) fn report(
    backend: BackendName,
    policy: &Policy,
    readback: &ContainerReadback,
    network: Held,
    disk: Held,
) -> Enforcement {
    use Mechanism::*;
    let with_runtime = |mechanisms: &[Mechanism]| {
        let mut held = Held::by_kernel(mechanisms.to_vec());
        if let Some(runtime) = &policy.runtime {
            held.by.push(Mechanism::runtime(runtime));
        }
        held
    };
    let max_millicpus = policy.limits.cpus.map_or(0, |cpus| cpus.0.into());
    let held = |guarantee| match guarantee {
        Guarantee::Filesystem => with_runtime(&[MountNamespace, ReadOnlyMounts]),
        Guarantee::Processes => with_runtime(&[PidNamespace, IpcNamespace]),
        Guarantee::Privileges if readback.is_host_root => Held::NOT,
        Guarantee::Privileges => with_runtime(&[NoCapabilities, NoNewPrivs]),
        _ if !policy.requires(guarantee) => Held::NOT,
        Guarantee::Network => network.clone(),
        Guarantee::Syscalls => with_runtime(&[Seccomp]),
        Guarantee::Memory => within(&readback.memory, policy.limits.memory.0),
        Guarantee::Pids => within(&readback.pids, max_tasks(policy)),
        Guarantee::Cpu => within(&readback.cpu, max_millicpus),
        Guarantee::Disk => disk.clone(),
    };
    let mut features = Feature::ALL.to_vec();
    features.retain(|feature| *feature != Feature::PrivateRoot);
    Enforcement {
        caveats: readback.caveats.clone(),
        features,
        workspace: WORKSPACE.into(),
        ..base_report(backend, policy, held)
    }
}

/// A container's limit counts only if it is no higher than the policy's.
fn within(limit: &Option<Limit>, max: u64) -> Held {
    match limit {
        Some(limit) if limit.max <= max => Held::by_kernel([limit.by.clone()]),
        _ => Held::NOT,
    }
}
