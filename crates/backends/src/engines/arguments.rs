//! The command line that asks an engine for a locked-down container.

use std::ffi::{OsStr, OsString};
use std::path::Path;

use shutfast_api::text::quoted;
use shutfast_api::{BackendName, Error, Guarantee, Size};
use shutfast_launcher::WORKSPACE;
use shutfast_policy::Policy;

use super::client::{Client, owner_label};
use crate::contained::most_tasks;
use crate::container::{OWN_FOLDER, Staged};
use crate::own_binary::OwnBinary;

/// The largest page size, so that no kernel rounds a share up.
const PAGE: u64 = 64 << 10;
/// Where the disk limit is waived. Memory still counts what is written.
const UNLIMITED: u64 = 1 << 40;
/// gVisor's own threads count against the engine's limit, and reaching that crashes it.
const RUNTIME_THREADS: u64 = 1024;

/// An engine gives each folder a tmpfs of its own, so the disk limit is divided among them.
pub(super) struct Shares {
    pub scratch: Vec<(&'static str, u64)>,
    /// For a lasting workspace, which is a host folder.
    pub measured: u64,
    is_limited: bool,
}

impl Shares {
    pub fn of(policy: &Policy, is_lasting: bool) -> Self {
        let is_limited = policy.requires(Guarantee::Disk);
        let eighth = if is_limited {
            policy.limits.disk.0
        } else {
            UNLIMITED
        } / 8
            / PAGE
            * PAGE;
        let workspace = if policy.workspace.is_some() {
            0
        } else {
            4 * eighth
        };
        let mut scratch = vec![("/tmp", 7 * eighth - workspace), ("/dev/shm", eighth)];
        scratch.extend((workspace > 0 && !is_lasting).then_some((WORKSPACE, workspace)));
        Self {
            scratch,
            measured: if is_lasting && is_limited {
                workspace
            } else {
                0
            },
            is_limited,
        }
    }

    pub fn caveat(&self) -> Option<String> {
        let all = self
            .scratch
            .iter()
            .copied()
            .chain((self.measured > 0).then_some((WORKSPACE, self.measured)));
        let each: Vec<_> = all
            .map(|(path, bytes)| format!("{path} {}", Size(bytes)))
            .collect();
        self.is_limited
            .then(|| format!("the disk limit is divided: {}", each.join(", ")))
    }
}

pub(super) fn run(
    client: &Client,
    name: &str,
    policy: &Policy,
    staged: &Staged,
    shares: &Shares,
    own: &OwnBinary,
) -> Result<Vec<OsString>, Error> {
    let (engine, limits, Staged { uid, gid, .. }) = (client.engine, &policy.limits, staged);
    let always = "run --rm --interactive --pull=never --read-only --cap-drop=ALL --security-opt=no-new-privileges \
                  --log-driver=none --ipc=private --workdir=/ --env=LD_PRELOAD= --env=LD_AUDIT=";
    let mut words: Vec<String> = always.split_whitespace().map(Into::into).collect();
    words.extend([
        format!("--name={name}"),
        format!("--label={}", owner_label()),
        format!("--user={uid}:{gid}"),
    ]);
    let own_flags: &[&str] = match engine {
        BackendName::Docker => &["--no-healthcheck", "--init=false"],
        BackendName::Podman => &[
            "--no-healthcheck",
            "--read-only-tmpfs=false",
            "--http-proxy=false",
            "--image-volume=ignore",
        ],
        _ => &[],
    };
    words.extend(own_flags.iter().map(|flag| (*flag).into()));
    words.extend(
        (engine == BackendName::Podman && !rustix::process::geteuid().is_root())
            .then(|| "--userns=keep-id".into()),
    );
    // nerdctl runs any other name under runc's shim, and its record then says runc.
    if engine == BackendName::Nerdctl
        && policy
            .runtime
            .as_ref()
            .is_some_and(|name| !name.starts_with("io.containerd."))
    {
        let remedy = "give the shim's name, such as io.containerd.runsc.v1";
        return Err(Error::unavailable(
            "nerdctl's record cannot confirm a runtime of that name",
            remedy,
        ));
    }
    words.extend(
        policy
            .runtime
            .iter()
            .map(|runtime| format!("--runtime={runtime}")),
    );
    if policy.requires(Guarantee::Network) {
        words.extend(["--network=none".into(), "--hostname=localhost".into()]);
    } else {
        words.push("--network=host".into());
    }
    if policy.requires(Guarantee::Memory) {
        words.extend(["memory", "memory-swap"].map(|flag| format!("--{flag}={}", limits.memory.0)));
    }
    words.push(match policy.requires(Guarantee::Pids) {
        true => format!("--pids-limit={}", engine_tasks(policy)),
        false => "--pids-limit=-1".into(),
    });
    words.extend(
        limits
            .cpus
            .filter(|_| policy.requires(Guarantee::Cpu))
            .map(|cpus| format!("--cpus={cpus}")),
    );
    for (path, bytes) in &shares.scratch {
        let owner = if engine == BackendName::Podman {
            "U".into()
        } else {
            format!("uid={uid},gid={gid}")
        };
        words.push(match *path {
            "/dev/shm" => format!("--shm-size={bytes}"),
            _ => format!("--tmpfs={path}:rw,exec,nosuid,nodev,size={bytes},mode=1777,{owner}"),
        });
    }
    for (file, name) in &own.files {
        words.push(bind(
            engine,
            file.as_os_str(),
            Path::new(OWN_FOLDER).join(name).as_os_str(),
            false,
        )?);
    }
    for granted in &staged.binds {
        words.push(bind(
            engine,
            &granted.source,
            &granted.target,
            granted.writable,
        )?);
    }
    let (program, rest) = own.command.split_first().expect("a command has a program");
    words.extend([
        format!("--entrypoint={}", program.to_string_lossy()),
        policy.image.clone().unwrap_or_default(),
    ]);
    Ok(words
        .into_iter()
        .map(Into::into)
        .chain(rest.iter().cloned())
        .chain([crate::internal_commands::GUEST.into()])
        .collect())
}

/// The runtime starts threads in the container's cgroup before the guest replaces it.
fn engine_tasks(policy: &Policy) -> u64 {
    const LEAST: u64 = 16;
    if policy.runtime.is_some() {
        most_tasks(policy) * 4 + RUNTIME_THREADS
    } else {
        most_tasks(policy).max(LEAST)
    }
}

/// The option's value is a line of CSV, but to nerdctl, which has no quoting.
fn bind(
    engine: BackendName,
    source: &OsStr,
    target: &OsStr,
    writable: bool,
) -> Result<String, Error> {
    let is_unsayable =
        |c: char| c.is_control() || engine == BackendName::Nerdctl && ",\":".contains(c);
    let field = |key, path: &OsStr| match path.to_str().filter(|path| !path.contains(is_unsayable))
    {
        Some(path) if path.contains([',', '"']) => {
            Ok(format!("\"{key}={}\"", path.replace('"', "\"\"")))
        }
        Some(path) => Ok(format!("{key}={path}")),
        None => Err(Error::invalid(
            format!(
                "a container cannot be given {}",
                quoted(&path.to_string_lossy())
            ),
            "rename it, in UTF-8 and with no control character; for nerdctl, also no comma, quote or colon",
        )),
    };
    Ok(format!(
        "--mount=type=bind,{},{}{}",
        field("source", source)?,
        field("target", target)?,
        if writable { "" } else { ",readonly" }
    ))
}
