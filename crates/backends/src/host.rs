//! No confinement: the guest as a plain child process. Only the timeout and the output limit apply.

use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::time::Duration;
use std::{fs, io};

use shutfast_api::{BackendName, Enforcement, Error, Feature, Grants, Guarantee, Held, Isolation};
use shutfast_guest::GuestContext;
use shutfast_launcher::{EntryPoint, SpawnMode, SpawnRequest};
use shutfast_meter::{CheckReason, LimitStatus, ProcessTable};
use shutfast_sys::process::Child;
use tempfile::TempDir;

use crate::backend::{Backend, Launch, Verifier};
use crate::capabilities::{Capabilities, ProgramSource};
use crate::spec::{SandboxSpec, Workspace};
use crate::verified::{InstanceHandle, Layout, Verified};

const END_TIMEOUT: Duration = Duration::from_secs(2);
const INHERITED: [&str; 4] = ["PATH", "HOME", "USER", "LOGNAME"];

pub(crate) const ENTRY_POINT: EntryPoint = EntryPoint {
    name: "host",
    namespaces: 0,
    main: run_guest,
};

/// The guest ends its workloads when the channel closes.
fn run_guest(channel: UnixStream, detached: io::Result<()>) -> i32 {
    match detached.and_then(|()| guest_context()) {
        Ok(context) => shutfast_guest::serve(channel, context),
        // The host sees the channel close, and reports that.
        Err(_) => 1,
    }
}

fn guest_context() -> io::Result<GuestContext> {
    rustix::process::set_child_subreaper(Some(rustix::process::getpid()))?;
    ProcessTable::on_host(None).map(GuestContext::new)
}

struct HostInstance {
    guest: Child,
    channel: UnixStream,
    scratch: TempDir,
}

pub(crate) struct Unconfined;

impl Backend for Unconfined {
    fn capabilities(&self) -> Capabilities {
        Capabilities {
            confines: false,
            makes_namespaces: false,
            programs: ProgramSource::Host,
            is_local: true,
            allow_list: false,
            terminal: true,
            preload: false,
            pooled: false,
            layers: false,
            own_generations: None,
        }
    }

    fn start<'a>(&'a self, launch: &Launch<'a>) -> Result<Verifier<'a>, Error> {
        let verified = spawn(launch.spec, launch.host.spawn_mode()).map_err(|error| {
            Error::unavailable(
                format_args!("could not start a process on the host: {error}"),
                "check TMPDIR and ulimit",
            )
        })?;
        Ok(Box::new(|| Ok(verified)))
    }
}

fn spawn(spec: SandboxSpec, spawn_mode: SpawnMode) -> io::Result<Verified> {
    let scratch = tempfile::Builder::new().prefix("shutfast-").tempdir()?;
    let (guest, channel) = SpawnRequest::new(spawn_mode, ENTRY_POINT).spawn()?;
    let handle = HostInstance {
        guest,
        channel: channel.try_clone()?,
        scratch,
    };
    let workspace = match spec.workspace {
        Workspace::Folder { path, .. } => path.to_owned(),
        Workspace::Layered { .. } => return Err(io::ErrorKind::Unsupported.into()),
        Workspace::Scratch => handle.scratch.path().join("workspace"),
    };
    fs::create_dir_all(&workspace)?;
    let mut env = Vec::new();
    for name in INHERITED {
        // A variable that is unset, or is not UTF-8, is not passed on.
        if let Ok(value) = std::env::var(name) {
            env.push((name.to_owned(), value));
        }
    }
    let everything = || vec!["/".to_owned()];
    Ok(Verified {
        channel,
        enforcement: Enforcement {
            backend: BackendName::Host,
            isolation: Isolation::None,
            waived: Guarantee::ALL.into(),
            caveats: vec!["the code runs on the host with all of the caller's rights".into()],
            policy_digest: spec.policy.digest(),
            guarantees: Guarantee::ALL
                .iter()
                .map(|guarantee| (*guarantee, Held::NOT))
                .collect(),
            cpu_time: None,
            cpu_sharing: None,
            features: vec![Feature::Loopback, Feature::UnixSockets, Feature::Terminal],
            grants: Grants {
                read: everything(),
                write: everything(),
                ..Grants::default()
            },
            workspace: workspace.to_string_lossy().into_owned(),
            warm: false,
        },
        layout: Layout {
            is_system_writable: false,
            workspace,
            scripts: handle.scratch.path().join("scripts"),
            env,
        },
        handle: Box::new(handle),
        proxy_listener: None,
        read_only: Vec::new(),
    })
}

impl InstanceHandle for HostInstance {
    fn check_limits(&mut self, _: CheckReason) -> io::Result<LimitStatus> {
        Ok(LimitStatus::Within(Duration::from_secs(1)))
    }

    /// Only the guest knows its workloads, and it ends them when its channel closes.
    fn kill(&self) -> io::Result<()> {
        self.channel.shutdown(Shutdown::Both)
    }
}

impl Drop for HostInstance {
    fn drop(&mut self) {
        let ended = self
            .kill()
            .and_then(|()| self.guest.ends_within(END_TIMEOUT));
        if !matches!(ended, Ok(true)) {
            eprintln!(
                "shutfast: some of the workload's processes may still be running on the host"
            );
        }
    }
}
