//! From the paths that an operator names to the mounts and links that show them inside.

use std::io;
use std::os::fd::OwnedFd;
use std::path::{Component, Path, PathBuf};

use rustix::fs::{CWD, Mode, OFlags, ResolveFlags};
use rustix::mount::OpenTreeFlags;
use shutfast_policy::text::quoted;
use shutfast_policy::{Code, Grants, Policy, Refusal};

use crate::plan::{Grant, HOME, Link, SCRIPTS, WORKSPACE};
use crate::rootfs::SYSTEM_FOLDERS;

/// Each grant is a descriptor in one message, which holds 253.
const MOST_GRANTS: usize = 200;
/// The kernel's own limit.
const MOST_LINKS_IN_A_PATH: usize = 40;

/// The host paths that a sandbox will see, checked and resolved.
#[derive(Clone, Debug, Default)]
pub struct Visible {
    pub(crate) grants: Vec<Grant>,
    pub(crate) links: Vec<Link>,
}

struct Named<'a> {
    given: &'a Path,
    real: PathBuf,
    links: Vec<Link>,
    role: Role,
}

#[derive(Clone, Copy, PartialEq)]
enum Role {
    Workspace,
    Write,
    Read,
    Implicit,
}

impl Visible {
    /// `implicit` are an interpreter's folders. No grant may overlap a path in `private`.
    pub fn resolve(policy: &Policy, implicit: &[PathBuf], private: &[PathBuf]) -> Result<Self, Refusal> {
        let given = (policy.workspace.iter().map(|path| (path, Role::Workspace)))
            .chain(policy.write.iter().map(|path| (path, Role::Write)))
            .chain(policy.read.iter().map(|path| (path, Role::Read)))
            .chain(implicit.iter().map(|path| (path, Role::Implicit)));
        if given.clone().count() > MOST_GRANTS {
            let message = format!("more than {MOST_GRANTS} paths are granted");
            return Err(Refusal::new(Code::TooLarge, message, "grant a folder that holds several of them"));
        }
        let named = given.map(|(path, role)| Named::resolve(path, role)).collect::<Result<Vec<_>, _>>()?;
        let writable: Vec<&Path> =
            named.iter().filter(|path| path.writable()).map(|path| &*path.real).collect();
        let mut visible = Self::default();
        for path in &named {
            path.check(&writable, private)?;
            visible.add(path);
        }
        visible.grants.sort_by(|a, b| Path::new(&a.target).cmp(Path::new(&b.target)));
        Ok(visible)
    }

    fn add(&mut self, path: &Named) {
        for link in &path.links {
            if !self.links.contains(link) {
                self.links.push(link.clone());
            }
        }
        let target = if path.role == Role::Workspace { Path::new(WORKSPACE) } else { &path.real };
        let in_place = || self.grants.iter().filter(|grant| grant.source == grant.target);
        let shown = match path.role {
            Role::Implicit => {
                in_place().any(|grant| target.starts_with(&grant.target))
                    || SYSTEM_FOLDERS.iter().any(|folder| target.starts_with(folder))
            }
            // Writable grants come first, so a path that is named both ways is writable.
            _ => in_place().any(|grant| target == grant.target),
        };
        if !shown {
            let (source, target) = (path.real.clone().into(), target.into());
            self.grants.push(Grant { source, target, writable: path.writable() });
        }
    }

    pub fn report(&self) -> Grants {
        let sources = |writable| {
            let chosen = self.grants.iter().filter(|grant| grant.writable == writable);
            chosen.map(|grant| grant.source.to_string_lossy().into_owned()).collect()
        };
        Grants { read: sources(false), write: sources(true) }
    }
}

impl<'a> Named<'a> {
    fn resolve(given: &'a Path, role: Role) -> Result<Self, Refusal> {
        let (mut real, mut links) = (PathBuf::from("/"), Vec::new());
        let mut outcome = follow(&mut real, given, &mut links);
        if outcome.is_ok() && role == Role::Workspace && !real.is_dir() {
            outcome = Err(io::ErrorKind::NotADirectory.into());
        }
        let named = Self { given, real, links, role };
        match outcome {
            Ok(()) => Ok(named),
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                Err(named.refuse("does not exist", "create it first, or correct the path"))
            }
            Err(error) => Err(named.refuse(&format!("cannot be used: {error}"), "correct the path")),
        }
    }

    fn writable(&self) -> bool {
        matches!(self.role, Role::Workspace | Role::Write)
    }

    fn refuse(&self, cause: &str, remedy: &str) -> Refusal {
        let noun = match self.role {
            Role::Workspace => "the workspace",
            Role::Write => "the writable path",
            Role::Read => "the readable path",
            Role::Implicit => "the interpreter's folder",
        };
        Refusal::invalid(format!("{noun} {} {cause}", quoted(&self.given.to_string_lossy())), remedy)
    }

    fn check(&self, writable: &[&Path], private: &[PathBuf]) -> Result<(), Refusal> {
        let real = &self.real;
        let shared_memory = real.parent().is_some_and(|parent| parent.starts_with("/dev/shm"));
        if real.parent().is_none()
            || real.starts_with("/proc")
            || (real.starts_with("/dev") && !shared_memory)
            || (real.starts_with("/sys") && self.writable())
        {
            let cause = "would open the host's kernel or devices to the workload";
            return Err(self.refuse(cause, "grant only the folders that hold the data"));
        }
        let covered = [HOME, SCRIPTS].into_iter().find(|own| Path::new(own).starts_with(real));
        if let Some(own) = covered.filter(|_| self.role != Role::Workspace) {
            let cause = format!("would cover the sandbox's own {own}");
            return Err(self.refuse(&cause, "grant a folder beneath it"));
        }
        if let Some(path) = private.iter().find(|path| path.starts_with(real) || real.starts_with(path)) {
            let cause = format!("overlaps shutfast's own {}", quoted(&path.to_string_lossy()));
            return Err(self.refuse(&cause, "keep the config file and state folder outside every grant"));
        }
        // An earlier workload could have made such a link, to be granted whatever it points at.
        for link in self.links.iter().map(|link| Path::new(&link.path)) {
            if writable.iter().any(|folder| link.starts_with(folder) && !real.starts_with(folder)) {
                let link = quoted(&link.to_string_lossy());
                let cause = format!("leads out of a writable folder through the link {link}");
                return Err(self.refuse(&cause, "check where the link points, and name that path instead"));
            }
        }
        Ok(())
    }
}

/// Walks `path` from `real` as the kernel would, noting each symbolic link.
fn follow(real: &mut PathBuf, path: &Path, links: &mut Vec<Link>) -> io::Result<()> {
    for component in path.components() {
        match component {
            Component::CurDir | Component::Prefix(_) => {}
            Component::RootDir => *real = "/".into(),
            Component::ParentDir => drop(real.pop()),
            Component::Normal(name) => {
                real.push(name);
                match std::fs::read_link(&*real) {
                    Err(error) if error.raw_os_error() == Some(libc::EINVAL) => {}
                    Err(error) => return Err(error),
                    Ok(_) if links.len() == MOST_LINKS_IN_A_PATH => {
                        return Err(rustix::io::Errno::LOOP.into());
                    }
                    Ok(points_to) => {
                        links.push(Link { path: real.clone().into(), points_to: points_to.clone().into() });
                        real.pop();
                        follow(real, &points_to, links)?;
                    }
                }
            }
        }
    }
    Ok(())
}

impl Grant {
    /// A detached copy of the mounts at the source. A link swapped in since it was resolved is an error.
    pub(crate) fn open(&self) -> io::Result<OwnedFd> {
        let flags = OFlags::PATH | OFlags::CLOEXEC;
        let source = rustix::fs::openat2(CWD, &self.source, flags, Mode::empty(), ResolveFlags::NO_SYMLINKS)?;
        let flags = OpenTreeFlags::OPEN_TREE_CLONE
            | OpenTreeFlags::OPEN_TREE_CLOEXEC
            | OpenTreeFlags::AT_RECURSIVE
            | OpenTreeFlags::AT_EMPTY_PATH;
        Ok(rustix::mount::open_tree(source, "", flags)?)
    }

    pub(crate) fn attributes(&self) -> u64 {
        let read_only = if self.writable { 0 } else { libc::MOUNT_ATTR_RDONLY };
        libc::MOUNT_ATTR_NOSUID | libc::MOUNT_ATTR_NODEV | read_only
    }

    pub(crate) fn name(&self) -> String {
        quoted(&self.source.to_string_lossy())
    }
}
