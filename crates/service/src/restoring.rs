//! Readies a sandbox's folders for its next instance, with the files of its snapshot if it has one.
//!
//! Each step can be cut short by a crash, and is then done again by the next start.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use shutfast_api::text::quoted;
use shutfast_api::{BackendName, Code, Error};
use shutfast_backends::{LayerStack, UpperLayer, capabilities_for, remove_tree};
use shutfast_images::{ImageStore, StoredImage};
use shutfast_layers::file_copy::copy_metadata;
use shutfast_layers::snapshot::MergeLayers;
use shutfast_policy::Policy;
use shutfast_runtime::Instance;
use shutfast_store::{LayerChain, SavedImage, SnapshotFiles};

use crate::archives::{archive_of_layers, unpack_into};
use crate::errors::disk_error;
use crate::profile::Profile;
use crate::sandbox::Sandbox;
use crate::sandbox_files::{InstanceFolders, RestoreMethod, WorkspaceFolders};
use crate::sandboxes::Sandboxes;
use crate::state_folder::{SandboxFolders, create_folder, ready_workspace};

/// Folders that an instance can be opened on.
pub(crate) struct ReadyFolders {
    pub folders: InstanceFolders,
    archive: Option<PendingArchive>,
}

/// What the new instance must unpack, and the folder that is there until it has.
struct PendingArchive {
    file: File,
    unfinished: PathBuf,
}

impl ReadyFolders {
    /// Does what needs the instance.
    pub fn finish(self, instance: &Arc<Instance>) -> Result<InstanceFolders, Error> {
        if let Some(archive) = &self.archive {
            unpack_into(instance, &archive.file)?;
            remove_tree(&archive.unfinished).map_err(cannot_restore)?;
        }
        let folders = self.folders;
        for layers in folders
            .workspace_layers()
            .iter()
            .chain(&folders.root_layers())
        {
            // Overlayfs makes this folder unreadable, which would stop a backup. With no lower layer there is none.
            let work = layers.upper.work().join("work");
            match fs::set_permissions(work, fs::Permissions::from_mode(0o700)) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                changed => changed.map_err(cannot_restore)?,
            }
        }
        Ok(folders)
    }
}

fn cannot_restore(error: io::Error) -> Error {
    disk_error("restore the snapshot")(error)
}

impl Sandboxes {
    /// The caller holds the start ticket.
    pub(crate) fn ready_folders(
        &self,
        sandbox: &Sandbox,
        profile: &Profile,
        policy: &Policy,
    ) -> Result<ReadyFolders, Error> {
        let files = sandbox.files.get();
        let base = &files.base;
        let own = self.folder.of_sandbox(&sandbox.record.id, files.generation);
        let mut archive = None;
        let mut lower_bytes = base.root.size;
        let workspace = if !base.has_workspace() {
            WorkspaceFolders::Plain(ready_workspace(own.plain())?)
        } else if policy.workspace.is_some() {
            // The profile has gained a host folder, and the sandbox's own files wait until it has none again.
            WorkspaceFolders::Plain(ready_workspace(own.indexes())?)
        } else if !capabilities_for(policy).is_local {
            archive = Some(self.open_archive(base, &own, policy)?);
            WorkspaceFolders::Plain(ready_workspace(own.indexes())?)
        } else if base.archive.is_some() {
            if !own.plain().exists() || own.unfinished().exists() {
                archive = Some(self.open_archive(base, &own, policy)?);
                remove_tree(&own.plain()).map_err(cannot_restore)?;
            }
            WorkspaceFolders::Plain(ready_workspace(own.plain())?)
        } else if self.restore_method(sandbox, profile, policy) == Some(RestoreMethod::Overlay) {
            lower_bytes += base.workspace.size;
            let layers = self.stack(&base.workspace, own.upper())?;
            ready_workspace(layers.upper.files())?;
            WorkspaceFolders::Layered(layers)
        } else {
            self.copy_layers(&base.workspace, &own)?;
            WorkspaceFolders::Plain(ready_workspace(own.plain())?)
        };
        let root = match &base.image {
            Some(saved) => {
                let image = find_image(&self.parts.image_store(&sandbox.record.tenant)?, saved)?;
                Some((self.stack(&base.root, own.root())?, image))
            }
            None => None,
        };
        let folders = InstanceFolders {
            workspace,
            root,
            lower_bytes,
            is_temporary: self.parts.is_temporary,
        };
        Ok(ReadyFolders { folders, archive })
    }

    /// How the sandbox has its snapshot's workspace, or will have it. `None` if it was not made from one.
    pub(crate) fn restore_method(
        &self,
        sandbox: &Sandbox,
        profile: &Profile,
        policy: &Policy,
    ) -> Option<RestoreMethod> {
        let files = sandbox.files.get();
        if !files.base.has_workspace() {
            return None;
        }
        let own = self.folder.of_sandbox(&sandbox.record.id, files.generation);
        let backend = match &sandbox.record.image {
            Some(image) => image.backend,
            None => profile.info.sandbox_enforcement.backend,
        };
        if backend != BackendName::Native || files.base.archive.is_some() || own.plain().exists() {
            return Some(RestoreMethod::Copy);
        }
        let policy = Policy {
            backend,
            ..policy.clone()
        };
        let (lower, upper) = (&self.folder.layers, &self.folder.workspaces);
        match self.backends.can_overlay(&policy, lower, upper) {
            Ok(()) => Some(RestoreMethod::Overlay),
            Err(reason) => {
                tracing::debug!("snapshots are restored by copying, because {reason}");
                Some(RestoreMethod::Copy)
            }
        }
    }

    fn stack(&self, chain: &LayerChain, upper: UpperLayer) -> Result<LayerStack, Error> {
        let lower = self.parts.paths(chain);
        if let Some(top) = lower.first()
            && !upper.files().exists()
        {
            make_upper(&upper, top).map_err(cannot_restore)?;
        }
        Ok(LayerStack { lower, upper })
    }

    /// Makes the plain folder, unless it is there. It has what an earlier instance wrote over the layers too.
    fn copy_layers(&self, chain: &LayerChain, own: &SandboxFolders) -> Result<(), Error> {
        if !own.plain().exists() {
            let mut layers = self.parts.paths(chain);
            if own.upper().files().exists() {
                layers.insert(0, own.upper().files());
            }
            let copy = empty_folder(own.unfinished())?;
            // After a power cut, a copy that had its name but not its data would pass for the snapshot.
            MergeLayers::into_folder(&layers, &copy, !self.parts.is_temporary)?;
            fs::rename(copy, own.plain()).map_err(cannot_restore)?;
        }
        remove_tree(own.upper().folder()).map_err(cannot_restore)
    }

    fn open_archive(
        &self,
        base: &SnapshotFiles,
        own: &SandboxFolders,
        policy: &Policy,
    ) -> Result<PendingArchive, Error> {
        create_folder(&own.unfinished(), 0o700).map_err(cannot_restore)?;
        let file = match &base.archive {
            Some(id) => File::open(self.folder.part(id)).map_err(cannot_restore)?,
            None => {
                let layers = self.parts.paths(&base.workspace);
                let scratch = empty_folder(own.unfinished())?;
                archive_of_layers(&layers, &scratch, policy.limits.disk.0)?
            }
        };
        Ok(PendingArchive {
            file,
            unfinished: own.unfinished(),
        })
    }
}

fn find_image(store: &ImageStore, saved: &SavedImage) -> Result<StoredImage, Error> {
    store.find_by_id(&saved.id)?.ok_or_else(|| {
        let name = quoted(&saved.name);
        Error::new(
            Code::Conflict,
            format!("the image {name} that the sandbox's files lie on is no longer stored"),
            format!(
                "the operator must pull or import the one with the id {}",
                saved.id
            ),
        )
    })
}

/// The top folder of an overlay has the mode, time and attributes of its upper layer.
fn make_upper(upper: &UpperLayer, top_layer: &Path) -> io::Result<()> {
    let new = upper.folder().join("new");
    create_folder(&new, 0o700)?;
    let source = File::open(top_layer)?;
    copy_metadata(&source, &rustix::fs::fstat(&source)?, File::open(&new)?)?;
    fs::rename(new, upper.files())
}

fn empty_folder(path: PathBuf) -> Result<PathBuf, Error> {
    remove_tree(&path).map_err(cannot_restore)?;
    create_folder(&path, 0o700).map_err(cannot_restore)?;
    Ok(path)
}
