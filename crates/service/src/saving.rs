//! Takes snapshots. Each adds a layer with what has changed since the sandbox's last one, while its processes go on.

use std::ffi::OsString;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use shutfast_api::{Code, Error, Time};
use shutfast_backends::capabilities_for;
use shutfast_layers::copy::Marks;
use shutfast_layers::snapshot::{MergeLayers, SaveLayer, over_disk_limit};
use shutfast_protocol::FileOp;
use shutfast_runtime::call::Source;
use shutfast_store::{
    ChainLink, Label, LayerChain, SandboxState, Snapshot, SnapshotFiles, SnapshotFormat, Token,
    new_id,
};

use crate::archives::write_archive;
use crate::errors::{disk_error, log_if_failed, not_found};
use crate::parts::PartLease;
use crate::quota;
use crate::sandbox::{Sandbox, SandboxInstance};
use crate::sandbox_files::LastSave;
use crate::sandboxes::Sandboxes;
use crate::snapshots::missing_files;
use crate::state_folder::create_folder;

/// Each layer costs a little in every lookup of a name that it does not have.
const MAX_CHAIN_LAYERS: usize = 16;

/// One of a sandbox's two trees, which are its workspace and its root.
struct TreeToSave<'a> {
    source: PathBuf,
    /// The layers beneath the source, if it is an upper layer.
    base: Option<&'a LayerChain>,
    /// What the index describes, if it can be used.
    last: Option<&'a LayerChain>,
    index: PathBuf,
    is_workspace: bool,
}

impl Sandboxes {
    pub fn create_snapshot(&self, who: &Token, id: &str) -> Result<Snapshot, Error> {
        self.create_labelled_snapshot(who, id, None)
    }

    pub fn create_labelled_snapshot(
        &self,
        who: &Token,
        id: &str,
        label: Option<Label>,
    ) -> Result<Snapshot, Error> {
        let sandbox = self.find(who, id)?;
        let quota = self.settings.get().config.tenant(&who.tenant).snapshots.0;
        let over_quota = || quota::exceeded(quota.into(), "snapshots", "delete one");
        // The store checks this too, but only after the work of copying.
        if self.snapshots.list(who)?.len() >= quota as usize {
            return Err(over_quota());
        }
        let mut lease = self.parts.lease();
        let files = self.save_files(who, &sandbox, &mut lease)?;
        let snapshot = Snapshot {
            id: new_id("snap")?,
            sandbox: sandbox.record.id.clone(),
            size: files.size(),
            format: SnapshotFormat::of(&files),
            created_at: Time::now(),
            files,
            label,
        };
        if !self.store.add_snapshot(&snapshot, quota, who.actor())? {
            return Err(over_quota());
        }
        Ok(snapshot)
    }

    /// Puts the sandbox's files on the disk as parts, which `lease` keeps.
    pub(crate) fn save_files(
        &self,
        who: &Token,
        sandbox: &Sandbox,
        lease: &mut PartLease,
    ) -> Result<SnapshotFiles, Error> {
        let _permit = self.quotas.begin_file_call(who)?;
        let _in_use = sandbox.mark_in_use();
        let mut last_save = sandbox.files.last_save.lock();
        let (_, policy) = sandbox.policy(&self.settings.get())?;
        self.ready_or_paused(sandbox, who, &policy)?;
        let current = sandbox.state.instance().ok_or_else(stopped_meanwhile)?;
        // A failure may leave the index files ahead of any layer, so they count again only after a success.
        let last = last_save.take();
        let saved = self.save_trees(who, sandbox, &current, last, lease);
        // A sandbox's folders are removed or replaced only after one of these, and the copy may then lack files.
        if sandbox.state.state() == SandboxState::Removed {
            // The indexes may have been made since.
            log_if_failed(self.remove_files(sandbox));
            return Err(not_found("sandbox"));
        }
        let (files, next) = saved?;
        let own = sandbox.files.get();
        let own = self.folder.of_sandbox(&sandbox.record.id, own.generation);
        if current.folders.workspace_layers().is_some() && own.plain().exists() {
            return Err(stopped_meanwhile());
        }
        self.folder.flush_names_of_parts()?;
        *last_save = next;
        Ok(files)
    }

    fn save_trees(
        &self,
        who: &Token,
        sandbox: &Sandbox,
        current: &Arc<SandboxInstance>,
        last: Option<LastSave>,
        lease: &mut PartLease,
    ) -> Result<(SnapshotFiles, Option<LastSave>), Error> {
        let own = sandbox.files.get();
        let base = &own.base;
        if !lease.add(base) {
            return Err(missing_files());
        }
        let indexes = self.folder.of_sandbox(&sandbox.record.id, own.generation);
        let indexes = indexes.indexes();
        create_folder(&indexes, 0o700).map_err(disk_error("make a snapshot's index"))?;
        let workspace = current.folders.written();
        let last = last.filter(|last| last.workspace == workspace && lease.add(&last.files));
        let policy = &current.policy;
        // A snapshot that is larger than the disk limit could not be restored under it.
        let limit = policy.limits.disk.0;
        let mut files = SnapshotFiles {
            image: base.image.clone(),
            ..SnapshotFiles::default()
        };
        let mut has_indexes = true;
        if let Some(layers) = current.folders.root_layers() {
            let tree = TreeToSave {
                source: layers.upper.files(),
                base: Some(&base.root),
                last: last.as_ref().map(|last| &last.files.root),
                index: indexes.join("root"),
                is_workspace: false,
            };
            (files.root, has_indexes) = self.save_tree(&tree, limit, lease)?;
        }
        let tree = TreeToSave {
            source: workspace.clone(),
            base: current
                .folders
                .workspace_layers()
                .and(Some(&base.workspace)),
            last: last.as_ref().map(|last| &last.files.workspace),
            index: indexes.join("workspace"),
            is_workspace: true,
        };
        // Only the guest knows what to leave out of a host folder, and only it reaches a workspace elsewhere.
        let capabilities = capabilities_for(policy);
        let is_stored =
            capabilities.is_local && capabilities.confines && policy.workspace.is_none();
        match is_stored.then(|| self.save_tree(&tree, limit, lease)) {
            Some(Ok((chain, has_index))) => {
                files.workspace = chain;
                has_indexes &= has_index;
            }
            Some(Err(error)) if error.code != Code::IsolationUnavailable => return Err(error),
            // That includes a host on which no job can be confined, as a sandbox under an engine still is.
            _ => {
                let (id, archive) = lease.new_archive()?;
                files.workspace.size = write_archive(archive, limit, |sink| {
                    let pack = FileOp::PackWorkspace;
                    self.call_admitted(who, sandbox, pack, Source::Nothing, sink)
                })?;
                files.archive = Some(id);
                has_indexes = false;
            }
        }
        if files.size() > limit {
            return Err(over_disk_limit());
        }
        let next = has_indexes.then(|| LastSave {
            files: files.clone(),
            workspace,
            lease: None,
        });
        Ok((files, next))
    }

    /// Returns the layers that show the tree, and whether its index can be used again.
    fn save_tree(
        &self,
        tree: &TreeToSave,
        limit: u64,
        lease: &mut PartLease,
    ) -> Result<(LayerChain, bool), Error> {
        if tree.last.is_none() {
            empty_file(&tree.index).map_err(disk_error("make a snapshot's index"))?;
        }
        let mut chain = tree.last.or(tree.base).cloned().unwrap_or_default();
        let (id, target) = lease.new_layer()?;
        let lower = self.parts.paths(&chain);
        let job = SaveLayer {
            source: tree.source.clone().into(),
            marks: tree.base.map_or(Marks::Drop, |_| Marks::Keep),
            takes_ownership: tree.is_workspace,
            index: tree.index.clone().into(),
            lower: lower.into_iter().map(OsString::from).collect(),
            target: target.into(),
            // Whiteouts count here, and not in the snapshot's size.
            max_bytes: limit.saturating_mul(2),
        };
        let saved = job.run_confined()?;
        let bytes = saved.bytes;
        chain.layers.insert(0, ChainLink { id, bytes });
        chain.size = (chain.size + bytes).saturating_sub(saved.hidden_bytes);
        let count = layers_to_merge(&chain, limit);
        if count > 1 {
            self.merge_top(&mut chain, count, tree.is_workspace, lease)?;
        }
        Ok((chain, saved.has_index))
    }

    fn merge_top(
        &self,
        chain: &mut LayerChain,
        count: usize,
        is_workspace: bool,
        lease: &mut PartLease,
    ) -> Result<(), Error> {
        let is_whole = count == chain.layers.len();
        // A root has its image beneath it.
        let has_lower = !(is_whole && is_workspace);
        let marks = if has_lower { Marks::Keep } else { Marks::Apply };
        let (id, target) = lease.new_layer()?;
        let bytes = MergeLayers::into_layer(&self.parts.paths(chain)[..count], &target, marks)?;
        chain.layers.splice(..count, [ChainLink { id, bytes }]);
        if is_whole {
            chain.size = bytes;
        }
        Ok(())
    }
}

/// How many layers, from the top, are to become one. That bounds both their number and what they hold unseen.
fn layers_to_merge(chain: &LayerChain, limit: u64) -> usize {
    let bytes: Vec<_> = chain.layers.iter().map(|layer| layer.bytes).collect();
    let stored = |count| bytes[..count].iter().sum::<u64>();
    if stored(bytes.len()) > chain.size.saturating_mul(2).saturating_add(limit / 2) {
        return bytes.len();
    }
    if bytes.len() <= MAX_CHAIN_LAYERS {
        return 0;
    }
    // A large layer is copied again only when as much has been put on top of it.
    let mut counts = MAX_CHAIN_LAYERS / 2..bytes.len();
    let count = counts.find(|count| bytes[*count] > stored(*count));
    count.unwrap_or(bytes.len())
}

/// ext4 flushes a file that is truncated and written again, so this makes a new one.
fn empty_file(path: &Path) -> std::io::Result<()> {
    if path.exists() {
        fs::remove_file(path)?;
    }
    File::create_new(path).map(drop)
}

fn stopped_meanwhile() -> Error {
    let message = "the sandbox was stopped while its files were being saved";
    Error::new(Code::Conflict, message, "send the request again")
}
