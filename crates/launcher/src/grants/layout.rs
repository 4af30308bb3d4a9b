//! From grants and overlays to a sandbox's mounts, in the order in which they are made.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use shutfast_api::text::quoted;
use shutfast_api::{Code, Error, PolicyOption::Hide};
use shutfast_policy::Overlays;

use super::grant::Grant;
use super::resolve::{MAX_GRANTS, ResolvedGrants};
use crate::inside::{HOME, SCRIPTS, WORKSPACE};
use crate::resolved_path::Symlink;

/// A workspace at one of these would cover a folder of the sandbox's own.
const PRIVATE_FOLDERS: [&str; 4] = [HOME, SCRIPTS, "/tmp", "/var/tmp"];

#[derive(Clone)]
struct PlannedMount {
    source: PathBuf,
    writable: bool,
    /// A pin mounts a folder on itself, only so that the folder cannot be renamed.
    is_pin: bool,
}

/// Mounts by the host path that they cover.
#[derive(Default)]
pub struct MountTree(BTreeMap<PathBuf, PlannedMount>);

impl MountTree {
    /// Lists each mount once, parents before their children.
    pub fn in_path_order(&self) -> Vec<Grant> {
        self.0
            .iter()
            .map(|(target, mount)| grant(target, mount))
            .collect()
    }

    /// The innermost mount around `path`, with its place. Pins do not count.
    fn around<'a>(&self, path: &'a Path) -> Option<(&'a Path, &PlannedMount)> {
        let mount_at = |folder| {
            self.0
                .get(folder)
                .filter(|mount| !mount.is_pin)
                .map(|mount| (folder, mount))
        };
        path.ancestors().skip(1).find_map(mount_at)
    }

    fn is_in_writable(&self, path: &Path) -> bool {
        self.around(path).is_some_and(|(_, mount)| mount.writable)
    }

    fn add(&mut self, target: &Path, source: &Path, writable: bool) {
        let mount = PlannedMount {
            source: source.into(),
            writable,
            is_pin: false,
        };
        self.0.insert(target.into(), mount);
    }

    fn pin(&mut self, folder: &Path) {
        if self.is_in_writable(folder) {
            self.0.entry(folder.into()).or_insert(PlannedMount {
                source: folder.into(),
                writable: true,
                is_pin: true,
            });
        }
    }

    /// Without this, a workload could move a path to where the next run does not look for it.
    fn pin_folders_above(&mut self, path: &Path) {
        for folder in path.ancestors().skip(1) {
            self.pin(folder);
        }
    }
}

impl ResolvedGrants {
    /// The mounts of a sandbox whose root we make ourselves. There, `/workspace` is a link.
    pub fn mounted_natively(&self, overlays: &Overlays) -> Result<Self, Error> {
        let mut resolved = self.mounted(overlays, with_pins_covered, |place| {
            place == Path::new(WORKSPACE)
        })?;
        // The name is the sandbox's own, even if the host has a link of that name.
        resolved.links.retain(|link| link.path != WORKSPACE);
        if !resolved.workspace_inside.starts_with(WORKSPACE) {
            let points_to = resolved.workspace_inside.clone().into();
            resolved.links.push(Symlink {
                path: WORKSPACE.into(),
                points_to,
            });
        }
        Ok(resolved)
    }

    /// Replaces the grants with the mounts that show them under `overlays`. `order` lists the mounts as they are
    /// to be made. `needs_alias` is given the workspace's place, and says whether to mount it at [`WORKSPACE`].
    pub fn mounted(
        &self,
        overlays: &Overlays,
        order: fn(&MountTree) -> Vec<Grant>,
        needs_alias: fn(&Path) -> bool,
    ) -> Result<Self, Error> {
        let mut resolved = self.clone();
        let inside = self.place_workspace(overlays, &mut resolved.caveats);
        let mut mounts = self.required_mounts(overlays);
        // A pin may take a second mount, and so may anything in a workspace that is mounted twice.
        let spare = MAX_GRANTS.saturating_sub(2 * mounts.0.len() + 2 * overlays.pinned.len()) / 2;
        for path in overlays.read_only.iter().take(spare) {
            let is_named = mounts.0.get(path).is_some_and(|mount| !mount.is_pin);
            if !is_named && mounts.is_in_writable(path) {
                mounts.add(path, path, false);
            }
            resolved.read_only.push(path.clone());
        }
        for folder in &overlays.pinned {
            mounts.pin(folder);
        }

        resolved
            .grants
            .retain(|grant| Some(&grant.source) == self.persistent_workspace.as_ref());
        let mut at_alias = Vec::new();
        for grant in order(&mounts) {
            let relative = self
                .host_workspace
                .as_ref()
                .and_then(|top| Path::new(&grant.target).strip_prefix(top).ok());
            let Some(relative) = relative else {
                resolved.grants.push(grant);
                continue;
            };
            if needs_alias(&inside) {
                let target = Path::new(WORKSPACE)
                    .join(relative)
                    .components()
                    .collect::<PathBuf>();
                at_alias.push(Grant {
                    target: target.into(),
                    ..grant.clone()
                });
            }
            if inside != Path::new(WORKSPACE)
                || self.is_granted_beside_workspace(grant.target.as_ref())
            {
                resolved.grants.push(grant);
            }
        }
        // Other grants may lie beneath it.
        resolved.grants.splice(..0, at_alias);
        if resolved.grants.len() > MAX_GRANTS {
            let count = overlays.hidden.len();
            return Err(Error::new(
                Code::TooLarge,
                format!(
                    "the granted paths, and {count} hidden ones in them, need more than {MAX_GRANTS} mounts"
                ),
                format!("give {Hide} a folder that holds several, or `!NAME` for non-secrets"),
            ));
        }
        resolved.workspace_inside = inside;
        Ok(resolved)
    }

    /// Where the sandbox works: the workspace's real path, unless that conflicts with the sandbox's own folders.
    fn place_workspace(&self, overlays: &Overlays, caveats: &mut Vec<String>) -> PathBuf {
        let alias = Path::new(WORKSPACE);
        let Some(real) = self.host_workspace.as_ref().filter(|real| *real != alias) else {
            return alias.into();
        };
        let name = quoted(&real.to_string_lossy());
        if real.starts_with(alias) && overlays.needs_real_path {
            caveats.push(format!(
                "{name} lies beneath {WORKSPACE}, so that name does not lead to it"
            ));
            return real.clone();
        }
        let mut sources = self.grants.iter().map(|grant| Path::new(&grant.source));
        let is_alias_taken = sources.any(|source| source.starts_with(alias));
        if is_alias_taken
            || PRIVATE_FOLDERS
                .iter()
                .any(|own| Path::new(own).starts_with(real))
        {
            caveats.push(format!(
                "{name} cannot have its own name in the sandbox, and is seen as {WORKSPACE}"
            ));
            return alias.into();
        }
        real.clone()
    }

    /// Whether a path in the workspace is also in a grant that keeps its own place.
    fn is_granted_beside_workspace(&self, path: &Path) -> bool {
        let mut others = self.grants.iter().filter(|grant| grant.target != WORKSPACE);
        !path.starts_with(WORKSPACE) && others.any(|grant| path.starts_with(&grant.source))
    }

    /// The mounts that the grants and the hidden paths need. Protected paths get what room is left.
    fn required_mounts(&self, overlays: &Overlays) -> MountTree {
        let mut mounts = MountTree::default();
        let mut granted: Vec<_> = self
            .grants
            .iter()
            .filter(|grant| Some(&grant.source) != self.persistent_workspace.as_ref())
            .collect();
        // A path that is named both ways is writable.
        granted.sort_by_key(|grant| grant.writable);
        for grant in granted {
            mounts.add(grant.source.as_ref(), grant.source.as_ref(), grant.writable);
        }
        for pointer in &overlays.worktree_pointers {
            mounts.add(pointer, pointer, false);
        }
        for stand_in in &overlays.stand_ins {
            mounts.add(&stand_in.target, &stand_in.source, false);
        }
        let places: Vec<_> = mounts
            .0
            .iter()
            .map(|(path, mount)| (path.clone(), mount.writable))
            .collect();
        for (path, writable) in places {
            let is_in_protected = overlays
                .protected
                .iter()
                .any(|protected| path.starts_with(protected));
            let is_workspace = Some(&path) == self.host_workspace.as_ref();
            if !writable {
                mounts.pin_folders_above(&path);
            } else if mounts.is_in_writable(&path) && !is_in_protected && !is_workspace {
                // As a mount point it could not be replaced, which is how git and editors save a file.
                mounts.0.remove(&path);
            }
        }
        mounts
    }
}

fn grant(target: &Path, mount: &PlannedMount) -> Grant {
    Grant {
        source: mount.source.clone().into(),
        target: target.into(),
        writable: mount.writable,
    }
}

/// A folder cannot be renamed while it is a mount point, even of a mount that another covers. So each writable
/// mount is made again over its pins. Files can then be moved in and out of the pinned folders as usual.
fn with_pins_covered(mounts: &MountTree) -> Vec<Grant> {
    let mut grants = Vec::new();
    for (target, mount) in mounts.0.iter().filter(|(_, mount)| !mount.is_pin) {
        let is_its_pin = |(path, inner): &(&PathBuf, &PlannedMount)| {
            inner.is_pin
                && mounts
                    .around(path)
                    .is_some_and(|(outer, _)| outer == target)
        };
        let pins: Vec<_> = mounts
            .0
            .iter()
            .filter(is_its_pin)
            .filter(|_| mount.writable)
            .collect();
        if !pins.is_empty() {
            grants.push(grant(target, mount));
            grants.extend(pins.into_iter().map(|(path, pin)| grant(path, pin)));
        }
        grants.push(grant(target, mount));
    }
    grants
}
