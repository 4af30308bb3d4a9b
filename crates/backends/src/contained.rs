//! What engines and Kubernetes share: asking the guest what it found, and judging that.

use std::io::{self, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use shutfast_api::text::quoted;
use shutfast_api::{
    BackendName, Enforcement, Error, Feature, Grants, Guarantee, Held, Isolation, Strength,
};
use shutfast_launcher::WORKSPACE;
use shutfast_policy::Policy;
use shutfast_protocol::{Decoder, encode, greeting};

use crate::container::{Found, Kernel, Limit, SCRIPTS, Wanted};
use crate::verified::Layout;

const MAX_FOUND_BYTES: usize = 1 << 20;

pub(crate) enum Failure {
    /// The container did not start, or ended. Whoever made it may know why.
    Silent(io::Error),
    Refused(Error),
}

pub(crate) fn random() -> Result<u64, Error> {
    getrandom::u64().map_err(|error| {
        Error::unavailable(
            format_args!("no random numbers: {error}"),
            "allow getrandom",
        )
    })
}

/// What the policy itself asks of a container.
pub(crate) fn wanted(policy: &Policy, uid: u32) -> Wanted {
    Wanted {
        uid,
        private_network: policy.requires(Guarantee::Network),
        with_proxy: !policy.network.allow.is_empty(),
        allow_list: policy.requires(Guarantee::Syscalls),
        most_tasks: policy.requires(Guarantee::Pids).then(|| most_tasks(policy)),
        host: Kernel::seen_from_here(),
        ..Wanted::default()
    }
}

/// The guest is one more.
pub(crate) fn most_tasks(policy: &Policy) -> u64 {
    u64::from(policy.limits.pids.0) + 1
}

pub(crate) fn await_greeting(mut channel: &UnixStream, timeout: Duration) -> Result<(), Failure> {
    let expected = greeting();
    let mut heard = vec![0; expected.len()];
    channel
        .set_read_timeout(Some(timeout))
        .and_then(|()| channel.read_exact(&mut heard))
        .map_err(Failure::Silent)?;
    if heard != expected.as_bytes() {
        let (heard, expected) = (
            quoted(String::from_utf8_lossy(&heard).trim()),
            quoted(expected.trim()),
        );
        let cause =
            format!("what started is not this version's guest: it said {heard}, not {expected}");
        return Err(Failure::Refused(Error::unavailable(
            cause,
            "use a real engine, and a guest image of this version",
        )));
    }
    Ok(())
}

/// After the greeting, whose patience it keeps.
pub(crate) fn question(mut channel: &UnixStream, wanted: &Wanted) -> Result<Found, Failure> {
    let mut ask = || {
        let (mut frame, mut answer) = (Vec::new(), Decoder::new(MAX_FOUND_BYTES));
        encode(wanted, &mut frame);
        channel.write_all(&frame)?;
        while answer.fill(channel.as_fd())? {
            if let Some(found) = answer.next_frame::<Result<Found, Error>>()? {
                return channel.set_read_timeout(None).map(|()| found);
            }
        }
        Err(io::ErrorKind::UnexpectedEof.into())
    };
    ask().map_err(Failure::Silent)?.map_err(Failure::Refused)
}

pub(crate) fn layout(found: &Found) -> Layout {
    Layout {
        workspace: WORKSPACE.into(),
        scripts: SCRIPTS.into(),
        env: found.env.clone(),
    }
}

/// `network` and `disk` are what the back end has confirmed to hold them.
pub(crate) fn report(
    backend: BackendName,
    policy: &Policy,
    found: &Found,
    network: Held,
    disk: Held,
) -> Enforcement {
    let runtime = policy
        .runtime
        .as_ref()
        .map(|runtime| format!("runtime {runtime}"));
    let walls = |by: &[&str]| {
        Held::by(
            Strength::Kernel,
            by.iter().copied().chain(runtime.as_deref()),
        )
    };
    let limit = |found: &Option<Limit>, most: u64| match found {
        Some(limit) if limit.most <= most => Held::by(Strength::Kernel, [&limit.by]),
        _ => Held::NOT,
    };
    let held = |guarantee| match guarantee {
        Guarantee::Filesystem => walls(&["mount namespace", "read-only mounts"]),
        Guarantee::Processes => walls(&["PID namespace", "IPC namespace"]),
        Guarantee::Privileges if !found.is_hosts_root => {
            walls(&["no capabilities", "no_new_privs"])
        }
        _ if !policy.requires(guarantee) => Held::NOT,
        Guarantee::Privileges => Held::NOT,
        Guarantee::Network => network.clone(),
        Guarantee::Syscalls => walls(&["seccomp"]),
        Guarantee::Memory => limit(&found.memory, policy.limits.memory.0),
        Guarantee::Pids => limit(&found.pids, most_tasks(policy)),
        Guarantee::Cpu => limit(
            &found.cpu,
            policy.limits.cpus.map_or(0, |cpus| cpus.0.into()),
        ),
        Guarantee::Disk => disk.clone(),
    };
    Enforcement {
        backend,
        isolation: if policy.waive.is_empty() {
            Isolation::Full
        } else {
            Isolation::Partial
        },
        waived: policy.waive.iter().copied().collect(),
        caveats: found.caveats.clone(),
        policy_digest: policy.digest(),
        guarantees: Guarantee::ALL
            .iter()
            .map(|guarantee| (*guarantee, held(*guarantee)))
            .collect(),
        features: Feature::ALL
            .iter()
            .copied()
            .filter(|feature| *feature != Feature::PrivateRoot)
            .collect(),
        grants: Grants::default(),
        workspace: WORKSPACE.into(),
        warm: false,
    }
}
