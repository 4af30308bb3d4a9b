//! The sandbox's private folder on the host. It stands in for a root of its own, and goes with the sandbox.

use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt, lchown, symlink};
use std::path::{Path, PathBuf};
use std::{fs, io};

use rustix::rand::GetRandomFlags;
use shutfast_guest::LEADING_FOLDER_MODE;
use shutfast_meter::tree;
use shutfast_system::git_identity;
use shutfast_system::search_path::system_python;

use super::user::User;

/// Where things are for the workload, which are their real places.
#[derive(Clone, Debug)]
pub struct ScratchPaths {
    /// This folder holds the others, except a granted or stored workspace. Workloads have no rights in it.
    pub top: PathBuf,
    /// The tracer's files, which workloads can read.
    pub view: PathBuf,
    /// The sandbox's sockets, which only the tracer uses.
    pub sockets: PathBuf,
    /// Workloads can write here, and in the folders below, which are inside it.
    pub home: PathBuf,
    pub workspace: PathBuf,
    pub temporary: PathBuf,
    pub lasting_temporary: PathBuf,
    pub shared_memory: PathBuf,
    /// It holds what workloads make in `/`.
    pub root: PathBuf,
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
        // The sandbox's /tmp has a link of this name, which the dot keeps out of `ls` and `rm -rf /tmp/*`.
        let top = base
            .canonicalize()?
            .join(format!(".shutfast-{:016x}", u64::from_ne_bytes(random)));
        let home = top.join("home");
        Ok(Self {
            paths: ScratchPaths {
                view: top.join("view"),
                sockets: top.join("sockets"),
                lasting_temporary: home.join(".var-tmp"),
                shared_memory: home.join(".shm"),
                root: home.join(".root"),
                workspace: workspace.map_or(home.join("workspace"), Into::into),
                temporary: home.join("tmp"),
                scripts: home.join(".scripts"),
                bin: home.join("bin"),
                home,
                top,
            },
        })
    }

    /// `links` are places inside it, each with the path that it is to lead to. Of the folders that are
    /// made to hold them, those in `leading` take no writes.
    pub fn make(
        &self,
        user: User,
        links: &[(PathBuf, &Path)],
        leading: &[PathBuf],
    ) -> io::Result<()> {
        let paths = &self.paths;
        let ScratchPaths {
            home,
            workspace,
            bin,
            ..
        } = paths;
        let folders = [
            &paths.top,
            &paths.view,
            &paths.sockets,
            home,
            bin,
            &paths.temporary,
            &paths.lasting_temporary,
            &paths.shared_memory,
            &paths.root,
        ];
        let mut made = Vec::from(folders.map(PathBuf::clone));
        // Programs expect these to exist.
        made.extend(["home", "run", "var"].map(|name| paths.root.join(name)));
        if workspace.starts_with(home) {
            made.push(workspace.clone());
        }
        let own_count = made.len();
        for (place, _) in links {
            let missing = place
                .ancestors()
                .skip(1)
                .take_while(|folder| !made.iter().any(|known| known == folder));
            let mut missing: Vec<_> = missing.map(PathBuf::from).collect();
            missing.reverse();
            made.extend(missing);
        }
        for folder in &made {
            fs::DirBuilder::new().mode(0o700).create(folder)?;
        }
        for (place, target) in links {
            symlink(target, place)?;
        }
        let above_links = made[own_count..].iter();
        for folder in above_links.filter(|folder| leading.contains(folder)) {
            fs::set_permissions(folder, fs::Permissions::from_mode(LEADING_FOLDER_MODE))?;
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
        if let Err(error) = tree::remove_tree(&self.paths.top) {
            eprintln!(
                "shutfast: could not remove {}: {error}",
                self.paths.top.display()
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
