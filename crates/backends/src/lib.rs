//! Back ends, one module each. A back end makes a box and returns proof and a channel to its guest.

mod contained;
mod engines;
mod host;
mod jailed;
mod kubernetes;
mod landlock;
mod native;
mod own_binary;
mod remote;
mod settings;

use std::ffi::OsStr;
use std::io;
use std::net::TcpListener;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};

pub use shutfast_jail::warm::{Company, Preload, Template};
use shutfast_jail::{Birth, Cgroups, MIDWIFE, Visible, container};
pub use shutfast_jail::{
    Check, Occasion, PROXY, Trail, disk_ceiling, is_shown_to_all, remove_tree,
};
use shutfast_policy::{Backend, Code, Enforcement, Guarantee, Overlays, Policy, Refusal};

use crate::settings::{check_settings, no_allow_list};

/// Whether an engine is installed and answers.
pub fn reach_engine(engine: Backend) -> Result<(), Refusal> {
    engines::reach(engine)
}

/// In the order that `auto` tries them.
pub const ENGINES: [Backend; 3] = [Backend::Docker, Backend::Podman, Backend::Nerdctl];

/// What the operator has decided for every sandbox of this process.
pub struct Backends {
    /// From then on this process does not fork.
    may_have_threads: AtomicBool,
    is_server: bool,
    /// The `host` back end may be used.
    unsafe_host: bool,
    cgroups: OnceLock<Result<Cgroups, Refusal>>,
    engines: engines::Engines,
    cluster: kubernetes::Cluster,
}

/// What goes into a box beyond its policy. Never chosen by a request.
#[derive(Clone, Copy, Default)]
pub struct Additions<'a> {
    /// The folders of interpreters that the operator named.
    pub implicit_reads: &'a [PathBuf],
    /// The repository of a workspace that is a linked worktree. It is writable.
    pub repository: Option<&'a Path>,
    pub overlays: Option<&'a Overlays>,
    /// The config file and the like, which no grant may overlap.
    pub private: &'a [PathBuf],
    /// The workspace, unless the policy has one. It counts toward the disk limit. It and the two folders
    /// above it must be the server's own, since `landlock` may change their owner or mode.
    pub lasting_workspace: Option<&'a Path>,
    /// The box is `native`, and a fork of this waits in it.
    pub warm: Option<(&'a Template, Company)>,
    /// `native` has held this policy before, so its failure is a fault to report, and `auto` tries no other.
    pub was_native: bool,
}

/// The first arguments with which shutfast starts itself inside a container or a pod.
const GUEST: &str = "__guest";
const POD_GUEST: &str = "__pod-guest";
const POD_INSTALL: &str = "__pod-install";
const POD_HOLD: &str = "__pod-hold";
const POD_RELAY: &str = "__pod-relay";

/// If the binary's first argument names a part that back ends give it, plays that and returns the exit status.
pub fn play_part(first_argument: &OsStr) -> Option<io::Result<u8>> {
    let done = match first_argument.to_str()? {
        MIDWIFE => shutfast_jail::midwife(shutfast_guest::serve),
        POD_INSTALL => own_binary::install(),
        POD_HOLD => container::hold(),
        POD_RELAY => container::relay(),
        part @ (GUEST | POD_GUEST) => {
            return Some(
                shutfast_guest::serve_in_container(part == POD_GUEST).map(|status| status as u8),
            );
        }
        _ => return None,
    };
    Some(done.map(|()| 0))
}

/// A box whose guest waits for orders. Only [`Backends::open`] makes one, and only if the back end
/// confirmed every guarantee that the policy requires, or is `host` and the operator has allowed that.
#[non_exhaustive]
pub struct Proven {
    pub channel: UnixStream,
    pub enforcement: Enforcement,
    pub layout: Layout,
    pub keeper: Box<dyn Keeper>,
    /// A socket that listens at [`PROXY`] inside. Without one, connections come through the channel.
    pub proxy_door: Option<TcpListener>,
}

/// Where things are, as the workload sees them.
pub struct Layout {
    pub workspace: PathBuf,
    /// A private folder for source code.
    pub scripts: PathBuf,
    pub env: Vec<(String, String)>,
}

/// The box from outside. Dropping it ends everything in the box and waits for that.
pub trait Keeper: Send {
    fn check_limits(&mut self, occasion: Occasion) -> io::Result<Check>;
    /// As last measured, where the disk limit is supervised.
    fn disk_used(&self) -> Option<u64> {
        None
    }
    /// False only if nothing can use more until the guest is given an order.
    fn needs_watching(&self) -> io::Result<bool> {
        Ok(false)
    }
    /// A host process that lives as long as anything in the box does, if there is one.
    fn process_id(&self) -> Option<u32> {
        None
    }
    /// How many forks the process limit has refused, as far as is known.
    fn refused_forks(&self) -> io::Result<u64> {
        Ok(0)
    }
    /// Starts to end everything in the box.
    fn kill(&self) -> io::Result<()>;
}

impl Backends {
    pub fn new(unsafe_host: bool) -> Self {
        Self {
            may_have_threads: false.into(),
            is_server: false,
            unsafe_host,
            cgroups: OnceLock::new(),
            engines: Default::default(),
            cluster: Default::default(),
        }
    }

    /// For a server, which has threads and lasts. Like any that opens a second box, its binary must call
    /// [`play_part`].
    pub fn for_threads(self) -> Self {
        Self {
            may_have_threads: true.into(),
            is_server: true,
            ..self
        }
    }

    fn birth(&self) -> Birth {
        if self.may_have_threads.load(Ordering::Relaxed) {
            Birth::Exec
        } else {
            Birth::Fork(shutfast_guest::serve)
        }
    }

    /// `meanwhile` is called while the box is being made, from when this process may have threads.
    /// Also returns the protected paths that read-only mounts hold.
    pub fn open(
        &self,
        policy: &Policy,
        additions: Additions,
        meanwhile: impl FnOnce(),
    ) -> Result<(Proven, Vec<PathBuf>), Refusal> {
        check_settings(policy)?;
        let mut granted = policy.clone();
        granted
            .write
            .extend(additions.repository.map(Path::to_owned));
        let mut visible = Visible::resolve(&granted, additions.implicit_reads, additions.private)?;
        let no_overlays = Overlays::default();
        let overlays = additions.overlays.unwrap_or(&no_overlays);
        let lasting = additions
            .lasting_workspace
            .filter(|_| policy.workspace.is_none());
        if let Some(folder) = lasting {
            visible = visible.with_lasting_workspace(folder);
        }
        match policy.backend {
            Backend::Host if self.unsafe_host => {
                let proven = host::open(policy, lasting, self.birth())?;
                meanwhile();
                Ok((proven, Vec::new()))
            }
            Backend::Host => Err(Refusal::invalid(
                "nothing ran: the `host` back end confines nothing",
                "add --unsafe-host if the code is as trusted as you are, or choose another back end",
            )),
            _ if policy.has_own_system() => {
                meanwhile();
                let visible = visible.mounted_by_engine(overlays)?;
                let mut proven = self.open_elsewhere(policy, &visible, lasting)?;
                if policy.workspace.is_some() {
                    proven.enforcement.workspace =
                        visible.workspace_inside.to_string_lossy().into_owned();
                    proven.layout.workspace = visible.workspace_inside;
                }
                Ok((proven, visible.read_only))
            }
            _ => self.open_confined(policy, &visible, overlays, additions, meanwhile),
        }
    }

    pub fn start_template(
        &self,
        policy: &Policy,
        additions: Additions,
        preload: Preload,
    ) -> Result<Template, Refusal> {
        if policy.has_own_system() || !matches!(policy.backend, Backend::Auto | Backend::Native) {
            return Err(Refusal::invalid(
                "nothing ran: only the `native` back end can preload",
                "remove --preload",
            ));
        }
        // Under cgroup v2, this process must be alone when it looks.
        let cgroups = self
            .cgroups
            .get_or_init(Cgroups::find)
            .as_ref()
            .map_err(Refusal::clone)?;
        let visible = Visible::resolve(policy, additions.implicit_reads, additions.private)?;
        let no_overlays = Overlays::default();
        let mounted = visible.mounted_natively(additions.overlays.unwrap_or(&no_overlays))?;
        Template::start(policy, &mounted, cgroups, preload)
    }

    fn open_elsewhere(
        &self,
        policy: &Policy,
        visible: &Visible,
        lasting: Option<&Path>,
    ) -> Result<Proven, Refusal> {
        let is_server = self.is_server;
        let open = |backend| {
            let proven = match backend {
                Backend::Remote => remote::open(policy),
                Backend::Kubernetes => self.cluster.open(policy, is_server),
                engine => self
                    .engines
                    .open(engine, policy, visible, lasting, is_server),
            }?;
            check_complete(policy, &proven.enforcement).map(|()| proven)
        };
        if policy.backend != Backend::Auto {
            return open(policy.backend);
        }
        let mut passed_over = Vec::new();
        for engine in ENGINES {
            match open(engine) {
                Err(refusal) if refusal.code == Code::IsolationUnavailable => {
                    passed_over.push((engine, refusal))
                }
                opened => {
                    let why = passed_over.iter().map(|(engine, refusal)| {
                        format!("`{engine}` was passed over: {}", refusal.cause())
                    });
                    let mut proven = opened?;
                    proven.enforcement.caveats.splice(..0, why);
                    return Ok(proven);
                }
            }
        }
        let each = |say: fn(&Refusal) -> &str| {
            passed_over
                .iter()
                .map(|(engine, refusal)| format!("{engine}: {}", say(refusal)))
                .collect::<Vec<_>>()
                .join(". ")
        };
        let cause = format!(
            "no container engine could prove the policy. {}",
            each(Refusal::cause)
        );
        Err(Refusal::unavailable(cause, each(|refusal| &refusal.remedy)))
    }

    fn open_confined(
        &self,
        policy: &Policy,
        visible: &Visible,
        overlays: &Overlays,
        Additions {
            warm, was_native, ..
        }: Additions,
        meanwhile: impl FnOnce(),
    ) -> Result<(Proven, Vec<PathBuf>), Refusal> {
        let cgroups = self
            .cgroups
            .get_or_init(Cgroups::find)
            .as_ref()
            .map_err(Refusal::clone)?;
        let mut meanwhile = Some(meanwhile);
        let mut open = |backend| {
            let once = || {
                self.may_have_threads.store(true, Ordering::Relaxed);
                meanwhile
                    .take()
                    .into_iter()
                    .for_each(|meanwhile| meanwhile());
            };
            let (proven, read_only) = if backend == Backend::Landlock {
                (
                    landlock::open(policy, visible, overlays, cgroups, self.birth(), once)?,
                    Vec::new(),
                )
            } else {
                let mounted = visible.mounted_natively(overlays)?;
                (
                    native::open(policy, &mounted, cgroups, self.birth(), warm, once)?,
                    mounted.read_only,
                )
            };
            check_complete(policy, &proven.enforcement).map(|()| (proven, read_only))
        };
        match open(policy.backend) {
            Err(first)
                if policy.backend == Backend::Auto
                    && warm.is_none()
                    && !was_native
                    && first.code == Code::IsolationUnavailable =>
            {
                let (mut proven, read_only) =
                    open(Backend::Landlock).map_err(|second| neither(&first, &second))?;
                proven
                    .enforcement
                    .caveats
                    .insert(0, format!("`native` was passed over: {}", first.cause()));
                Ok((proven, read_only))
            }
            opened => opened,
        }
    }
}

fn neither(native: &Refusal, landlock: &Refusal) -> Refusal {
    if native == landlock {
        return native.clone();
    }
    Refusal::unavailable(
        format_args!(
            "no back end could prove the policy. native: {}. landlock: {}",
            native.cause(),
            landlock.cause()
        ),
        format!(
            "for native, {}. For landlock, {}",
            native.remedy, landlock.remedy
        ),
    )
}

fn check_complete(policy: &Policy, enforcement: &Enforcement) -> Result<(), Refusal> {
    let held = |guarantee| {
        enforcement
            .guarantees
            .get(guarantee)
            .is_some_and(|held| held.enforced)
    };
    match Guarantee::ALL
        .iter()
        .find(|guarantee| policy.requires(**guarantee) && !held(guarantee))
    {
        None => Ok(()),
        Some(missing) => Err(Refusal::unavailable(
            format_args!(
                "the `{}` back end cannot hold `{missing}` here",
                enforcement.backend
            ),
            format!(
                "run `shutfast doctor` for the fix, or accept the risk with `--waive {missing}`"
            ),
        )),
    }
}
