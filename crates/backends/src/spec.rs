//! What a sandbox is to be made of, whichever back end makes it.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use shutfast_api::{BackendName, Error, PublishedPort};
use shutfast_images::{ImageStore, StoredImage};
use shutfast_launcher::{ResolvedGrants, ResolvedPath};
use shutfast_layers::LayerStack;
use shutfast_policy::{Overlays, Policy};
use shutfast_protocol::Lifetime;

use crate::account::UserAccount;
use crate::resident::ResidentLauncher;
use crate::warm::Template;

/// The description of one instance. All of it comes from the operator or from shutfast, none from a request.
#[derive(Clone, Copy)]
pub struct SandboxSpec<'a> {
    pub policy: &'a Policy,
    pub root: Root<'a>,
    /// The image that the policy names, for `native`. Without it, that back end looks for it by name.
    pub stored_image: Option<&'a StoredImage>,
    /// Keeps what is written to a stored image's root, which is otherwise thrown away. Its lower layers lie
    /// over the image's, and may be none. They are the server's, as for [`FolderOwner::Server`].
    pub root_layers: Option<&'a LayerStack>,
    pub workspace: Workspace<'a>,
    /// What the server's lower layers, of the workspace and of the root, count for toward the disk limit.
    pub lower_bytes: u64,
    /// The folders of interpreters that the operator named.
    pub implicit_reads: &'a [PathBuf],
    /// Those of them that belong to toolchains which the work may never start.
    pub optional_reads: &'a [PathBuf],
    /// The repository of a workspace that is a linked worktree. It is writable.
    pub repository: Option<&'a Path>,
    /// What is hidden and protected in the grants.
    pub overlays: Option<&'a Overlays>,
    /// The config file and the like, which no grant may overlap.
    pub private: &'a [PathBuf],
    /// The ports that the runtime will open to the host. They are only reported.
    pub published_ports: &'a [PublishedPort],
    /// This starts the sandbox, unless it has a template, whose own launcher then does.
    pub launcher: Option<&'a Arc<ResidentLauncher>>,
    /// A fork of this template is to wait in the sandbox.
    pub warm: Option<(&'a Template, Lifetime)>,
    /// The back end that held this policy before. `auto` does not step down from the strongest one.
    pub previous_backend: Option<BackendName>,
    /// Whose share of a server's CPUs the sandbox uses.
    pub tenant: Option<&'a str>,
    /// The persistent sandbox that it belongs to, whose changes under review it goes on with.
    pub sandbox_id: Option<&'a str>,
    /// Only `native` and `landlock` can rename their user.
    pub account: Option<UserAccount<'a>>,
    /// It is built only to learn whether that can be done, and will be given no work.
    pub is_trial: bool,
    /// The server's overlays flush nothing, even on `fsync`. Otherwise the end of each flushes its whole disk.
    pub volatile_layers: bool,
}

/// Where the sandbox's system folders come from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Root<'a> {
    /// The folders of the machine that runs the sandbox, read-only.
    Host,
    Image(&'a str),
}

/// The sandbox's working folder.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Workspace<'a> {
    /// An empty folder that ends with the instance.
    Scratch,
    Folder {
        path: &'a Path,
        owner: FolderOwner,
    },
    /// An overlay. The upper layer's folders are made if they are missing, and no other instance may be using it.
    ///
    /// The operator's has one lower layer, the real path of the policy's workspace, to which nothing is written.
    /// The server's lower layers share a parent folder, and may be none.
    Layered {
        layers: &'a LayerStack,
        owner: FolderOwner,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FolderOwner {
    /// The policy grants the folder.
    Operator,
    /// The folder is in the state folder, and counts toward the disk limit. A back end may change the
    /// owner or mode of it and of the two folders above it.
    Server,
}

impl<'a> SandboxSpec<'a> {
    pub fn new(policy: &'a Policy) -> Self {
        let workspace = match &policy.workspace {
            Some(path) => Workspace::Folder {
                path,
                owner: FolderOwner::Operator,
            },
            None => Workspace::Scratch,
        };
        Self {
            policy,
            root: Root::of(policy),
            stored_image: None,
            root_layers: None,
            workspace,
            lower_bytes: 0,
            implicit_reads: &[],
            optional_reads: &[],
            repository: None,
            overlays: None,
            private: &[],
            published_ports: &[],
            launcher: None,
            warm: None,
            previous_backend: None,
            tenant: None,
            sandbox_id: None,
            account: None,
            is_trial: false,
            volatile_layers: false,
        }
    }

    /// Keeps the workspace in a folder of the server's, unless the policy grants one.
    pub fn stored_in(self, folder: Option<&'a Path>) -> Self {
        let (Workspace::Scratch, Some(path)) = (self.workspace, folder) else {
            return self;
        };
        Self {
            workspace: Workspace::Folder {
                path,
                owner: FolderOwner::Server,
            },
            ..self
        }
    }

    /// Keeps the workspace in layers of the server's, unless the policy grants one.
    pub fn layered_in(self, layers: &'a LayerStack) -> Self {
        let Workspace::Scratch = self.workspace else {
            return self;
        };
        Self {
            workspace: Workspace::Layered {
                layers,
                owner: FolderOwner::Server,
            },
            ..self
        }
    }

    /// The stacks whose lower layers are the server's.
    pub(crate) fn stored_stacks(&self) -> Vec<LayerStack> {
        let workspace = match self.workspace {
            Workspace::Layered {
                layers,
                owner: FolderOwner::Server,
            } => Some(layers),
            _ => None,
        };
        let stacks = workspace.into_iter().chain(self.root_layers);
        stacks.cloned().collect()
    }

    pub(crate) fn has_layers(&self) -> bool {
        self.root_layers.is_some() || matches!(self.workspace, Workspace::Layered { .. })
    }

    /// Resolves the grants of `policy` with the implicit reads, less each optional one that would be refused.
    pub(crate) fn resolve_grants(&self, policy: &Policy) -> Result<ResolvedGrants, Error> {
        let private = [self.private, &ways_to_images(policy)].concat();
        let resolve = |reads: &[PathBuf]| ResolvedGrants::resolve(policy, reads, &private);
        if let Ok(grants) = resolve(self.implicit_reads) {
            return Ok(grants);
        }
        let mut reads = self.implicit_reads.to_vec();
        reads.retain(|path| !self.optional_reads.contains(path));
        let mut grants = resolve(&reads)?;
        for path in self.optional_reads {
            reads.push(path.clone());
            match resolve(&reads) {
                Ok(with_path) => grants = with_path,
                Err(_) => reads.truncate(reads.len() - 1),
            }
        }
        Ok(grants)
    }
}

/// The image store, and each link on the way to it. A store that was never made keeps no folder from being granted.
fn ways_to_images(policy: &Policy) -> Vec<PathBuf> {
    if policy.workspace.is_none() && policy.read.is_empty() && policy.write.is_empty() {
        return Vec::new();
    }
    let store = ImageStore::of_user()
        .ok()
        .filter(|store| store.path().exists());
    let followed = store.and_then(|store| ResolvedPath::follow(store.path()).ok());
    followed.map_or_else(Vec::new, |path| path.stops().map(Path::to_owned).collect())
}

impl<'a> Root<'a> {
    pub fn of(policy: &'a Policy) -> Self {
        policy.image.as_deref().map_or(Self::Host, Self::Image)
    }
}

impl<'a> Workspace<'a> {
    /// The layers, if they lie over the operator's folder.
    pub fn under_review(self) -> Option<&'a LayerStack> {
        match self {
            Self::Layered {
                layers,
                owner: FolderOwner::Operator,
            } => Some(layers),
            _ => None,
        }
    }

    /// The folder, if it is the server's own.
    pub fn stored(self) -> Option<&'a Path> {
        match self {
            Self::Folder {
                path,
                owner: FolderOwner::Server,
            } => Some(path),
            _ => None,
        }
    }
}
