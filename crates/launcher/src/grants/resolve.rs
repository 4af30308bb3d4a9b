//! From the paths that an operator names to the mounts and links that show them inside.

use std::ffi::OsString;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use shutfast_api::text::quoted;
use shutfast_api::{Code, Error, Grants, Guarantee};
use shutfast_policy::Policy;

use super::grant::Grant;
use crate::inside::{HOME, SCRIPTS, WORKSPACE};
use crate::system_paths::SYSTEM_FOLDERS;
use crate::trail::{Symlink, Trail};

/// Each grant is a descriptor in one message, which holds 253.
pub(super) const MAX_GRANTS: usize = 200;

/// The host paths that a sandbox will see, checked and resolved.
#[derive(Clone, Debug, Default)]
pub struct ResolvedGrants {
    pub grants: Vec<Grant>,
    pub links: Vec<Symlink>,
    pub persistent_workspace: Option<OsString>,
    /// The real path of the operator's workspace.
    pub(super) host_workspace: Option<PathBuf>,
    /// Once the mounts are laid out: the working folder inside, and the protected paths that they hold.
    pub workspace_inside: PathBuf,
    pub read_only: Vec<PathBuf>,
    /// The real paths of the read grants, and whether the operator named each.
    pub reads: Vec<(PathBuf, bool)>,
    /// The real paths of the operator's writable grants.
    pub writable: Vec<PathBuf>,
    /// The grants as the report gives them.
    pub listed: Grants,
    pub caveats: Vec<String>,
}

struct Named<'a> {
    given: &'a Path,
    trail: Trail,
    role: Role,
}

#[derive(Clone, Copy, PartialEq)]
enum Role {
    Workspace,
    Write,
    Read,
    Implicit,
}

impl ResolvedGrants {
    /// `implicit` are an interpreter's folders. No grant may overlap a path in `private`.
    pub fn resolve(
        policy: &Policy,
        implicit: &[PathBuf],
        private: &[PathBuf],
    ) -> Result<Self, Error> {
        let given = (policy.workspace.iter().map(|path| (path, Role::Workspace)))
            .chain(policy.write.iter().map(|path| (path, Role::Write)))
            .chain(policy.read.iter().map(|path| (path, Role::Read)))
            .chain(implicit.iter().map(|path| (path, Role::Implicit)));
        if given.clone().count() > MAX_GRANTS {
            let message = format!("the granted paths need more than {MAX_GRANTS} mounts");
            return Err(Error::new(
                Code::TooLarge,
                message,
                "grant a folder that holds several of them",
            ));
        }
        let named = given
            .map(|(path, role)| Named::resolve(path, role))
            .collect::<Result<Vec<_>, _>>()?;
        let writable: Vec<&Path> = named
            .iter()
            .filter(|path| path.writable())
            .map(|path| &*path.trail.real)
            .collect();
        let mut visible = Self {
            writable: writable.iter().map(Into::into).collect(),
            ..Self::default()
        };
        for path in &named {
            path.check(&writable, private)?;
            visible.add(path);
            visible.caveats.extend(path.caveats());
        }
        Ok(visible)
    }

    /// Adds the workspace that a server keeps for a sandbox. The path must be free of symbolic links.
    pub fn with_persistent_workspace(mut self, folder: &Path) -> Self {
        self.grants.insert(
            0,
            Grant {
                source: folder.into(),
                target: WORKSPACE.into(),
                writable: true,
            },
        );
        Self {
            persistent_workspace: Some(folder.into()),
            ..self
        }
    }

    /// Whether what the sandbox writes to the operator's grants must be measured.
    pub fn need_disk_meter(&self, policy: &Policy) -> bool {
        policy.requires(Guarantee::Disk) && !self.writable.is_empty()
    }

    fn add(&mut self, path: &Named) {
        for link in &path.trail.links {
            if !self.links.contains(link) {
                self.links.push(link.clone());
            }
        }
        let target = if path.role == Role::Workspace {
            Path::new(WORKSPACE)
        } else {
            &path.trail.real
        };
        if path.role == Role::Workspace {
            self.host_workspace = Some(path.trail.real.clone());
        }
        let in_place = || {
            self.grants
                .iter()
                .filter(|grant| grant.source == grant.target)
        };
        let shown = match path.role {
            Role::Implicit => {
                in_place().any(|grant| target.starts_with(&grant.target))
                    || SYSTEM_FOLDERS
                        .iter()
                        .any(|folder| target.starts_with(folder))
            }
            // Writable grants come first, so a path that is named both ways is writable.
            _ => in_place().any(|grant| target == grant.target),
        };
        if !shown {
            let (source, target) = (path.trail.real.clone().into(), target.into());
            let list = if path.writable() {
                &mut self.listed.write
            } else {
                &mut self.listed.read
            };
            list.push(path.trail.real.to_string_lossy().into_owned());
            self.grants.push(Grant {
                source,
                target,
                writable: path.writable(),
            });
            self.reads.extend(
                (!path.writable()).then(|| (path.trail.real.clone(), path.role == Role::Read)),
            );
        }
    }
}

impl<'a> Named<'a> {
    fn resolve(given: &'a Path, role: Role) -> Result<Self, Error> {
        let trail = Trail::follow(given).and_then(|trail| {
            match role == Role::Workspace && !trail.real.is_dir() {
                true => Err(io::ErrorKind::NotADirectory.into()),
                false => Ok(trail),
            }
        });
        match trail {
            Ok(trail) => Ok(Self { given, trail, role }),
            Err(error) if error.kind() == io::ErrorKind::NotFound => Err(role.refuse(
                given,
                "does not exist",
                "create it first, or correct the path",
            )),
            Err(error) => Err(role.refuse(
                given,
                &format!("cannot be used: {error}"),
                "correct the path",
            )),
        }
    }

    fn writable(&self) -> bool {
        matches!(self.role, Role::Workspace | Role::Write)
    }

    fn refuse(&self, cause: &str, remedy: &str) -> Error {
        self.role.refuse(self.given, cause, remedy)
    }

    fn caveats(&self) -> impl Iterator<Item = String> {
        let (given, real) = (quoted(&self.given.to_string_lossy()), &self.trail.real);
        let named_by_link =
            self.role != Role::Implicit && !self.trail.links.is_empty() && self.given.is_symlink();
        let setgid = self.writable()
            && real
                .metadata()
                .is_ok_and(|found| found.mode() & libc::S_ISGID != 0);
        let caveats = [
            named_by_link.then(|| {
                format!(
                    "{given} is a link, so the grant is {}",
                    quoted(&real.to_string_lossy())
                )
            }),
            setgid.then(|| {
                format!("{given} is setgid: a chmod that keeps that bit fails, as in `cp -a`")
            }),
            (self.role == Role::Read && real == Path::new("/tmp"))
                .then(|| "the host's /tmp covers the sandbox's, read-only".into()),
        ];
        caveats.into_iter().flatten()
    }

    fn check(&self, writable: &[&Path], private: &[PathBuf]) -> Result<(), Error> {
        let real = &self.trail.real;
        let shared_memory = real
            .parent()
            .is_some_and(|parent| parent.starts_with("/dev/shm"));
        if real.parent().is_none()
            || real.starts_with("/proc")
            || (real.starts_with("/dev") && !shared_memory)
            || (real.starts_with("/sys") && self.writable())
        {
            let cause = "would open the host's kernel or devices to the workload";
            return Err(self.refuse(cause, "grant only the folders that hold the data"));
        }
        let covered = [HOME, SCRIPTS]
            .into_iter()
            .find(|own| Path::new(own).starts_with(real));
        if let Some(own) = covered.filter(|_| self.role != Role::Workspace) {
            let cause = format!("would cover the sandbox's own {own}");
            return Err(self.refuse(&cause, "grant a folder beneath it"));
        }
        if let Some(path) = private
            .iter()
            .find(|path| path.starts_with(real) || real.starts_with(path))
        {
            let cause = format!(
                "overlaps {}, which holds a secret or controls sandboxes",
                quoted(&path.to_string_lossy())
            );
            return Err(self.refuse(
                &cause,
                "keep the config file, secrets, and a server's state folder outside every grant",
            ));
        }
        if let Some(link) = self.trail.way_out_of(writable) {
            let cause = format!(
                "leads out of a writable folder through the link {}",
                quoted(&link.to_string_lossy())
            );
            return Err(self.refuse(
                &cause,
                "check where the link points, and name that path instead",
            ));
        }
        Ok(())
    }
}

impl Role {
    fn refuse(self, given: &Path, cause: &str, remedy: &str) -> Error {
        let noun = match self {
            Self::Workspace => "the workspace",
            Self::Write => "the writable path",
            Self::Read => "the readable path",
            Self::Implicit => "the interpreter's folder",
        };
        Error::invalid(
            format!("{noun} {} {cause}", quoted(&given.to_string_lossy())),
            remedy,
        )
    }
}
