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
pub struct ScratchPaths {
    /// This folder holds the others, except a granted or stored workspace.
    pub home: PathBuf,
    pub workspace: PathBuf,
    pub temporary: PathBuf,
    pub scripts: PathBuf,
    /// This folder is last on the PATH.
    pub bin: PathBuf,
}

/// The private folder. It is removed when this is dropped, if the tracer has not done that.
pub(super) struct Scratch {
    pub paths: ScratchPaths,
}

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
        Ok(Self {
            paths: ScratchPaths {
                workspace: workspace.map_or(home.join("workspace"), Into::into),
                temporary: home.join("tmp"),
                scripts: home.join(".scripts"),
                bin: home.join("bin"),
                home,
            },
        })
    }

    pub fn make(&self, user: User) -> io::Result<()> {
        let ScratchPaths {
            home,
            workspace,
            temporary,
            bin,
            ..
        } = &self.paths;
        let mut made = vec![home.clone(), temporary.clone(), bin.clone()];
        if workspace.starts_with(home) {
            made.push(workspace.clone());
        }
        for folder in &made {
            fs::DirBuilder::new().mode(0o700).create(folder)?;
        }
        if let Some(python3) = system_python() {
            symlink(python3, bin.join("python"))?;
        }
        made.push(home.join(".gitconfig"));
        fs::write(home.join(".gitconfig"), git_identity())?;
        if user.changed {
            // The top folder changes owner last. Until then, no one else can swap what is beneath it.
            for path in made.iter().rev() {
                lchown(path, Some(user.uid), Some(user.gid))?;
            }
        }
        Ok(())
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        if let Err(error) = tree::remove_tree(&self.paths.home) {
            eprintln!(
                "shutfast: could not remove {}: {error}",
                self.paths.home.display()
            );
        }
    }
}

/// Gives a workspace that root's server keeps to this instance's user, and lets that user pass through the two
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
