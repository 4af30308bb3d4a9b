//! What was verified of a `native` or `landlock` instance, in the terms that its report needs.

use shutfast_launcher::cgroup::{CgroupVersion, Controller, HostCgroups};
use shutfast_policy::Policy;

/// What holds a limit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum LimitMechanism {
    Cgroup(CgroupVersion),
    /// The launcher measures and kills.
    Supervisor,
    /// The tracer refuses the fork that would pass the limit.
    Tracer,
    Rlimit,
    Tmpfs,
    Affinity,
}

/// The verified facts that differ between instances of one back end.
#[derive(Clone, Debug)]
pub(crate) struct VerifiedConfinement {
    pub landlock_abi: Option<u32>,
    pub private_network: bool,
    /// The seccomp filter allows only listed system calls.
    pub allow_list: bool,
    pub disk: Option<LimitMechanism>,
    pub memory: Option<LimitMechanism>,
    pub pids: Option<LimitMechanism>,
    pub cpu: Option<LimitMechanism>,
    /// The workload has a host uid that nothing else has, not the caller's.
    pub separate_user: bool,
    /// The workload is the host's root, which is allowed only where `privileges` is waived.
    pub is_host_root: bool,
    pub caveats: Vec<String>,
}

impl LimitMechanism {
    /// What holds a controller's limit: a cgroup if the host offers one, and else `otherwise`. Returns `None`
    /// if the policy does not require the limit.
    pub fn of(
        controller: Controller,
        policy: &Policy,
        cgroups: &HostCgroups,
        otherwise: Self,
    ) -> Option<Self> {
        let mechanism = cgroups.offers(controller).map_or(otherwise, Self::Cgroup);
        policy.requires(controller.guarantee()).then_some(mechanism)
    }
}
