//! The host's handle on a template.

use std::ffi::OsStr;
use std::fmt::Display;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::event::PollFlags;
use rustix::fs::CWD;
use shutfast_api::text::{quoted, visible};
use shutfast_api::{Error, Guarantee, Size};
use shutfast_launcher::cgroup::HostCgroups;
use shutfast_launcher::error::{SetupContext, namespaces_denied};
use shutfast_launcher::identity::Identity;
use shutfast_launcher::reply::{first_error, recv_reply};
use shutfast_launcher::system_paths::SYSTEM_FOLDERS;
use shutfast_launcher::{Grant, ResidentRequest, ResolvedGrants, Spawned};
use shutfast_policy::Policy;
use shutfast_protocol::wire;
use shutfast_sys::process::Child;
use shutfast_sys::{is_ready, procfs};
use shutfast_system::is_system_path;
use shutfast_system::{CopyLock, SystemView, WatchList, may_show};

use super::setup::{ENTRY_POINT, TemplatePlan};
use crate::grant_access::can_idmap;
use crate::machine::{self, MachineSize};
use crate::resident::ResidentLauncher;

const IMPORT_TIMEOUT: Duration = Duration::from_secs(120);
const MEMORY_CHECK_INTERVAL: Duration = Duration::from_millis(10);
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
    /// Its interpreter and the folders on its `sys.path`.
    installation: WatchList,
    // Fields are dropped in order, and a launcher must outlast what it has started.
    launcher: Arc<ResidentLauncher>,
    _system_copy: Option<CopyLock>,
}

impl Template {
    /// Returns once it has imported the policy's `preload`.
    pub(crate) fn start(
        launcher: ResidentLauncher,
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
        let is_shown_all = plan.grants.len() == grants.grants.len();
        if policy.preload.is_empty() && !is_shown_all {
            return Err(Error::invalid(
                "another profile can write to a folder that this one reads",
                "keep the two apart",
            ));
        }
        let request = ResidentRequest::plain(ENTRY_POINT);
        let started = launcher.process.spawn(request, None);
        let Spawned {
            process,
            channel: socket,
            ..
        } = started.map_err(|error| namespaces_denied("make the template's namespaces", error))?;
        let identity = Identity::choose(process.id()).context("choose the template's user")?;
        plan.own_user = identity.is_separate().then_some(identity.uid);
        let mut mounts = Vec::new();
        if identity.is_separate() && can_idmap().context("read root's capabilities")? {
            // Each instance reports the caveats of its own grants, so the template's are not kept.
            mounts = identity.open_as_owner(&plan.grants, &mut Vec::new())?;
        }
        let mounts: Vec<_> = mounts.iter().map(AsFd::as_fd).collect();
        socket
            .set_write_timeout(Some(FORK_TIMEOUT))
            .and_then(|()| wire::send(&socket, &plan, &mounts))
            .context("set up the template")
            .map_err(|own| first_error(&socket, own))?;
        recv_reply::<()>(&socket)?;
        let max_memory = policy
            .requires(Guarantee::Memory)
            .then_some(policy.limits.memory);
        supervise_imports(&process, &socket, max_memory)?;
        let error_text = match receive_text(&socket) {
            Ok((error_text, _)) => error_text,
            Err(_) => "Python ended during an import, or is not 3.9 or later with ctypes".into(),
        };
        if !error_text.is_empty() {
            let remedy = "name only modules that python.interpreter can import, from folders that code cannot write";
            return Err(preload_failed(error_text, remedy));
        }
        let (paths, _) = wire::receive_bytes(&socket, MAX_MESSAGE_BYTES)
            .context("learn the template's search path")?;
        Ok(Self {
            process,
            socket,
            request_lock: ().into(),
            installation: watch(&paths, &plan.grants),
            launcher: Arc::new(launcher),
            _system_copy: system.lock,
        })
    }

    /// False once it has ended, or a package has been installed or removed since it started.
    pub fn is_current(&self) -> bool {
        // A template sends nothing once it is ready, so a readable socket means that it has ended.
        is_ready(&self.socket, PollFlags::IN, Duration::ZERO).is_ok_and(|ready| !ready)
            && self.launcher.is_alive()
            && self.installation.is_unchanged()
    }

    /// Ends it, so that it is replaced.
    pub(super) fn discard(&self) -> io::Result<()> {
        self.process.kill()
    }

    pub(crate) fn launcher(&self) -> &Arc<ResidentLauncher> {
        &self.launcher
    }

    pub(super) fn request_fork(&self, request: &[u8], files: &[BorrowedFd]) -> io::Result<()> {
        let _guard = self
            .request_lock
            .lock()
            .map_err(|_| io::ErrorKind::BrokenPipe)?;
        let length = (request.len() as u32).to_le_bytes();
        wire::send_bytes(&self.socket, &[&length, request].concat(), files)
    }
}

fn preload_failed(reason: impl Display, remedy: &str) -> Error {
    Error::invalid(
        format!("nothing ran: python.preload failed: {reason}"),
        remedy,
    )
}

/// Waits until the template has something to say. Only its imports can take time or memory.
fn supervise_imports(
    template: &Child,
    socket: &UnixStream,
    max_memory: Option<Size>,
) -> Result<(), Error> {
    let started = Instant::now();
    let path = format!("/proc/{}/status", template.id().as_raw_pid());
    loop {
        let is_done = is_ready(socket, PollFlags::IN, MEMORY_CHECK_INTERVAL)
            .context("wait for the template")?;
        let status = procfs::read_at(CWD, &path).context("measure the template's memory")?;
        // A process that has ended has no such line.
        let bytes = procfs::number(&status, "RssAnon:").unwrap_or(0) << 10;
        if let Some(max) = max_memory.filter(|max| bytes > max.0) {
            let reason = format!("it took more than the memory limit of {max}");
            return Err(preload_failed(reason, "raise the limit, or preload less"));
        }
        if is_done {
            return Ok(());
        }
        if started.elapsed() > IMPORT_TIMEOUT {
            return Err(preload_failed("it took over two minutes", "preload less"));
        }
    }
}

/// `paths` has one on each line. Those that are not the host's are left out.
fn watch(paths: &[u8], grants: &[Grant]) -> WatchList {
    let mut watched = WatchList::default();
    for path in paths.split(|byte| *byte == b'\n') {
        let path = Path::new(OsStr::from_bytes(path));
        let is_granted = grants.iter().any(|grant| path.starts_with(&grant.source));
        if is_granted || is_system_path(path) || may_show(path) {
            watched.add(path);
        }
    }
    watched
}

/// One message of text from the template or a fork of it, which no workload has yet touched.
fn receive_text(socket: &UnixStream) -> io::Result<(String, Vec<OwnedFd>)> {
    let (text, files) = wire::receive_bytes(socket, MAX_MESSAGE_BYTES)?;
    Ok((visible(&String::from_utf8_lossy(&text)), files))
}

/// A fork sends its filter's listener first, so that it has closed that by the time it says who it is.
pub(super) fn receive_from_fork(socket: &UnixStream) -> io::Result<(String, Vec<OwnedFd>)> {
    socket.set_read_timeout(Some(FORK_TIMEOUT))?;
    let (error_text, listener) = receive_text(socket)?;
    if !error_text.is_empty() {
        return Ok((error_text, listener));
    }
    let (pid, _) = receive_text(socket)?;
    Ok((pid, listener))
}
