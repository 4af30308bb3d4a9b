//! Landlock as a second wall. The mounts decide what is read-only; this denies whatever is not
//! beneath the sandbox's root, and sockets and signals that lead out of the sandbox.

use std::io;
use std::os::fd::BorrowedFd;

use landlock::{
    ABI, Access, AccessFs, CompatLevel, Compatible, PathBeneath, PathFd, Ruleset, RulesetAttr,
    RulesetCreatedAttr, RulesetStatus, Scope,
};

/// The newest ABI whose rights were reviewed, so that a dependency update never changes a policy.
pub(crate) const NEWEST_ABI: u32 = 9;
pub(crate) const SCOPES_ABI: u32 = 6;

/// `processes` is the guest's own view of /proc, which is mounted nowhere.
pub(crate) fn enforce(abi: u32, private_network: bool, processes: BorrowedFd) -> io::Result<()> {
    let rights = ABI::from(abi.min(NEWEST_ABI) as i32);
    let mut handled = AccessFs::from_all(rights);
    if !private_network {
        handled.remove(AccessFs::ResolveUnix);
    }
    // Sockets that the sandbox made need no right, so ResolveUnix is granted nowhere.
    let granted = handled & !(AccessFs::MakeChar | AccessFs::MakeBlock | AccessFs::ResolveUnix);
    let root = PathFd::new("/").map_err(io::Error::other)?;
    let restrict = || {
        let mut rules =
            Ruleset::default().set_compatibility(CompatLevel::HardRequirement).handle_access(handled)?;
        if abi >= SCOPES_ABI {
            rules = rules.scope(Scope::Signal)?;
            if private_network {
                rules = rules.scope(Scope::AbstractUnixSocket)?;
            }
        }
        rules
            .create()?
            .add_rule(PathBeneath::new(root, granted))?
            .add_rule(PathBeneath::new(processes, AccessFs::ReadDir | AccessFs::ReadFile))?
            .restrict_self()
    };
    match restrict().map_err(io::Error::other)?.ruleset {
        RulesetStatus::FullyEnforced => Ok(()),
        _ => Err(io::Error::other("the kernel enforced only part of the rules")),
    }
}
