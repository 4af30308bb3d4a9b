//! The command line that asks an engine for a locked-down container.

use std::ffi::{OsStr, OsString};
use std::path::Path;

use shutfast_api::text::quoted;
use shutfast_api::{BackendName, Error, Guarantee};
use shutfast_policy::Policy;

use super::client::{EngineClient, NO_DEFAULT_MOUNTS, NO_HEALTH_CHECK};
use super::disk::DiskShares;
use super::owner::owner_label;
use crate::container::{OWN_FOLDER, OwnBinary, Staged, max_tasks};

/// gVisor's own threads count against the engine's limit, and reaching that crashes it.
const RUNTIME_THREADS: u64 = 1024;

pub(super) fn run(
    client: &EngineClient,
    name: &str,
    policy: &Policy,
    staged: &Staged,
    shares: &DiskShares,
    own: &OwnBinary,
) -> Result<Vec<OsString>, Error> {
    let engine = client.engine;
    let limits = &policy.limits;
    let Staged { uid, gid, .. } = staged;
    let always = "run --rm --interactive --pull=never --read-only --cap-drop=ALL --security-opt=no-new-privileges \
                  --log-driver=none --ipc=private --workdir=/ --env=LD_PRELOAD= --env=LD_AUDIT=";
    let mut words: Vec<String> = always.split_whitespace().map(Into::into).collect();
    words.extend([
        format!("--name={name}"),
        format!("--label={}", owner_label()),
        format!("--user={uid}:{gid}"),
    ]);
    // Docker and nerdctl look for their detach keys only on a terminal. Podman also looks in a pipe, and holds
    // back a byte of the channel that could be the first of them.
    let own_flags: &[&str] = match engine {
        BackendName::Docker => &[NO_HEALTH_CHECK, "--init=false"],
        BackendName::Podman => &[
            NO_HEALTH_CHECK,
            NO_DEFAULT_MOUNTS,
            "--detach-keys=",
            "--read-only-tmpfs=false",
            "--http-proxy=false",
            "--image-volume=ignore",
        ],
        _ => &[NO_HEALTH_CHECK],
    };
    words.extend(own_flags.iter().map(|flag| (*flag).into()));
    if engine == BackendName::Podman && !rustix::process::geteuid().is_root() {
        words.push("--userns=keep-id".into());
    }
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
    if let Some(runtime) = &policy.runtime {
        words.push(format!("--runtime={runtime}"));
    }
    if policy.requires(Guarantee::Network) {
        words.extend(["--network=none".into(), "--hostname=localhost".into()]);
    } else {
        words.push("--network=host".into());
    }
    if policy.requires(Guarantee::Memory) {
        words.extend(["memory", "memory-swap"].map(|flag| format!("--{flag}={}", limits.memory.0)));
    }
    if policy.requires(Guarantee::Pids) {
        words.push(format!("--pids-limit={}", engine_tasks(policy)));
    } else {
        words.push("--pids-limit=-1".into());
    }
    if policy.requires(Guarantee::Cpu)
        && let Some(cpus) = limits.cpus
    {
        words.push(format!("--cpus={cpus}"));
    }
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
    const MIN_TASKS: u64 = 16;
    if policy.runtime.is_some() {
        max_tasks(policy) * 4 + RUNTIME_THREADS
    } else {
        max_tasks(policy).max(MIN_TASKS)
    }
}

/// The option for one bind mount. Its value is a line of CSV, but nerdctl does not understand quoting.
fn bind(
    engine: BackendName,
    source: &OsStr,
    target: &OsStr,
    writable: bool,
) -> Result<String, Error> {
    let cannot_be_written =
        |c: char| c.is_control() || engine == BackendName::Nerdctl && ",\":".contains(c);
    let field = |key, path: &OsStr| match path
        .to_str()
        .filter(|path| !path.contains(cannot_be_written))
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
