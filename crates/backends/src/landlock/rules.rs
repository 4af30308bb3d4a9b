//! The Landlock ruleset, which alone restricts files here: a rule for each device and each zone of the plan.

use std::ffi::OsString;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;
use std::{fs, io};

use landlock::{
    ABI, Access, AccessFs, BitFlags, CompatLevel, Compatible, PathBeneath, Ruleset, RulesetAttr,
    RulesetCreated, RulesetCreatedAttr, Scope,
};
use rustix::fs::{CWD, FileType, Mode, OFlags, ResolveFlags};
use rustix::io::Errno;
use shutfast_api::{Cause, Error};
use shutfast_launcher::ResolvedGrants;
use shutfast_launcher::error::SetupContext;
use shutfast_launcher::landlock::{NEWEST_ABI, SCOPES_ABI};
use shutfast_launcher::system_paths::DEVICES;

use super::file_plan::FilePlan;
use super::tracer::{Zone, ZoneAccess};

/// Under ABI 1 no file can be moved to another folder.
const OLDEST_ABI: u32 = 2;
pub(super) const TRUNCATE_ABI: u32 = 3;
/// The tracer serves the entries of split folders that are past this many.
const MAX_ENTRY_RULES: usize = 2000;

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

/// Refuses a grant that would open other sandboxes to this one.
pub(super) fn check(grants: &ResolvedGrants, scratch: &Path) -> Result<(), Error> {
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
    Ok(())
}

/// The ruleset, and the folders that it had to split.
pub(super) fn make(abi: u32, plan: &FilePlan) -> Result<(OwnedFd, Vec<OsString>), Error> {
    let mut rules = Rules::new(abi, plan).context("make Landlock's rules")?;
    let read = AccessFs::from_read(rules.abi);
    let all = AccessFs::from_all(rules.abi);
    let write = all
        & !(AccessFs::MakeChar | AccessFs::MakeBlock | AccessFs::IoctlDev | AccessFs::ResolveUnix);
    let on_devices = all & (AccessFs::ReadFile | AccessFs::WriteFile | AccessFs::IoctlDev);
    for name in DEVICES {
        let path = Path::new("/dev").join(name);
        rules
            .allow_if_present(&path, on_devices)
            .context(format_args!("let the sandbox use {}", path.display()))?;
    }
    for Zone { path, access } in &plan.zones {
        let path = Path::new(path);
        let allowed = match access {
            _ if plan.stand_in_zones().any(|(closed, _)| closed == path) => Ok(()),
            _ if plan.system.iter().any(|system| system == path) => {
                rules.allow_if_present(path, read)
            }
            ZoneAccess::Write => rules.allow_exactly(path, write),
            ZoneAccess::Read | ZoneAccess::StandIn(_) => rules.allow_exactly(path, read),
        };
        allowed.context(format_args!("grant {}", path.display()))?;
    }
    let ruleset = Option::<OwnedFd>::from(rules.ruleset)
        .ok_or(Errno::BADF)
        .context("make Landlock's rules")?;
    Ok((ruleset, rules.split_folders))
}

struct Rules<'a> {
    plan: &'a FilePlan,
    split_folders: Vec<OsString>,
    entry_rules: usize,
    closed_inodes: Vec<(u64, u64)>,
    abi: ABI,
    ruleset: RulesetCreated,
}

impl<'a> Rules<'a> {
    fn new(version: u32, plan: &'a FilePlan) -> io::Result<Self> {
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
        let closed = plan
            .zones
            .iter()
            .filter(|zone| plan.has_exceptions && zone.access != ZoneAccess::Write);
        let mut closed_inodes = Vec::new();
        for zone in closed {
            match rustix::fs::lstat(&zone.path) {
                Ok(status) => closed_inodes.push((status.st_dev, status.st_ino)),
                // The workload, which has no more rights than this process, finds no file there either.
                Err(Errno::NOENT | Errno::NOTDIR | Errno::ACCESS) => {}
                Err(error) => return Err(error.into()),
            }
        }
        Ok(Self {
            plan,
            split_folders: Vec::new(),
            entry_rules: 0,
            closed_inodes,
            abi,
            ruleset: create().map_err(io::Error::other)?,
        })
    }

    /// For a path of the system's, which may be a link. With no rule, it is denied.
    fn allow_if_present(&mut self, path: &Path, rights: BitFlags<AccessFs>) -> io::Result<()> {
        // Such as /bin, which leads into /usr and may hold a hidden file there.
        let real = match path.is_symlink() {
            true => path.canonicalize(),
            false => Ok(path.into()),
        };
        let opened = real.and_then(|real| {
            Ok((
                rustix::fs::open(&real, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?,
                real,
            ))
        });
        match opened {
            Ok((_, real))
                if self
                    .plan
                    .stand_in_zones()
                    .any(|(closed, _)| real.starts_with(closed))
                    && real != path =>
            {
                Ok(())
            }
            Ok((file, real)) => self.allow_around_exceptions(&file, &real, rights),
            Err(error) if matches!(error.raw_os_error(), Some(libc::ENOENT | libc::EACCES)) => {
                Ok(())
            }
            Err(error) => Err(error),
        }
    }

    /// It fails if a symbolic link was swapped in since the path was resolved.
    fn allow_exactly(&mut self, path: &Path, rights: BitFlags<AccessFs>) -> io::Result<()> {
        let flags = OFlags::PATH | OFlags::CLOEXEC;
        let file = rustix::fs::openat2(CWD, path, flags, Mode::empty(), ResolveFlags::NO_SYMLINKS)?;
        self.allow_around_exceptions(&file, path, rights)
    }

    /// A folder's rights apply to everything beneath it. So one that holds a zone with fewer rights gets only those,
    /// and each of its other entries gets a rule of its own.
    fn allow_around_exceptions(
        &mut self,
        folder: &OwnedFd,
        path: &Path,
        rights: BitFlags<AccessFs>,
    ) -> io::Result<()> {
        let plan = self.plan;
        let mut common_rights = rights;
        let mut exceptions = Vec::new();
        for zone in &plan.zones {
            let inner = Path::new(&zone.path);
            if inner != path && inner.starts_with(path) {
                let inner_rights = rights & self.most_rights_in(zone);
                common_rights &= inner_rights;
                if inner_rights != rights {
                    exceptions.push(inner);
                }
            }
        }
        if !common_rights.is_empty() {
            self.allow(folder, common_rights)?;
        }
        if exceptions.is_empty() {
            return Ok(());
        }
        self.split_folders.push(path.into());
        for entry in fs::read_dir(path)? {
            let name = entry?.file_name();
            let inner = path.join(&name);
            let leads_to_exception = exceptions
                .iter()
                .any(|exception| exception.starts_with(&inner));
            if exceptions.contains(&&*inner)
                || (self.entry_rules >= MAX_ENTRY_RULES && !leads_to_exception)
            {
                continue;
            }
            let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
            let file = match rustix::fs::openat(folder, &name, flags, Mode::empty()) {
                Err(Errno::NOENT) => continue,
                file => file?,
            };
            if self.can_have_rule(&file)? {
                self.entry_rules += 1;
                self.allow_around_exceptions(&file, &inner, rights)?;
            }
        }
        Ok(())
    }

    fn most_rights_in(&self, zone: &Zone) -> BitFlags<AccessFs> {
        match zone.access {
            ZoneAccess::Write => AccessFs::from_all(self.abi),
            ZoneAccess::Read => AccessFs::from_read(self.abi),
            ZoneAccess::StandIn(_) if Path::new(&zone.path).is_file() => AccessFs::ReadDir.into(),
            ZoneAccess::StandIn(_) => BitFlags::EMPTY,
        }
    }

    /// A rule belongs to a file and not to its name. So a closed file must get none, whether by another hard link
    /// or because it has just been renamed.
    fn can_have_rule(&self, file: &OwnedFd) -> io::Result<bool> {
        let status = rustix::fs::fstat(file)?;
        let is_link = FileType::from_raw_mode(status.st_mode).is_symlink();
        Ok(!is_link && !self.closed_inodes.contains(&(status.st_dev, status.st_ino)))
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
