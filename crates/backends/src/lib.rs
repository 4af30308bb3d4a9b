//! Back ends, one module each. A back end makes a box and returns proof and a channel to its guest.

mod host;
mod jailed;
mod landlock;
mod native;

use std::io;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};

use shutfast_jail::{Birth, Cgroups, Visible};
pub use shutfast_jail::{Check, MIDWIFE, Occasion, Trail, disk_ceiling, is_shown_to_all, remove_tree};
use shutfast_policy::{Backend, Code, Enforcement, Guarantee, Policy, Refusal};

/// What the operator has decided for every sandbox of this process.
pub struct Backends {
    /// From then on this process does not fork.
    may_have_threads: AtomicBool,
    /// The `host` back end may be used.
    unsafe_host: bool,
    cgroups: OnceLock<Result<Cgroups, Refusal>>,
}

/// What goes into a box beyond its policy. Never chosen by a request.
#[derive(Clone, Copy, Default)]
pub struct Additions<'a> {
    /// The folders of interpreters that the operator named.
    pub implicit_reads: &'a [PathBuf],
    /// The config file and the like, which no grant may overlap.
    pub private: &'a [PathBuf],
    /// The workspace, unless the policy has one. It counts toward the disk limit. It and the two folders
    /// above it must be the server's own, since `landlock` may change their owner or mode.
    pub lasting_workspace: Option<&'a Path>,
}

pub fn midwife() -> io::Result<()> {
    shutfast_jail::midwife(shutfast_guest::serve)
}

/// A box whose guest waits for orders. Only [`Backends::open`] makes one, and only if the back end
/// confirmed every guarantee that the policy requires.
#[non_exhaustive]
pub struct Proven {
    pub channel: UnixStream,
    pub enforcement: Enforcement,
    pub layout: Layout,
    pub keeper: Box<dyn Keeper>,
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
    fn disk_used(&self) -> Option<u64>;
    /// False only if nothing can use more until the guest is given an order.
    fn needs_watching(&self) -> io::Result<bool>;
    /// How many forks the process limit has refused, as far as is known.
    fn refused_forks(&self) -> io::Result<u64>;
    /// Starts to end everything in the box.
    fn kill(&self) -> io::Result<()>;
}

impl Backends {
    pub fn new(unsafe_host: bool) -> Self {
        Self { may_have_threads: false.into(), unsafe_host, cgroups: OnceLock::new() }
    }

    /// For a process with threads. Like any that opens a second box, its binary must call [`midwife`]
    /// when started with [`MIDWIFE`].
    pub fn for_threads(self) -> Self {
        Self { may_have_threads: true.into(), ..self }
    }

    fn birth(&self) -> Birth {
        if self.may_have_threads.load(Ordering::Relaxed) {
            Birth::Exec
        } else {
            Birth::Fork(shutfast_guest::serve)
        }
    }

    /// `meanwhile` is called while the box is being made, from when this process may have threads.
    pub fn open(
        &self,
        policy: &Policy,
        additions: Additions,
        meanwhile: impl FnOnce(),
    ) -> Result<Proven, Refusal> {
        if !policy.allow_hosts.is_empty() {
            return Err(Refusal::unavailable(
                "this version cannot limit the network to a list of hosts",
                "remove --allow-host and network.allow; `--waive network` opens the whole network",
            ));
        }
        let mut visible = Visible::resolve(policy, additions.implicit_reads, additions.private)?;
        let lasting = additions.lasting_workspace.filter(|_| policy.workspace.is_none());
        if let Some(folder) = lasting {
            visible = visible.with_lasting_workspace(folder);
        }
        match policy.backend {
            Backend::Host if self.unsafe_host => {
                host::open(policy, lasting, self.birth()).inspect(|_| meanwhile())
            }
            Backend::Host => Err(Refusal::invalid(
                "nothing ran: the `host` back end confines nothing",
                "add --unsafe-host if the code is as trusted as you are, or choose another back end",
            )),
            _ => self.open_confined(policy, &visible, meanwhile),
        }
    }

    fn open_confined(
        &self,
        policy: &Policy,
        visible: &Visible,
        meanwhile: impl FnOnce(),
    ) -> Result<Proven, Refusal> {
        let cgroups = self.cgroups.get_or_init(Cgroups::find).as_ref().map_err(Refusal::clone)?;
        let mut meanwhile = Some(meanwhile);
        let mut open = |backend| {
            let once = || {
                self.may_have_threads.store(true, Ordering::Relaxed);
                meanwhile.take().into_iter().for_each(|meanwhile| meanwhile());
            };
            let proven = match backend {
                Backend::Landlock => landlock::open(policy, visible, cgroups, self.birth(), once),
                _ => native::open(policy, visible, cgroups, self.birth(), once),
            }?;
            check_complete(policy, &proven.enforcement).map(|()| proven)
        };
        match open(policy.backend) {
            Err(first) if policy.backend == Backend::Auto && first.code == Code::IsolationUnavailable => {
                let mut proven = open(Backend::Landlock).map_err(|second| neither(&first, &second))?;
                proven.enforcement.caveats.insert(0, format!("`native` was passed over: {}", first.cause()));
                Ok(proven)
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
        format!("for native, {}. For landlock, {}", native.remedy, landlock.remedy),
    )
}

fn check_complete(policy: &Policy, enforcement: &Enforcement) -> Result<(), Refusal> {
    let held = |guarantee| enforcement.guarantees.get(guarantee).is_some_and(|held| held.enforced);
    match Guarantee::ALL.iter().find(|guarantee| policy.requires(**guarantee) && !held(guarantee)) {
        None => Ok(()),
        Some(missing) => Err(Refusal::unavailable(
            format_args!("the `{}` back end cannot hold `{missing}` here", enforcement.backend),
            format!("run `shutfast doctor` for the fix, or accept the risk with `--waive {missing}`"),
        )),
    }
}
