//! Landlock as a second wall. The mounts decide what is read-only; this denies whatever is not
//! beneath the sandbox's root, and sockets and signals that lead out of the sandbox.

use std::error::Error;
use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};

use landlock::{
    ABI, Access, AccessFs, CompatLevel, Compatible, PathBeneath, PathFd, Ruleset, RulesetAttr,
    RulesetCreated, RulesetCreatedAttr, RulesetStatus, Scope,
};

/// The newest ABI whose rights were reviewed, so that a dependency update never changes a policy.
pub const NEWEST_ABI: u32 = 9;
/// The first ABI that can keep signals and abstract sockets inside a domain.
pub const SCOPES_ABI: u32 = 6;

/// What a ruleset lets cross from its own domain to another in the same sandbox. Processes that were confined
/// apart are in separate domains, even under the same rules.
#[derive(Default)]
pub struct ScopeExceptions {
    pub signals: bool,
    /// Abstract sockets, and those in these folders, which hold nothing of the host's.
    pub socket_folders: Option<Vec<&'static str>>,
}

/// Puts this process under the ruleset. `proc` is the guest's own /proc, which is attached nowhere.
pub fn enforce(
    abi: u32,
    private_network: bool,
    proc: BorrowedFd,
    exceptions: &ScopeExceptions,
) -> io::Result<()> {
    let rules = rules(abi, private_network, proc, exceptions).map_err(io::Error::other)?;
    let status = rules.restrict_self().map_err(io::Error::other)?;
    if status.ruleset != RulesetStatus::FullyEnforced {
        return Err(io::Error::other(
            "the kernel enforced only part of the rules",
        ));
    }
    Ok(())
}

/// Makes the same ruleset as [`enforce`], for another process to apply.
pub(crate) fn ruleset_fd(
    abi: u32,
    private_network: bool,
    proc: BorrowedFd,
    exceptions: &ScopeExceptions,
) -> io::Result<OwnedFd> {
    let rules = rules(abi, private_network, proc, exceptions).map_err(io::Error::other)?;
    Option::<OwnedFd>::from(rules).ok_or_else(|| io::Error::other("the kernel made no ruleset"))
}

fn rules(
    abi: u32,
    private_network: bool,
    proc: BorrowedFd,
    exceptions: &ScopeExceptions,
) -> Result<RulesetCreated, Box<dyn Error + Send + Sync>> {
    let mut handled = AccessFs::from_all(ABI::from(abi.min(NEWEST_ABI) as i32));
    if !private_network {
        handled.remove(AccessFs::ResolveUnix);
    }
    let mut rules = Ruleset::default()
        .set_compatibility(CompatLevel::HardRequirement)
        .handle_access(handled)?;
    if abi >= SCOPES_ABI && !exceptions.signals {
        rules = rules.scope(Scope::Signal)?;
    }
    if abi >= SCOPES_ABI && private_network && exceptions.socket_folders.is_none() {
        rules = rules.scope(Scope::AbstractUnixSocket)?;
    }
    // Sockets that the sandbox made need no right, so ResolveUnix is not granted on the root.
    let on_root = handled & !(AccessFs::MakeChar | AccessFs::MakeBlock | AccessFs::ResolveUnix);
    let on_proc = AccessFs::ReadDir | AccessFs::ReadFile;
    let mut rules = rules.create()?;
    rules = rules.add_rule(PathBeneath::new(PathFd::new("/")?, on_root))?;
    rules = rules.add_rule(PathBeneath::new(proc, on_proc))?;
    // `mq_open` reaches the sandbox's own queues through a mount of the kernel's, which is not beneath the root.
    let on_queues = AccessFs::ReadFile | AccessFs::WriteFile;
    rules = rules.add_rule(PathBeneath::new(PathFd::new("/dev/mqueue")?, on_queues))?;
    if let Some(folders) = &exceptions.socket_folders
        && handled.contains(AccessFs::ResolveUnix)
    {
        for folder in folders {
            let folder = PathFd::new(folder)?;
            rules = rules.add_rule(PathBeneath::new(folder, AccessFs::ResolveUnix))?;
        }
    }
    Ok(rules)
}
