//! The sandbox's private folder on the host. It stands in for a root of its own, and goes with the sandbox.

use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt, lchown, symlink};
use std::path::{Path, PathBuf};
use std::{fs, io};

use rustix::rand::GetRandomFlags;
use shutfast_launcher::git_identity;
use shutfast_launcher::system_paths::system_python;
use shutfast_meter::tree;

use super::user::User;

/// Where things are for the workload, which are their real places.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Places {
    /// It holds the others, but for a workspace that was granted or lasts.
    pub home: PathBuf,
    pub workspace: PathBuf,
    pub temporary: PathBuf,
    pub scripts: PathBuf,
    /// Last on the PATH.
    pub bin: PathBuf,
}

/// Removed when dropped, if the tracer has not done that.
pub(super) struct Scratch(pub Places);

impl Scratch {
    /// Chooses the names, and makes nothing yet.
    pub fn name(workspace: Option<&Path>) -> io::Result<Self> {
        let mut random = [0; 8];
        rustix::rand::getrandom(&mut random, GetRandomFlags::empty())?;
        let base = Some(std::env::temp_dir())
            .filter(|base| base.is_absolute())
            .unwrap_or("/tmp".into());
        let home = base
            .canonicalize()?
            .join(format!("shutfast-{:016x}", u64::from_ne_bytes(random)));
        Ok(Self(Places {
            workspace: workspace.map_or(home.join("workspace"), Into::into),
            temporary: home.join("tmp"),
            scripts: home.join(".scripts"),
            bin: home.join("bin"),
            home,
        }))
    }

    pub fn make(&self, user: User) -> io::Result<()> {
        let Places {
            home,
            workspace,
            temporary,
            bin,
            ..
        } = &self.0;
        let own_workspace = workspace.starts_with(home).then_some(workspace);
        let mut made: Vec<PathBuf> = [home, temporary, bin]
            .into_iter()
            .chain(own_workspace)
            .cloned()
            .collect();
        made.iter()
            .try_for_each(|folder| fs::DirBuilder::new().mode(0o700).create(folder))?;
        if let Some(python3) = system_python() {
            symlink(python3, bin.join("python"))?;
        }
        made.push(home.join(".gitconfig"));
        fs::write(home.join(".gitconfig"), git_identity())?;
        // The top last: until then no one else can swap what is beneath it.
        let mut to_give = made.iter().rev().filter(|_| user.changed);
        to_give.try_for_each(|path| lchown(path, Some(user.uid), Some(user.gid)))
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        if let Err(error) = tree::remove_tree(&self.0.home) {
            eprintln!(
                "shutfast: could not remove {}: {error}",
                self.0.home.display()
            );
        }
    }
}

/// Gives a workspace that root's server keeps to this box's user, and lets that user pass through the two
/// folders above it, which are the server's too. They still cannot be listed.
pub(super) fn lend(workspace: &Path, user: User) -> io::Result<()> {
    let found = workspace.metadata()?;
    if found.uid() != user.uid {
        tree::give(workspace, user.ids())?;
    }
    if user.changed {
        fs::set_permissions(workspace, fs::Permissions::from_mode(0o700))?;
        for folder in workspace.ancestors().skip(1).take(2) {
            fs::set_permissions(
                folder,
                fs::Permissions::from_mode(folder.metadata()?.mode() | 0o011),
            )?;
        }
    }
    Ok(())
}
