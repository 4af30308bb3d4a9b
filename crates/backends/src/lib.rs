//! Back ends, one module each. A back end makes a box and returns proof and a channel to its guest.

mod host;
mod native;

use std::io;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::OnceLock;

pub use shutfast_jail::MemoryCheck;
use shutfast_jail::{Cgroups, Visible};
use shutfast_policy::{Backend, Enforcement, Guarantee, Policy, Refusal};

/// What the operator has decided for every sandbox of this process.
#[derive(Default)]
pub struct Backends {
    /// The `host` back end may be used.
    unsafe_host: bool,
    /// The config file and the like, which no grant may overlap.
    private: Vec<PathBuf>,
    cgroups: OnceLock<Result<Cgroups, Refusal>>,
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
    /// `None` where memory is not limited.
    fn check_memory(&mut self) -> io::Result<Option<MemoryCheck>>;
    /// How many forks the process limit has refused, as far as is known.
    fn refused_forks(&self) -> io::Result<u64>;
    /// Starts to end everything in the box.
    fn kill(&self) -> io::Result<()>;
}

impl Backends {
    pub fn new(unsafe_host: bool, private: Vec<PathBuf>) -> Self {
        Self { unsafe_host, private, cgroups: OnceLock::new() }
    }

    /// `implicit` are the folders of an interpreter that the operator named, to be read-only.
    /// `meanwhile` is called while the box is being made, from when this process may have threads.
    pub fn open(
        &self,
        policy: &Policy,
        implicit: &[PathBuf],
        meanwhile: impl FnOnce(),
    ) -> Result<Proven, Refusal> {
        if !policy.allow_hosts.is_empty() {
            return Err(Refusal::unavailable(
                "this version cannot limit the network to a list of hosts",
                "remove --allow-host and network.allow; `--waive network` opens the whole network",
            ));
        }
        let visible = Visible::resolve(policy, implicit, &self.private)?;
        let proven = match policy.backend {
            Backend::Host if self.unsafe_host => return host::open(policy).inspect(|_| meanwhile()),
            Backend::Host => {
                return Err(Refusal::invalid(
                    "nothing ran: the `host` back end confines nothing",
                    "add --unsafe-host if the code is as trusted as you are, or choose another back end",
                ));
            }
            Backend::Auto | Backend::Native => {
                let cgroups = self.cgroups.get_or_init(Cgroups::find).as_ref().map_err(Refusal::clone)?;
                native::open(policy, &visible, cgroups, meanwhile)?
            }
        };
        check_complete(policy, &proven.enforcement)?;
        Ok(proven)
    }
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
