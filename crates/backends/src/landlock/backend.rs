//! Landlock, seccomp and a tracer, for hosts that deny namespaces.

use std::path::PathBuf;

use shutfast_api::{BackendName, Error, Feature, Guarantee, Held, Mechanism};
use shutfast_launcher::ResolvedGrants;
use shutfast_policy::Policy;

use super::file_plan::is_named;
use super::launch::{self, UnverifiedTraced, VerifiedTraced};
use crate::account::UserAccount;
use crate::backend::{Backend, Launch, Verifier};
use crate::capabilities::{Capabilities, ProgramSource};
use crate::confined_process;
use crate::confined_process::{LimitMechanism, VerifiedConfinement};
use crate::verified::{Layout, Verified};

pub(crate) struct Landlock;

impl Backend for Landlock {
    fn capabilities(&self) -> Capabilities {
        Capabilities {
            confines: true,
            makes_namespaces: false,
            programs: ProgramSource::Host,
            is_local: true,
            allow_list: true,
            terminal: true,
            preload: false,
            pooled: true,
            layers: false,
            own_generations: Some(2),
        }
    }

    fn start<'a>(&'a self, launch: &Launch<'a>) -> Result<Verifier<'a>, Error> {
        let policy = launch.spec.policy;
        let account = launch.spec.account;
        let grants = launch.grants.clone();
        let mut read_only = launch.overlays.protected.clone();
        read_only.retain(|path| is_named(&grants, path));
        let unverified = launch::launch(launch)?;
        Ok(Box::new(move || {
            verify(unverified, policy, &grants, read_only, account)
        }))
    }
}

fn verify(
    unverified: UnverifiedTraced,
    policy: &Policy,
    grants: &ResolvedGrants,
    read_only: Vec<PathBuf>,
    account: Option<UserAccount>,
) -> Result<Verified, Error> {
    let VerifiedTraced {
        instance,
        confinement,
        cpu_sharing,
        channel,
        paths,
        proxy_listener,
    } = unverified.verify()?;
    let mut env =
        confined_process::environment(&paths.home.to_string_lossy(), &paths.bin.to_string_lossy());
    env.push((
        "TMPDIR".into(),
        paths.temporary.to_string_lossy().into_owned(),
    ));
    // git stops at a file in /etc that it can see but not read.
    env.extend(["GIT_CONFIG_NOSYSTEM", "GIT_ATTR_NOSYSTEM"].map(|name| (name.into(), "1".into())));
    if let Some(account) = account {
        env.extend(account.variables(policy, &paths.workspace));
        // git's identity stays in the private folder, which is no longer the home.
        let settings = paths.home.join(".gitconfig").to_string_lossy().into_owned();
        env.extend([
            ("GIT_CONFIG_SYSTEM".into(), settings),
            ("GIT_CONFIG_NOSYSTEM".into(), "0".into()),
        ]);
    }
    // A task can have only one tracer, so no waiver helps.
    env.push(crate::sanitizers::no_leak_check());
    let layout = Layout {
        is_system_writable: false,
        workspace: paths.workspace,
        scripts: paths.scripts,
        env,
    };
    let mut enforcement = confined_process::report(
        BackendName::Landlock,
        policy,
        grants,
        &confinement,
        &layout,
        isolation,
    );
    enforcement.cpu_sharing = cpu_sharing;
    enforcement.features = vec![
        Feature::PrivateTmp,
        Feature::PrivateProc,
        Feature::Loopback,
        Feature::UnixSockets,
        Feature::Terminal,
    ];
    if !confinement.private_network {
        enforcement
            .features
            .retain(|feature| *feature != Feature::UnixSockets);
    }
    let caveat = "a host path that is not granted cannot be read or listed, but its size, owner and times \
                  can be seen";
    enforcement.caveats.push(caveat.into());
    if confinement.memory == Some(LimitMechanism::Supervisor) {
        let caveat = "memfd_create fails, since its memory could not be measured";
        enforcement.caveats.push(caveat.into());
    }
    Ok(Verified {
        channel,
        enforcement,
        layout,
        handle: Box::new(instance),
        proxy_listener,
        read_only,
    })
}

fn isolation(guarantee: Guarantee, confinement: &VerifiedConfinement) -> Held {
    match guarantee {
        Guarantee::Filesystem | Guarantee::Processes => {
            Held::by_kernel([Mechanism::Landlock, Mechanism::Seccomp, Mechanism::Tracer])
        }
        Guarantee::Network if confinement.private_network => {
            Held::by_kernel([Mechanism::Seccomp, Mechanism::Tracer])
        }
        Guarantee::Privileges if !confinement.is_host_root => {
            Held::by_kernel([Mechanism::NoCapabilities, Mechanism::NoNewPrivs])
                .and_if(confinement.separate_user, Mechanism::OwnHostUid)
        }
        _ => Held::NOT,
    }
}
