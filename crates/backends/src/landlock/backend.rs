//! Landlock, seccomp and a tracer, for hosts that deny namespaces. The workload sees real paths.

use std::path::{Path, PathBuf};

use shutfast_api::text::{quoted, shell_word};
use shutfast_api::{BackendName, Error, Feature, Guarantee, Held, Mechanism};
use shutfast_launcher::ResolvedGrants;
use shutfast_policy::Policy;

use super::grants::{nested_reads, without_reads_in};
use super::launch::{self, UnverifiedTraced, VerifiedTraced};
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
        let mut hidden = launch.overlays.hidden.clone();
        hidden.retain(|path| is_readable(path, &launch.grants));
        if !hidden.is_empty() {
            return Err(cannot_hide(&hidden));
        }
        let grants = without_reads_in(launch.grants.clone(), &launch.overlays.protected);
        let unverified = launch::launch(&launch.spec, &grants, cgroups, launch.host.spawn_mode())?;
        Ok(Box::new(move || verify(unverified, policy, &grants)))
    }
}

fn verify(
    unverified: UnverifiedTraced,
    policy: &Policy,
    grants: &ResolvedGrants,
) -> Result<Verified, Error> {
    let VerifiedTraced {
        instance,
        confinement,
        channel,
        paths,
    } = unverified.verify()?;
    let mut env =
        confined_process::environment(&paths.home.to_string_lossy(), &paths.bin.to_string_lossy());
    env.push((
        "TMPDIR".into(),
        paths.temporary.to_string_lossy().into_owned(),
    ));
    // git stops at a file in /etc that it can see but not read.
    env.extend(["GIT_CONFIG_NOSYSTEM", "GIT_ATTR_NOSYSTEM"].map(|name| (name.into(), "1".into())));
    // A task can have only one tracer, so no waiver helps.
    env.push(crate::sanitizers::no_leak_check());
    let layout = Layout {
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
    if !confinement.private_network {
        enforcement.features.push(Feature::Loopback);
    }
    let caveat = "a host path that is not granted cannot be read or listed, but its size, owner and times \
                  can be seen";
    enforcement.caveats.push(caveat.into());
    if confinement.memory == Some(LimitMechanism::Supervisor) {
        let caveat = "memfd_create fails, since its memory could not be measured";
        enforcement.caveats.push(caveat.into());
    }
    for (path, _) in nested_reads(grants) {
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

/// Some of what `native` shows of the system is denied here, and so needs no hiding.
fn is_readable(path: &Path, resolved: &ResolvedGrants) -> bool {
    let mut sources = resolved.grants.iter().map(|grant| Path::new(&grant.source));
    !shutfast_system::may_show(path)
        || shutfast_launcher::is_system_path(path)
        || sources.any(|source| path.starts_with(source))
}

/// Landlock cannot hide a path inside a grant, since a folder's rights apply to everything beneath it.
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

fn isolation(guarantee: Guarantee, confinement: &VerifiedConfinement) -> Held {
    match guarantee {
        Guarantee::Filesystem | Guarantee::Processes => {
            Held::by_kernel([Mechanism::Landlock, Mechanism::Seccomp, Mechanism::Tracer])
        }
        Guarantee::Network if confinement.private_network => Held::by_kernel([Mechanism::Seccomp]),
        Guarantee::Privileges if !confinement.is_host_root => {
            Held::by_kernel([Mechanism::NoCapabilities, Mechanism::NoNewPrivs])
                .and_if(confinement.separate_user, Mechanism::OwnHostUid)
        }
        _ => Held::NOT,
    }
}
