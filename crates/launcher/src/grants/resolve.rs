//! Resolves the paths that an operator names, and refuses those that must not be granted.

use std::ffi::OsString;
use std::io;
use std::path::{Path, PathBuf};

use shutfast_api::text::quoted;
use shutfast_api::{Code, Error, Grants, Guarantee};
use shutfast_policy::Policy;

use super::grant::Grant;
use crate::inside::{HOME, SCRIPTS, WORKSPACE};
use crate::resolved_path::{ResolvedPath, Symlink};
use crate::system_paths::SYSTEM_FOLDERS;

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
    /// The working folder inside. It is set when the mounts are laid out.
    pub workspace_inside: PathBuf,
    /// The protected paths that read-only mounts hold. It is set when the mounts are laid out.
    pub read_only: Vec<PathBuf>,
    /// The real paths of the read grants, and whether the operator named each.
    pub reads: Vec<(PathBuf, bool)>,
    /// The real paths of the operator's writable grants.
    pub writable: Vec<PathBuf>,
    /// The grants as the report gives them.
    pub listed: Grants,
    pub caveats: Vec<String>,
}

/// A path as it was given, with where it leads.
struct NamedPath<'a> {
    given: &'a Path,
    resolved_path: ResolvedPath,
    role: GrantRole,
}

#[derive(Clone, Copy, PartialEq)]
enum GrantRole {
    Workspace,
    Write,
    Read,
    /// An interpreter's folder, which the operator did not name.
    Implicit,
}

impl ResolvedGrants {
    /// `implicit` are an interpreter's folders. No grant may overlap a path in `private`.
    pub fn resolve(
        policy: &Policy,
        implicit: &[PathBuf],
        private: &[PathBuf],
    ) -> Result<Self, Error> {
        let given = (policy
            .workspace
            .iter()
            .map(|path| (path, GrantRole::Workspace)))
        .chain(policy.write.iter().map(|path| (path, GrantRole::Write)))
        .chain(policy.read.iter().map(|path| (path, GrantRole::Read)))
        .chain(implicit.iter().map(|path| (path, GrantRole::Implicit)));
        if given.clone().count() > MAX_GRANTS {
            let message = format!("the granted paths need more than {MAX_GRANTS} mounts");
            return Err(Error::new(
                Code::TooLarge,
                message,
                "grant a folder that holds several of them",
            ));
        }
        let named = given
            .map(|(path, role)| NamedPath::resolve(path, role))
            .collect::<Result<Vec<_>, _>>()?;
        let writable: Vec<&Path> = named
            .iter()
            .filter(|path| path.writable())
            .map(|path| &*path.resolved_path.real)
            .collect();
        let mut resolved = Self {
            writable: writable.iter().map(Into::into).collect(),
            ..Self::default()
        };
        for path in &named {
            path.check(&writable, private)?;
            resolved.add(path);
            resolved.caveats.extend(path.caveats());
        }
        Ok(resolved)
    }

    /// Adds the workspace that a server keeps for a sandbox. The path must be free of symbolic links.
    pub fn with_persistent_workspace(mut self, folder: &Path) -> Self {
        let grant = Grant {
            source: folder.into(),
            target: WORKSPACE.into(),
            writable: true,
        };
        self.grants.insert(0, grant);
        self.persistent_workspace = Some(folder.into());
        self
    }

    /// Whether what the sandbox writes to the operator's grants must be measured.
    pub fn need_disk_meter(&self, policy: &Policy) -> bool {
        policy.requires(Guarantee::Disk) && !self.writable.is_empty()
    }

    fn add(&mut self, path: &NamedPath) {
        for link in &path.resolved_path.links {
            if !self.links.contains(link) {
                self.links.push(link.clone());
            }
        }
        let real = &path.resolved_path.real;
        let mut target = real.as_path();
        if path.role == GrantRole::Workspace {
            self.host_workspace = Some(real.clone());
            target = Path::new(WORKSPACE);
        }
        if self.already_shows(target, path.role) {
            return;
        }
        let name = real.to_string_lossy().into_owned();
        if path.writable() {
            self.listed.write.push(name);
        } else {
            self.listed.read.push(name);
            self.reads
                .push((real.clone(), path.role == GrantRole::Read));
        }
        self.grants.push(Grant {
            source: real.into(),
            target: target.into(),
            writable: path.writable(),
        });
    }

    fn already_shows(&self, target: &Path, role: GrantRole) -> bool {
        let mut in_place = self.grants.iter().filter(|each| each.source == each.target);
        if role == GrantRole::Implicit {
            let is_in_system = SYSTEM_FOLDERS.iter().any(|top| target.starts_with(top));
            return is_in_system || in_place.any(|grant| target.starts_with(&grant.target));
        }
        // Writable grants come first, so a path that is named both ways is writable.
        in_place.any(|grant| target == grant.target)
    }
}

impl<'a> NamedPath<'a> {
    fn resolve(given: &'a Path, role: GrantRole) -> Result<Self, Error> {
        let error = match ResolvedPath::follow(given) {
            Ok(resolved_path) if role == GrantRole::Workspace && !resolved_path.real.is_dir() => {
                io::ErrorKind::NotADirectory.into()
            }
            Ok(resolved_path) => {
                return Ok(Self {
                    given,
                    resolved_path,
                    role,
                });
            }
            Err(error) => error,
        };
        if error.kind() == io::ErrorKind::NotFound {
            let remedy = "create it first, or correct the path";
            return Err(role.refuse(given, "does not exist", remedy));
        }
        let reason = format!("cannot be used: {error}");
        Err(role.refuse(given, &reason, "correct the path"))
    }

    fn writable(&self) -> bool {
        matches!(self.role, GrantRole::Workspace | GrantRole::Write)
    }

    fn refuse(&self, reason: &str, remedy: &str) -> Error {
        self.role.refuse(self.given, reason, remedy)
    }

    fn caveats(&self) -> Vec<String> {
        let given = quoted(&self.given.to_string_lossy());
        let real = &self.resolved_path.real;
        let mut caveats = Vec::new();
        if self.role != GrantRole::Implicit
            && self.resolved_path.has_links()
            && self.given.is_symlink()
        {
            let real = quoted(&real.to_string_lossy());
            caveats.push(format!("{given} is a link, so the grant is {real}"));
        }
        if self.role == GrantRole::Read && real == Path::new("/tmp") {
            caveats.push("the host's /tmp covers the sandbox's, read-only".into());
        }
        caveats
    }

    /// Refuses a path that would open the host, cover a private folder, or be chosen by an earlier workload.
    fn check(&self, writable: &[&Path], private: &[PathBuf]) -> Result<(), Error> {
        let real = &self.resolved_path.real;
        let shared_memory = real
            .parent()
            .is_some_and(|parent| parent.starts_with("/dev/shm"));
        if real.parent().is_none()
            || real.starts_with("/proc")
            || (real.starts_with("/dev") && !shared_memory)
            || (real.starts_with("/sys") && self.writable())
        {
            let reason = "would open the host's kernel or devices to the workload";
            return Err(self.refuse(reason, "grant only the folders that hold the data"));
        }
        let covered = [HOME, SCRIPTS]
            .into_iter()
            .find(|own| Path::new(own).starts_with(real));
        if let Some(own) = covered.filter(|_| self.role != GrantRole::Workspace) {
            let reason = format!("would cover the sandbox's own {own}");
            return Err(self.refuse(&reason, "grant a folder beneath it"));
        }
        if let Some(path) = private
            .iter()
            .find(|path| path.starts_with(real) || real.starts_with(path))
        {
            let reason = format!(
                "overlaps {}, which holds a secret or controls sandboxes",
                quoted(&path.to_string_lossy())
            );
            return Err(self.refuse(
                &reason,
                "keep the config file, secrets, the image store and a server's state folder outside every grant",
            ));
        }
        if let Some(link) = self.resolved_path.link_out_of(writable) {
            let reason = format!(
                "leads out of a writable folder through the link {}",
                quoted(&link.to_string_lossy())
            );
            return Err(self.refuse(
                &reason,
                "check where the link points, and name that path instead",
            ));
        }
        Ok(())
    }
}

impl GrantRole {
    fn refuse(self, given: &Path, reason: &str, remedy: &str) -> Error {
        let noun = match self {
            Self::Workspace => "the workspace",
            Self::Write => "the writable path",
            Self::Read => "the readable path",
            Self::Implicit => "the interpreter's folder",
        };
        Error::invalid(
            format!("{noun} {} {reason}", quoted(&given.to_string_lossy())),
            remedy,
        )
    }
}
