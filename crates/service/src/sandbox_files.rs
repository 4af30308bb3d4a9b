//! Where a sandbox's files are, and what it remembers of its last snapshot.

use std::path::{Path, PathBuf};

use parking_lot::Mutex;
use serde::Serialize;
use shutfast_backends::{LayerStack, SandboxSpec};
use shutfast_images::StoredImage;
use shutfast_store::{SandboxOrigin, SnapshotFiles};
use utoipa::ToSchema;

use crate::parts::PartLease;

#[derive(Default)]
pub(crate) struct FileState {
    /// As the store has it. It changes only under a stop ticket.
    current: Mutex<SandboxOrigin>,
    /// Held for the whole of a snapshot or a rollback, so that they take turns.
    pub last_save: Mutex<Option<LastSave>>,
    /// Held while its folders are removed. So rollbacks cannot leave files behind faster than those go.
    pub removing: Mutex<()>,
}

/// The layers that the sandbox's index files describe.
pub(crate) struct LastSave {
    pub files: SnapshotFiles,
    pub workspace: PathBuf,
    /// A snapshot's layers go when it is deleted. Those that were saved for forks, which often end soon, are kept.
    pub lease: Option<PartLease>,
}

impl FileState {
    pub fn get(&self) -> SandboxOrigin {
        self.current.lock().clone()
    }

    pub fn set(&self, files: SandboxOrigin) {
        *self.current.lock() = files;
    }
}

/// How a snapshot's workspace reaches a sandbox.
#[derive(Clone, Copy, PartialEq, Serialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum RestoreMethod {
    /// The sandbox shares the snapshot's files, and stores only its changes.
    Overlay,
    /// The sandbox gets a copy of every file.
    Copy,
}

/// The folders in which one instance keeps its files.
#[derive(Clone)]
pub(crate) struct InstanceFolders {
    pub workspace: WorkspaceFolders,
    /// The layers over its image, and that image.
    pub root: Option<(LayerStack, StoredImage)>,
    pub lower_bytes: u64,
    pub is_temporary: bool,
}

#[derive(Clone)]
pub(crate) enum WorkspaceFolders {
    Plain(PathBuf),
    Layered(LayerStack),
}

impl InstanceFolders {
    /// The folder that takes what is written to the workspace.
    pub fn written(&self) -> PathBuf {
        match &self.workspace {
            WorkspaceFolders::Plain(folder) => folder.clone(),
            WorkspaceFolders::Layered(layers) => layers.upper.files(),
        }
    }

    pub fn workspace_layers(&self) -> Option<&LayerStack> {
        match &self.workspace {
            WorkspaceFolders::Plain(_) => None,
            WorkspaceFolders::Layered(layers) => Some(layers),
        }
    }

    pub fn root_layers(&self) -> Option<&LayerStack> {
        self.root.as_ref().map(|(layers, _)| layers)
    }

    pub fn give_to<'a>(&'a self, spec: SandboxSpec<'a>) -> SandboxSpec<'a> {
        let spec = SandboxSpec {
            root_layers: self.root_layers(),
            stored_image: self.root.as_ref().map(|(_, image)| image),
            lower_bytes: self.lower_bytes,
            volatile_layers: self.is_temporary,
            ..spec
        };
        match &self.workspace {
            WorkspaceFolders::Plain(folder) => spec.stored_in(Some(Path::new(folder))),
            WorkspaceFolders::Layered(layers) => spec.layered_in(layers),
        }
    }
}
