//! Decides how a sandbox is to be built, from the policy and from what the host offers.

use std::ffi::OsString;

use rustix::thread::CapabilitySet;
use serde::{Deserialize, Serialize};
use shutfast_api::{Error, Guarantee};
use shutfast_policy::Policy;
use shutfast_protocol::Lifetime;
use shutfast_setup::machine::MachineView;

use crate::cgroup::{CgroupVersion, Controller, HostCgroups};
use crate::grants::{Grant, ResolvedGrants};
use crate::inside::INSIDE_ID;
use crate::overlay::Overlay;
use crate::resolved_path::Symlink;
use crate::resource_limits::{self, ResourceLimits};
use crate::seccomp::FilterOptions;
use crate::system_entry::SystemEntry;

/// All that init needs to know, as plain data. The launcher verifies the sandbox against the same value.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct LaunchPlan {
    /// The mounts of host paths, parents before their children.
    pub grants: Vec<Grant>,
    pub links: Vec<Symlink>,
    pub system: Vec<SystemEntry>,
    /// An image's layers, which take the place of the host's system. The workload is then uid 0 inside.
    pub root_layers: Option<Overlay>,
    pub workspace_layers: Option<Overlay>,
    /// The device of the root that init starts in, if that is a resident launcher's.
    pub shared_root: Option<u64>,
    /// The launcher is root, so the workload gets another host uid.
    pub separate_user: bool,
    /// The launcher opens the grants, as idmapped mounts. Otherwise init opens them.
    pub idmaps: bool,
    pub private_network: bool,
    /// The launcher sends a network namespace to enter. Otherwise init starts in the right one.
    pub receives_network: bool,
    /// The size of the root's tmpfs.
    pub disk_bytes: Option<u64>,
    /// The host folder that a server keeps as the workspace.
    pub persistent_workspace: Option<OsString>,
    /// That folder counts toward the disk limit.
    pub measures_workspace: bool,
    /// The operator's writable grants count toward a disk limit.
    pub measures_grants: bool,
    /// No cgroup is charged for the buffers of the sandbox's TCP and UDP sockets.
    pub measures_sockets: bool,
    pub machine: MachineView,
    pub limits: ResourceLimits,
    pub filter: FilterOptions,
    /// The fork of a warm template will join the sandbox.
    pub warm: Option<Lifetime>,
}

impl LaunchPlan {
    /// The caller adds the workspace's layers, and `separate_user` and `idmaps` once init has started.
    pub(crate) fn new(
        policy: &Policy,
        grants: &ResolvedGrants,
        system: &[SystemEntry],
        root_layers: Option<&Overlay>,
        cgroups: &HostCgroups,
        machine: &MachineView,
        warm: Option<Lifetime>,
    ) -> Result<Self, Error> {
        let limits = &policy.limits;
        let pinned_cpus = resource_limits::pinned_cpus(policy, cgroups)?;
        let private_network = policy.requires(Guarantee::Network);
        let limits_disk = policy.requires(Guarantee::Disk);
        let measures_workspace = limits_disk && grants.persistent_workspace.is_some();
        let is_image = root_layers.is_some();
        let measures_grants = grants.need_disk_meter(policy);
        let supervises_memory = cgroups.lacks(policy, Controller::Memory);
        let measures_sockets = private_network
            && policy.requires(Guarantee::Memory)
            && cgroups.offers(Controller::Memory) != Some(CgroupVersion::V2);
        // A limit on the size of a file would apply in the operator's folders too.
        let limits_file_size = measures_workspace && policy.write.is_empty();
        // One more task is for init. Another lets the cgroup's limit, which counts refusals, be met first.
        let has_pids_cgroup = cgroups.offers(Controller::Pids).is_some();
        let max_tasks = u64::from(limits.pids.0) + 1 + u64::from(has_pids_cgroup);
        Ok(Self {
            grants: grants.grants.clone(),
            links: grants.links.clone(),
            system: system.to_vec(),
            root_layers: root_layers.cloned(),
            workspace_layers: None,
            shared_root: None,
            separate_user: false,
            idmaps: false,
            private_network,
            receives_network: false,
            disk_bytes: limits_disk.then_some(limits.disk.0),
            persistent_workspace: grants.persistent_workspace.clone(),
            measures_workspace,
            measures_grants,
            measures_sockets,
            machine: machine.clone(),
            limits: ResourceLimits {
                max_file_bytes: limits_file_size.then_some(limits.disk.0),
                max_tasks: policy.requires(Guarantee::Pids).then_some(max_tasks),
                cpus: machine.cpus.clone(),
                pinned_cpus,
                supervised_memory: supervises_memory.then_some(limits.memory.0),
            },
            filter: FilterOptions {
                deny_unlisted: policy.requires(Guarantee::Syscalls),
                deny_risky: policy.requires(Guarantee::Syscalls),
                deny_setid_bits: is_image || grants.grants.iter().any(|grant| grant.writable),
                deny_other_owners: true,
                pretends_root: is_image,
                deny_reserving: measures_workspace || measures_grants || is_image && limits_disk,
                deny_affinity: pinned_cpus.is_some(),
                supervises_memory,
                resize_sysinfo: machine.memory.is_some(),
                moves_folders: false,
            },
            warm,
        })
    }

    /// The workload's user and group id, as it sees them.
    pub(crate) fn inside_id(&self) -> u32 {
        if self.root_layers.is_some() {
            0
        } else {
            INSIDE_ID
        }
    }

    /// Package managers write to their own read-only files. The capability for that reaches only files whose user
    /// and group are both the workload's, and does not make a read-only mount writable.
    pub(crate) fn kept_capabilities(&self) -> CapabilitySet {
        match self.root_layers {
            Some(_) => CapabilitySet::DAC_OVERRIDE,
            None => CapabilitySet::empty(),
        }
    }

    /// The host paths that are opened as mounts, in the order in which they are used.
    pub(crate) fn host_mounts(&self) -> Vec<Grant> {
        let overlays = self.root_layers.iter().chain(&self.workspace_layers);
        let layers = overlays.flat_map(|overlay| &overlay.folders);
        let redirect = |grant| self.workspace_layers.as_ref()?.redirect(grant);
        let grants = self.grants.iter().filter(|grant| redirect(grant).is_none());
        layers.chain(grants).cloned().collect()
    }
}
