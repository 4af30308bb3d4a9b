//! Namespaces, a fresh root, Landlock, seccomp and no capabilities, on the host's own kernel.

use std::io;

use shutfast_jail::{
    Birth, CgroupVersion, Cgroups, HOME, Holder, Jail, PRIVATE_BIN, Proof, SCRIPTS, USER, Visible, WORKSPACE,
};
use shutfast_policy::{Backend, Enforcement, Feature, Guarantee, Held, Isolation, Policy, Refusal, Strength};

use crate::{Check, Keeper, Layout, Occasion, Proven};

const SYSTEM_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
const SIGNAL_SCOPE_ABI: u32 = 6;
const UNIX_SOCKET_ABI: u32 = 9;

pub(crate) fn open(
    policy: &Policy,
    visible: &Visible,
    cgroups: &Cgroups,
    birth: Birth,
    meanwhile: impl FnOnce(),
) -> Result<Proven, Refusal> {
    let parked = shutfast_jail::launch(policy, visible, cgroups, birth)?;
    meanwhile();
    let (jail, channel) = parked.prove()?;
    let path = format!("{SYSTEM_PATH}:{PRIVATE_BIN}");
    let env = [("PATH", &*path), ("HOME", HOME), ("USER", USER), ("LOGNAME", USER)];
    let env = env.map(|(name, value)| (name.into(), value.into())).into();
    Ok(Proven {
        channel,
        enforcement: report(policy, visible, jail.proof()),
        layout: Layout { workspace: WORKSPACE.into(), scripts: SCRIPTS.into(), env },
        keeper: Box::new(jail),
    })
}

fn report(policy: &Policy, visible: &Visible, proof: &Proof) -> Enforcement {
    let grants = visible.listed.clone();
    let mut caveats = [&proof.caveats[..], &visible.caveats].concat();
    let mut caveat = |applies: bool, text: &str| caveats.extend(applies.then(|| text.to_owned()));
    caveat(
        proof.landlock_abi.is_none(),
        "Landlock is not available, so the namespaces are the only wall around files",
    );
    caveat(
        proof.private_network
            && proof.landlock_abi < Some(UNIX_SOCKET_ABI)
            && !(grants.read.is_empty() && grants.write.is_empty()),
        "below Landlock ABI 9, a Unix socket inside a granted folder is granted with it",
    );
    caveat(
        proof.disk.is_some() && !grants.write.is_empty(),
        "the disk limit does not count granted host folders",
    );
    caveat(
        proof.memory == Some(Holder::Supervisor),
        "memory is measured from outside: a workload can overshoot briefly, and kernel buffers and \
         shared pages that no process has mapped are not counted",
    );
    caveat(
        proof.disk == Some(Holder::Supervisor),
        "the workspace is measured from outside: a workload can overshoot briefly, and can hide \
         deleted files that it still holds",
    );
    Enforcement {
        backend: Backend::Native,
        isolation: if policy.waive.is_empty() { Isolation::Full } else { Isolation::Partial },
        waived: policy.waive.iter().copied().collect(),
        caveats,
        policy_digest: policy.digest(),
        guarantees: Guarantee::ALL.iter().map(|guarantee| (*guarantee, held(*guarantee, proof))).collect(),
        features: Feature::ALL.into(),
        grants,
    }
}

fn held(guarantee: Guarantee, proof: &Proof) -> Held {
    let landlock = |least| (proof.landlock_abi >= Some(least)).then_some("landlock");
    let kernel = |mechanisms: &[&'static str], more: Option<&'static str>| {
        Held::by(Strength::Kernel, mechanisms.iter().copied().chain(more))
    };
    let limit = |holder| match holder {
        Some(Holder::Cgroup(CgroupVersion::V1)) => kernel(&["cgroup v1"], None),
        Some(Holder::Cgroup(CgroupVersion::V2)) => kernel(&["cgroup v2"], None),
        Some(Holder::Rlimit) => kernel(&["RLIMIT_NPROC"], None),
        Some(Holder::Tmpfs) => kernel(&["tmpfs size"], None),
        Some(Holder::Affinity) => kernel(&["CPU affinity", "seccomp"], None),
        Some(Holder::Supervisor) => Held::by(Strength::Supervised, ["supervisor"]),
        None => Held::NOT,
    };
    match guarantee {
        Guarantee::Filesystem => kernel(&["mount namespace", "read-only mounts"], landlock(1)),
        Guarantee::Network if proof.private_network => {
            kernel(&["network namespace", "seccomp"], landlock(UNIX_SOCKET_ABI))
        }
        Guarantee::Processes => kernel(&["PID namespace", "IPC namespace"], landlock(SIGNAL_SCOPE_ABI)),
        Guarantee::Privileges => {
            let own_user = proof.separate_user.then_some("own host uid");
            kernel(&["user namespace", "no capabilities", "no_new_privs"], own_user)
        }
        Guarantee::Syscalls if proof.allow_list => kernel(&["seccomp"], None),
        Guarantee::Disk => limit(proof.disk),
        Guarantee::Memory => limit(proof.memory),
        Guarantee::Pids => limit(proof.pids),
        Guarantee::Cpu => limit(proof.cpu),
        Guarantee::Network | Guarantee::Syscalls => Held::NOT,
    }
}

impl Keeper for Jail {
    fn check_limits(&mut self, occasion: Occasion) -> io::Result<Check> {
        Jail::check_limits(self, occasion)
    }

    fn disk_used(&self) -> Option<u64> {
        Jail::disk_used(self)
    }

    fn needs_watching(&self) -> io::Result<bool> {
        self.has_workloads()
    }

    fn refused_forks(&self) -> io::Result<u64> {
        Jail::refused_forks(self)
    }

    fn kill(&self) -> io::Result<()> {
        Jail::kill(self)
    }
}
