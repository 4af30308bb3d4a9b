//! A sandbox whose user has another name, and whose home, `/home/NAME`, is its workspace.
//!
//! This is for clients that expect such a user. It changes only names, and the user has the same ids and rights.

use std::path::{Path, PathBuf};

use shutfast_launcher::{ResolvedGrants, Symlink, WORKSPACE};
use shutfast_policy::Policy;

#[derive(Clone, Copy)]
pub struct UserAccount<'a> {
    pub name: &'a str,
}

impl UserAccount<'_> {
    pub(crate) fn home(self) -> PathBuf {
        Path::new("/home").join(self.name)
    }

    /// Mounts a server's workspace at the home, and makes `/workspace` a link. An operator's workspace keeps its
    /// real path, so the home is the link.
    pub(crate) fn place_home(self, grants: &mut ResolvedGrants) {
        let home = self.home();
        let targets = grants.grants.iter().map(|grant| &grant.target);
        let mut places = targets.chain(grants.links.iter().map(|link| &link.path));
        if places.any(|place| Path::new(place).starts_with(&home)) {
            let caveat = format!(
                "{} is not the workspace, because a granted path lies there",
                home.display()
            );
            return grants.caveats.push(caveat);
        }
        let stored = grants.persistent_workspace.as_ref();
        let mut mounts = grants.grants.iter_mut();
        let mut link = home.clone();
        if let Some(mount) = mounts.find(|grant| Some(&grant.source) == stored) {
            mount.target = home.clone().into();
            grants.workspace_inside = home;
            link = WORKSPACE.into();
        }
        grants.links.push(Symlink {
            path: link.into(),
            points_to: grants.workspace_inside.clone().into(),
        });
    }

    /// The variables that name the user, to follow the usual ones. Programs would litter an operator's workspace
    /// with their settings, so that never becomes `HOME`.
    pub(crate) fn variables(self, policy: &Policy, workspace: &Path) -> Vec<(String, String)> {
        let mut env = Vec::from(["USER", "LOGNAME"].map(|name| (name.into(), self.name.into())));
        if policy.workspace.is_none() {
            env.push(("HOME".into(), workspace.to_string_lossy().into_owned()));
        }
        env
    }
}
