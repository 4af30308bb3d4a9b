//! The Landlock ruleset, which alone restricts files here: a rule for each system path, device and grant.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};

use landlock::{
    ABI, Access, AccessFs, BitFlags, CompatLevel, Compatible, PathBeneath, Ruleset, RulesetAttr,
    RulesetCreated, RulesetCreatedAttr, Scope,
};
use rustix::fs::{FileType, Mode, OFlags};
use rustix::io::Errno;
use shutfast_api::text::quoted;
use shutfast_api::{Cause, Error};
use shutfast_launcher::error::SetupContext;
use shutfast_launcher::landlock::{NEWEST_ABI, SCOPES_ABI};
use shutfast_launcher::system_paths::{DEVICES, HOST_ROOT_PATHS, PYTHON, system_paths};
use shutfast_launcher::{Grant, ResolvedGrants};

/// Under ABI 1 no file can be moved to another folder.
const OLDEST_ABI: u32 = 2;
pub(super) const TRUNCATE_ABI: u32 = 3;
const FOR_NETWORK: [&str; 4] = [
    "/etc/gai.conf",
    "/etc/host.conf",
    "/etc/hosts",
    "/etc/resolv.conf",
];

pub(super) fn abi() -> Result<u32, Error> {
    match shutfast_sys::landlock::abi_version().context("ask for Landlock's version")? {
        Some(abi @ OLDEST_ABI..) => Ok(abi),
        Some(abi) => Err(Error::unavailable(
            format_args!(
                "the `landlock` back end needs Landlock ABI {OLDEST_ABI}, and this kernel has {abi}"
            ),
            "use Linux 5.19 or later",
        )),
        None => Err(Error::unavailable(
            "Landlock is switched off, not built into this kernel, or hidden by a seccomp filter",
            "add `landlock` to the kernel's `lsm=` boot option; `shutfast doctor` says how on this host",
        ).caused_by(Cause::LandlockMissing)),
    }
}

/// Refuses what Landlock cannot express. A folder's rights apply to everything beneath it.
pub(super) fn check(grants: &ResolvedGrants, scratch: &Path) -> Result<(), Error> {
    let name = |path: &Path| quoted(&path.to_string_lossy());
    if let Some(grant) = grants
        .grants
        .iter()
        .find(|grant| scratch.starts_with(&grant.source))
    {
        let cause = format!(
            "{} holds the private folders of this and other sandboxes",
            grant.name()
        );
        return Err(Error::unavailable(
            cause,
            "grant a folder beneath it, or set TMPDIR to one outside it",
        ));
    }
    match super::grants::nested_reads(grants).find(|(_, asked)| *asked) {
        None => Ok(()),
        Some((path, _)) => Err(Error::unavailable(
            format_args!(
                "the `landlock` back end cannot hold `filesystem`: {} is to be read-only inside a writable folder",
                name(path)
            ),
            "move it out of that folder, or drop the read grant",
        )),
    }
}

/// The ruleset, and the places where it lets files change.
pub(super) fn make(
    abi: u32,
    grants: &[Grant],
    scratch: &Path,
    open_network: bool,
) -> Result<(OwnedFd, Vec<OwnedFd>), Error> {
    let mut rules = Rules::new(abi).context("make Landlock's rules")?;
    let read = AccessFs::from_read(rules.abi);
    let all = AccessFs::from_all(rules.abi);
    let extra = HOST_ROOT_PATHS
        .iter()
        .chain(FOR_NETWORK.iter().filter(|_| open_network))
        .map(PathBuf::from);
    let system = system_paths(&[PYTHON])
        .context("list /etc")?
        .into_iter()
        .chain(extra)
        .map(|path| (path, read));
    let on_devices = all & (AccessFs::ReadFile | AccessFs::WriteFile | AccessFs::IoctlDev);
    for (path, rights) in
        system.chain(DEVICES.map(|name| (Path::new("/dev").join(name), on_devices)))
    {
        match rustix::fs::open(&path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty()) {
            // With no rule, it is denied.
            Err(Errno::NOENT | Errno::ACCESS) => Ok(()),
            file => file
                .map_err(Into::into)
                .and_then(|file| rules.allow(&file, rights)),
        }
        .context(format_args!("let the sandbox use {}", path.display()))?;
    }
    let write = all
        & !(AccessFs::MakeChar | AccessFs::MakeBlock | AccessFs::IoctlDev | AccessFs::ResolveUnix);
    let scratch = Grant {
        source: scratch.into(),
        target: scratch.into(),
        writable: true,
    };
    let mut writable = Vec::new();
    for grant in grants.iter().chain([&scratch]) {
        let file = grant
            .open_source()
            .context(format_args!("open {}", grant.name()))?;
        let rights = if grant.writable { write } else { read };
        rules
            .allow(&file, rights)
            .context(format_args!("grant {}", grant.name()))?;
        if grant.writable {
            writable.push(file);
        }
    }
    let ruleset = Option::<OwnedFd>::from(rules.ruleset)
        .ok_or(Errno::BADF)
        .context("make Landlock's rules")?;
    Ok((ruleset, writable))
}

struct Rules {
    abi: ABI,
    ruleset: RulesetCreated,
}

impl Rules {
    fn new(version: u32) -> io::Result<Self> {
        let abi = ABI::from(version.min(NEWEST_ABI) as i32);
        let create = || {
            let mut rules = Ruleset::default()
                .set_compatibility(CompatLevel::HardRequirement)
                .handle_access(AccessFs::from_all(abi))?;
            if version >= SCOPES_ABI {
                rules = rules.scope(Scope::Signal | Scope::AbstractUnixSocket)?;
            }
            rules.create()
        };
        Ok(Self {
            abi,
            ruleset: create().map_err(io::Error::other)?,
        })
    }

    fn allow(&mut self, file: &OwnedFd, mut rights: BitFlags<AccessFs>) -> io::Result<()> {
        if !FileType::from_raw_mode(rustix::fs::fstat(file)?.st_mode).is_dir() {
            rights &= AccessFs::from_file(self.abi);
        }
        (&mut self.ruleset)
            .add_rule(PathBeneath::new(file.as_fd(), rights))
            .map(drop)
            .map_err(io::Error::other)
    }
}
