//! Landlock as a second wall. The mounts decide what is read-only; this denies whatever is not
//! beneath the sandbox's root, and sockets and signals that lead out of the sandbox.

use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};

use landlock::{
    ABI, Access, AccessFs, CompatLevel, Compatible, PathBeneath, PathFd, Ruleset, RulesetAttr,
    RulesetCreated, RulesetCreatedAttr, RulesetStatus, Scope,
};

/// The newest ABI whose rights were reviewed, so that a dependency update never changes a policy.
pub const NEWEST_ABI: u32 = 9;
pub const SCOPES_ABI: u32 = 6;

/// What a ruleset lets cross from its own domain to another in the same sandbox. Processes that were confined
/// apart are in separate domains, even under the same rules.
#[derive(Default)]
pub struct ScopeExceptions {
    pub signals: bool,
    /// Abstract sockets, and those in these folders, which hold nothing of the host's.
    pub socket_folders: Option<Vec<&'static str>>,
}

/// `processes` is the guest's own view of /proc, which is mounted nowhere.
pub fn enforce(
    abi: u32,
    private_network: bool,
    processes: BorrowedFd,
    exceptions: &ScopeExceptions,
) -> io::Result<()> {
    match rules(abi, private_network, processes, exceptions)?
        .restrict_self()
        .map_err(io::Error::other)?
        .ruleset
    {
        RulesetStatus::FullyEnforced => Ok(()),
        _ => Err(io::Error::other(
            "the kernel enforced only part of the rules",
        )),
    }
}

/// Makes the same ruleset as [`enforce`], for another process to apply.
pub(crate) fn ruleset_fd(
    abi: u32,
    private_network: bool,
    proc: BorrowedFd,
    exceptions: &ScopeExceptions,
) -> io::Result<OwnedFd> {
    let fd: Option<OwnedFd> = rules(abi, private_network, proc, exceptions)?.into();
    fd.ok_or_else(|| io::Error::other("the kernel made no ruleset"))
}

fn rules(
    abi: u32,
    private_network: bool,
    processes: BorrowedFd,
    exceptions: &ScopeExceptions,
) -> io::Result<RulesetCreated> {
    let rights = ABI::from(abi.min(NEWEST_ABI) as i32);
    let mut handled = AccessFs::from_all(rights);
    if !private_network {
        handled.remove(AccessFs::ResolveUnix);
    }
    // Sockets that the sandbox made need no right, so ResolveUnix is granted nowhere.
    let granted = handled & !(AccessFs::MakeChar | AccessFs::MakeBlock | AccessFs::ResolveUnix);
    let root = PathFd::new("/").map_err(io::Error::other)?;
    let socket_folders = exceptions
        .socket_folders
        .as_deref()
        .filter(|_| handled.contains(AccessFs::ResolveUnix))
        .unwrap_or_default();
    let socket_folders: Vec<_> = socket_folders
        .iter()
        .map(PathFd::new)
        .collect::<Result<_, _>>()
        .map_err(io::Error::other)?;
    let build = || {
        let mut rules = Ruleset::default()
            .set_compatibility(CompatLevel::HardRequirement)
            .handle_access(handled)?;
        if abi >= SCOPES_ABI && !exceptions.signals {
            rules = rules.scope(Scope::Signal)?;
        }
        if abi >= SCOPES_ABI && private_network && exceptions.socket_folders.is_none() {
            rules = rules.scope(Scope::AbstractUnixSocket)?;
        }
        let rules = rules
            .create()?
            .add_rule(PathBeneath::new(root, granted))?
            .add_rule(PathBeneath::new(
                processes,
                AccessFs::ReadDir | AccessFs::ReadFile,
            ))?;
        socket_folders.into_iter().try_fold(rules, |rules, folder| {
            rules.add_rule(PathBeneath::new(folder, AccessFs::ResolveUnix))
        })
    };
    build().map_err(io::Error::other)
}
