//! The host's handle on a template.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::Duration;

use rustix::event::PollFlags;
use rustix::fs::{Mode, OFlags};
use shutfast_api::text::{quoted, visible};
use shutfast_api::{Error, Guarantee};
use shutfast_launcher::cgroup::HostCgroups;
use shutfast_launcher::error::{SetupContext, namespaces_denied};
use shutfast_launcher::identity::Identity;
use shutfast_launcher::reply::{first_error, recv_reply};
use shutfast_launcher::system_paths::SYSTEM_FOLDERS;
use shutfast_launcher::{ResolvedGrants, SpawnMode, SpawnRequest};
use shutfast_policy::Policy;
use shutfast_protocol::wire;
use shutfast_sys::process::Child;
use shutfast_sys::{is_ready, procfs};
use shutfast_system::{CopyLock, SystemView};

use super::setup::{ENTRY_POINT, TemplatePlan};
use crate::grant_access::can_idmap;
use crate::machine::{self, MachineSize};

const IMPORT_TIMEOUT: Duration = Duration::from_secs(120);
const FORK_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_MESSAGE_BYTES: usize = 4096;

pub struct Preload<'a> {
    pub python: &'a Path,
    pub env: Vec<(String, String)>,
    /// Every host path that any sandbox can write. The template is shown none of them.
    pub writable: &'a [PathBuf],
}

/// A Python process that has done its imports. Dropping this ends it, but the sandboxes that it has forked into go on.
pub struct Template {
    process: Child,
    socket: UnixStream,
    /// This is held while a request is written, so that two cannot interleave.
    request_lock: std::sync::Mutex<()>,
    user_namespace: OwnedFd,
    _system_copy: Option<CopyLock>,
}

impl Template {
    /// Returns once it has imported the policy's `preload`.
    pub fn start(
        policy: &Policy,
        grants: &ResolvedGrants,
        cgroups: &HostCgroups,
        preload: Preload,
    ) -> Result<Self, Error> {
        // A path that does not exist yet cannot be resolved, and is compared as it is written.
        let writable: Vec<_> = preload
            .writable
            .iter()
            .map(|path| path.canonicalize().unwrap_or(path.clone()))
            .collect();
        let overlapped = |path: &Path| {
            writable
                .iter()
                .find(|each| each.starts_with(path) || path.starts_with(each))
        };
        let own = [
            preload.python.canonicalize().unwrap_or_default(),
            preload.python.into(),
        ];
        let own = own.iter().filter_map(|python| python.parent()?.parent());
        if let Some(path) = own
            .chain(SYSTEM_FOLDERS.map(Path::new))
            .filter(|path| path.parent().is_some())
            .find_map(overlapped)
        {
            return Err(Error::invalid(
                format!(
                    "nothing ran: python.preload would import from {}, which code can write",
                    quoted(&path.to_string_lossy())
                ),
                "keep the interpreter and its packages outside every writable folder",
            ));
        }
        let read_only_grants = grants
            .grants
            .iter()
            .filter(|grant| !grant.writable && overlapped(grant.source.as_ref()).is_none());
        let private_network = policy.requires(Guarantee::Network);
        let system =
            SystemView::new(grants, private_network).context("choose the system's files")?;
        let mut plan = TemplatePlan {
            own_user: None,
            machine: machine::view(&MachineSize::of(policy, cgroups)?)?,
            grants: read_only_grants.cloned().collect(),
            links: grants.links.clone(),
            system: system.entries,
            private_network,
            python: preload.python.into(),
            modules: policy.preload.clone(),
            env: preload.env,
        };
        let started = SpawnRequest::new(SpawnMode::Exec, ENTRY_POINT).spawn();
        let (process, socket) =
            started.map_err(|error| namespaces_denied("make the template's namespaces", error))?;
        let identity = Identity::choose(process.id()).context("choose the template's user")?;
        plan.own_user = identity.is_separate().then_some(identity.uid);
        let mut mounts = Vec::new();
        if identity.is_separate() && can_idmap().context("read root's capabilities")? {
            // Each instance reports the caveats of its own grants, so the template's are not kept.
            mounts = identity.open_as_owner(&plan.grants, &mut Vec::new())?;
        }
        let mounts: Vec<_> = mounts.iter().map(AsFd::as_fd).collect();
        let supply = || {
            let folder = format!("/proc/{}", process.id().as_raw_pid());
            let folder = rustix::fs::open(folder, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
            map_unchanged(folder.as_fd())?;
            let user_namespace = rustix::fs::openat(
                &folder,
                "ns/user",
                OFlags::RDONLY | OFlags::CLOEXEC,
                Mode::empty(),
            )?;
            socket.set_write_timeout(Some(FORK_TIMEOUT))?;
            wire::send(&socket, &plan, &mounts)?;
            Ok::<_, io::Error>(user_namespace)
        };
        let user_namespace = supply()
            .context("set up the template")
            .map_err(|own| first_error(&socket, own))?;
        recv_reply::<()>(&socket)?;
        let error_text = match receive_text(&socket, IMPORT_TIMEOUT) {
            Ok((error_text, _)) => error_text,
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                "it took over two minutes".into()
            }
            Err(_) => "Python ended during an import, or is not 3.9 or later with ctypes".into(),
        };
        if !error_text.is_empty() {
            return Err(Error::invalid(
                format!("nothing ran: python.preload failed: {error_text}"),
                "name only modules that python.interpreter can import, from folders that code cannot write",
            ));
        }
        Ok(Self {
            process,
            socket,
            request_lock: ().into(),
            user_namespace,
            _system_copy: system.lock,
        })
    }

    /// A template sends nothing once it is ready, so a readable socket means that it has ended.
    pub fn is_alive(&self) -> bool {
        is_ready(&self.socket, PollFlags::IN, Duration::ZERO).is_ok_and(|ready| !ready)
    }

    /// Ends it, so that it is replaced.
    pub(super) fn discard(&self) -> io::Result<()> {
        self.process.kill()
    }

    pub(crate) fn user_namespace(&self) -> BorrowedFd<'_> {
        self.user_namespace.as_fd()
    }

    pub(super) fn request_fork(&self, request: &str, files: &[BorrowedFd]) -> io::Result<()> {
        let _guard = self
            .request_lock
            .lock()
            .map_err(|_| io::ErrorKind::BrokenPipe)?;
        let length = (request.len() as u32).to_le_bytes();
        wire::send_bytes(&self.socket, &[&length, request.as_bytes()].concat(), files)
    }
}

/// One message of text from the template or a fork of it, which no workload has yet touched.
pub(super) fn receive_text(
    socket: &UnixStream,
    timeout: Duration,
) -> io::Result<(String, Vec<OwnedFd>)> {
    socket.set_read_timeout(Some(timeout))?;
    let (text, files) = wire::receive_bytes(socket, MAX_MESSAGE_BYTES)?;
    socket.set_read_timeout(None)?;
    Ok((visible(&String::from_utf8_lossy(&text)), files))
}

/// A fork sends its filter's listener first, so that it has closed that by the time it says who it is.
pub(super) fn receive_from_fork(socket: &UnixStream) -> io::Result<(String, Vec<OwnedFd>)> {
    let (error_text, listener) = receive_text(socket, FORK_TIMEOUT)?;
    if !error_text.is_empty() {
        return Ok((error_text, listener));
    }
    let (pid, _) = receive_text(socket, FORK_TIMEOUT)?;
    Ok((pid, listener))
}

/// Gives a new user namespace every id that a sandbox could get, each as itself.
fn map_unchanged(process: BorrowedFd) -> io::Result<()> {
    let own = Identity::choose(rustix::process::getpid())?;
    let map = |id| match own.is_separate() {
        true => own
            .ranges
            .iter()
            .map(|(first, count)| format!("{first} {first} {count}\n"))
            .collect(),
        false => format!("{id} {id} 1"),
    };
    if !own.is_separate() {
        procfs::write_at(process, "setgroups", "deny")?;
    }
    procfs::write_at(process, "uid_map", &map(own.uid))?;
    procfs::write_at(process, "gid_map", &map(own.gid))
}
