//! Landlock, seccomp and a tracer, for hosts that deny namespaces. The workload sees real paths.

use std::path::PathBuf;

use shutfast_api::text::{quoted, shell_word};
use shutfast_api::{BackendName, Enforcement, Error, Feature, Guarantee, Held};
use shutfast_launcher::ResolvedGrants;
use shutfast_policy::Policy;

use super::grants::{nested_reads, without_reads_in};
use super::launch::{self, UnverifiedTraced};
use crate::backend::{Backend, Launch, Verifier};
use crate::capabilities::{Capabilities, ProgramSource};
use crate::jailed::{self, kernel};
use crate::proof::{LimitMechanism, Proof};
use crate::verified::{Layout, Verified};

pub(crate) struct Landlock;

impl Backend for Landlock {
    fn capabilities(&self) -> Capabilities {
        Capabilities {
            confines: true,
            programs: ProgramSource::Host,
            is_local: true,
            allow_list: false,
            terminal: true,
            preload: false,
            pooled: true,
            own_generations: Some(2),
        }
    }

    fn start<'a>(&'a self, launch: &Launch<'a>) -> Result<Verifier<'a>, Error> {
        let policy = launch.spec.policy;
        let cgroups = launch.host.cgroups()?;
        if !launch.overlays.hidden.is_empty() {
            return Err(cannot_hide(&launch.overlays.hidden));
        }
        let grants = without_reads_in(launch.grants.clone(), &launch.overlays.protected);
        let unverified = launch::launch(policy, &grants, cgroups, launch.host.spawn_mode())?;
        Ok(Box::new(move || verify(unverified, policy, &grants)))
    }
}

fn verify(
    unverified: UnverifiedTraced,
    policy: &Policy,
    visible: &ResolvedGrants,
) -> Result<Verified, Error> {
    let (instance, proof, channel, places) = unverified.verify()?;
    let mut env = jailed::environment(
        &places.home.to_string_lossy(),
        &places.bin.to_string_lossy(),
    );
    env.push((
        "TMPDIR".into(),
        places.temporary.to_string_lossy().into_owned(),
    ));
    // git stops at a file in /etc that it can see but not read.
    env.extend(["GIT_CONFIG_NOSYSTEM", "GIT_ATTR_NOSYSTEM"].map(|name| (name.into(), "1".into())));
    let (layout, proof) = (
        Layout {
            workspace: places.workspace,
            scripts: places.scripts,
            env,
        },
        &proof,
    );
    let mut enforcement = jailed::report(
        BackendName::Landlock,
        policy,
        visible,
        proof,
        &layout,
        walls,
    );
    enforcement
        .features
        .extend((!proof.private_network).then_some(Feature::Loopback));
    enforcement.caveats.extend(jailed::those_that_apply([
        (true, "a host path that is not granted cannot be read or listed, but its size, owner and times can be seen"),
        (proof.memory == Some(LimitMechanism::Supervisor), "memfd_create fails, since its memory could not be measured"),
    ]));
    for (path, _) in nested_reads(visible) {
        let path = path.to_string_lossy();
        enforcement.grants.read.retain(|listed| *listed != path);
        enforcement.caveats.push(format!(
            "{} is in a writable folder, so it is writable too",
            quoted(&path)
        ));
    }
    Ok(Verified {
        channel,
        enforcement,
        layout,
        handle: Box::new(instance),
        proxy_listener: None,
        read_only: Vec::new(),
    })
}

/// Landlock's rights only add up, from a folder down.
fn cannot_hide(hidden: &[PathBuf]) -> Error {
    const MAX_NAMED: usize = 10;
    let paths: Vec<_> = hidden
        .iter()
        .take(MAX_NAMED)
        .map(|path| path.to_string_lossy())
        .collect();
    let names: Vec<_> = paths.iter().map(|path| quoted(path)).collect();
    let flags: Vec<_> = paths
        .iter()
        .map(|path| format!("--read {}", shell_word(path)))
        .collect();
    let more = if hidden.len() > MAX_NAMED {
        " and more"
    } else {
        ""
    };
    Error::unavailable(
        format_args!(
            "the `landlock` back end cannot hide {}{more}, which may hold secrets",
            names.join(", ")
        ),
        format!(
            "move that out of the grant, or let the code see it with {} (`read` in Python or a config)",
            flags.join(" ")
        ),
    )
}

fn walls(guarantee: Guarantee, proof: &Proof) -> Held {
    match guarantee {
        Guarantee::Filesystem | Guarantee::Processes => {
            kernel(&["landlock", "seccomp", "warden"], None)
        }
        Guarantee::Network if proof.private_network => kernel(&["seccomp"], None),
        Guarantee::Privileges if !proof.hosts_root => kernel(
            &["no capabilities", "no_new_privs"],
            proof.separate_user.then_some(Enforcement::OWN_UID),
        ),
        _ => Held::NOT,
    }
}
