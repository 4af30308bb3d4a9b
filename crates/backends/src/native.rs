//! Namespaces, a fresh root, Landlock, seccomp and no capabilities, on the host's own kernel.

use shutfast_jail::warm::{Company, Template};
use shutfast_jail::{Birth, Cgroups, HOME, PRIVATE_BIN, Proof, SCRIPTS, Visible, WORKSPACE};
use shutfast_policy::{Backend, Enforcement, Feature, Guarantee, Held, Policy, Refusal};

use crate::jailed::{self, kernel};
use crate::{Layout, Proven};

const SIGNAL_SCOPE_ABI: u32 = 6;
const UNIX_SOCKET_ABI: u32 = 9;

impl Layout {
    pub fn of_native() -> Self {
        Self {
            workspace: WORKSPACE.into(),
            scripts: SCRIPTS.into(),
            env: jailed::environment(HOME, PRIVATE_BIN),
        }
    }
}

pub(crate) fn open(
    policy: &Policy,
    visible: &Visible,
    cgroups: &Cgroups,
    birth: Birth,
    warm: Option<(&Template, Company)>,
    meanwhile: impl FnOnce(),
) -> Result<Proven, Refusal> {
    let mut parked = shutfast_jail::launch(policy, visible, cgroups, birth, warm)?;
    meanwhile();
    let proxy_door = parked.take_proxy_door();
    let (jail, channel) = parked.prove()?;
    let layout = Layout {
        workspace: visible.workspace_inside.clone(),
        ..Layout::of_native()
    };
    let proof = jail.proof();
    let mut enforcement = jailed::report(Backend::Native, policy, visible, proof, &layout, walls);
    enforcement.features = Feature::ALL.into();
    if let Some((_, Company::Shared)) = warm {
        // Its jobs must be able to signal each other across Landlock's domains.
        enforcement
            .guarantees
            .entry(Guarantee::Processes)
            .and_modify(|held| held.by.retain(|by| by != "landlock"));
    }
    let granted = !(visible.listed.read.is_empty() && visible.listed.write.is_empty());
    let caveats = [
        (
            proof.landlock_abi.is_none(),
            "Landlock is not available, so the namespaces are the only wall around files",
        ),
        (
            proof.private_network && proof.landlock_abi < Some(UNIX_SOCKET_ABI) && granted,
            "below Landlock ABI 9, a Unix socket that is named in a grant, or that the host makes in one during the run, can be reached",
        ),
    ];
    enforcement
        .caveats
        .extend(jailed::those_that_apply(caveats));
    Ok(Proven {
        channel,
        enforcement,
        layout,
        keeper: Box::new(jail),
        proxy_door,
    })
}

fn walls(guarantee: Guarantee, proof: &Proof) -> Held {
    let landlock = |least| (proof.landlock_abi >= Some(least)).then_some("landlock");
    match guarantee {
        Guarantee::Filesystem => kernel(&["mount namespace", "read-only mounts"], landlock(1)),
        Guarantee::Network if proof.private_network => {
            kernel(&["network namespace", "seccomp"], landlock(UNIX_SOCKET_ABI))
        }
        Guarantee::Processes => kernel(
            &["PID namespace", "IPC namespace"],
            landlock(SIGNAL_SCOPE_ABI),
        ),
        Guarantee::Privileges => {
            let own_user = proof.separate_user.then_some(Enforcement::OWN_UID);
            kernel(
                &["user namespace", "no capabilities", "no_new_privs"],
                own_user,
            )
        }
        _ => Held::NOT,
    }
}
