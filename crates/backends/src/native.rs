//! Namespaces, a fresh root, Landlock, seccomp and no capabilities, on the host's own kernel.

use shutfast_api::{BackendName, Enforcement, Error, Feature, Guarantee, Held};
use shutfast_jail::warm::{Company, Template};
use shutfast_jail::{HOME, PRIVATE_BIN, Proof, ResolvedGrants, SCRIPTS, Unverified, WORKSPACE};
use shutfast_policy::Policy;

use crate::backend::{Backend, Launch, Verifier};
use crate::capabilities::{Capabilities, ProgramSource};
use crate::jailed::{self, kernel};
use crate::spec::SandboxSpec;
use crate::verified::{Layout, Verified};

const SIGNAL_SCOPE_ABI: u32 = 6;
const UNIX_SOCKET_ABI: u32 = 9;

pub(crate) struct Native;

impl Backend for Native {
    fn capabilities(&self) -> Capabilities {
        Capabilities {
            confines: true,
            programs: ProgramSource::Host,
            is_local: true,
            allow_list: true,
            terminal: true,
            preload: true,
            pooled: true,
            own_generations: Some(1),
        }
    }

    fn start<'a>(&'a self, launch: &Launch<'a>) -> Result<Verifier<'a>, Error> {
        let SandboxSpec { policy, warm, .. } = launch.spec;
        let cgroups = launch.host.cgroups()?;
        let grants = launch.grants.mounted_natively(launch.overlays)?;
        let unverified =
            shutfast_jail::launch(policy, &grants, cgroups, launch.host.spawn_mode(), warm)?;
        Ok(Box::new(move || verify(unverified, policy, &grants, warm)))
    }
}

pub(crate) fn layout() -> Layout {
    Layout {
        workspace: WORKSPACE.into(),
        scripts: SCRIPTS.into(),
        env: jailed::environment(HOME, PRIVATE_BIN),
    }
}

fn verify(
    mut unverified: Unverified,
    policy: &Policy,
    visible: &ResolvedGrants,
    warm: Option<(&Template, Company)>,
) -> Result<Verified, Error> {
    let proxy_listener = unverified.take_proxy_listener();
    let (jail, channel) = unverified.prove(visible)?;
    let layout = Layout {
        workspace: visible.workspace_inside.clone(),
        ..layout()
    };
    let proof = jail.proof();
    let mut enforcement =
        jailed::report(BackendName::Native, policy, visible, proof, &layout, walls);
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
    Ok(Verified {
        channel,
        enforcement,
        layout,
        handle: Box::new(jail),
        proxy_listener,
        read_only: visible.read_only.clone(),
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
