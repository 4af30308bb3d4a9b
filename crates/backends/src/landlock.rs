//! Landlock, seccomp and a warden, for hosts that deny namespaces. The workload sees real paths.

use std::path::PathBuf;

use shutfast_jail::{Birth, Cgroups, Holder, Proof, Visible, ward};
use shutfast_policy::text::{quoted, shell_word};
use shutfast_policy::{Backend, Enforcement, Feature, Guarantee, Held, Overlays, Policy, Refusal};

use crate::jailed::{self, kernel};
use crate::{Layout, Proven};

pub(crate) fn open(
    policy: &Policy,
    visible: &Visible,
    overlays: &Overlays,
    cgroups: &Cgroups,
    birth: Birth,
    meanwhile: impl FnOnce(),
) -> Result<Proven, Refusal> {
    if !policy.network.allow.is_empty() {
        return Err(crate::no_allow_list(Backend::Landlock));
    }
    if !overlays.hidden.is_empty() {
        return Err(cannot_hide(&overlays.hidden));
    }
    let visible = &visible.clone().without_reads_in(&overlays.protected);
    let warded = ward::launch(policy, visible, cgroups, birth)?;
    meanwhile();
    let (jail, channel, places) = warded.prove()?;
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
        jail.proof(),
    );
    let mut enforcement = jailed::report(Backend::Landlock, policy, visible, proof, &layout, walls);
    enforcement
        .features
        .extend((!proof.private_network).then_some(Feature::Loopback));
    enforcement.caveats.extend(jailed::those_that_apply([
        (true, "a host path that is not granted cannot be read or listed, but its size, owner and times can be seen"),
        (proof.memory == Some(Holder::Supervisor), "memfd_create fails, since its memory could not be measured"),
    ]));
    for (path, _) in visible.nested_reads() {
        let path = path.to_string_lossy();
        enforcement.grants.read.retain(|listed| *listed != path);
        enforcement.caveats.push(format!(
            "{} is in a writable folder, so it is writable too",
            quoted(&path)
        ));
    }
    Ok(Proven {
        channel,
        enforcement,
        layout,
        keeper: Box::new(jail),
        proxy_door: None,
    })
}

/// Landlock's rights only add up, from a folder down.
fn cannot_hide(hidden: &[PathBuf]) -> Refusal {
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
    Refusal::unavailable(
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
