//! The layers, archives and image pins that snapshots are made of, and the removal of those that nothing needs.
//!
//! A part is needed while a row of the store lists it, or while a lease does. A part is leased before it is made,
//! and until its row is written, so what a crash leaves at any step is simply a part that nothing needs.

use std::collections::{HashMap, HashSet};
use std::fs::{self, File};
use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;
use shutfast_api::text::quoted;
use shutfast_api::{Code, Error};
use shutfast_backends::remove_tree;
use shutfast_images::{ImageStore, StoredImage};
use shutfast_store::{LayerChain, SavedImage, SnapshotFiles, Store, new_id};

use crate::errors::{disk_error, log_error};
use crate::state_folder::{ARCHIVE, LAYER, PIN, StateFolder};

pub(crate) struct Parts {
    store: Arc<Store>,
    folder: Arc<StateFolder>,
    /// The state folder ends with the server, so no pin may outlast that, and a workspace need not be flushed.
    pub is_temporary: bool,
    table: Mutex<PartTable>,
    may_have_unused: AtomicBool,
}

#[derive(Default)]
struct PartTable {
    leases: HashMap<String, usize>,
    being_removed: HashSet<String>,
    /// What stands for the pins of a temporary state folder.
    held_images: HashMap<String, StoredImage>,
}

/// Keeps parts from being removed until it is dropped.
pub(crate) struct PartLease {
    parts: Arc<Parts>,
    ids: Vec<String>,
}

impl Parts {
    pub fn new(store: Arc<Store>, folder: Arc<StateFolder>, is_temporary: bool) -> Self {
        Self {
            store,
            folder,
            is_temporary,
            table: Mutex::default(),
            // An earlier server may have crashed.
            may_have_unused: AtomicBool::new(true),
        }
    }

    pub fn lease(self: &Arc<Self>) -> PartLease {
        PartLease {
            parts: self.clone(),
            ids: Vec::new(),
        }
    }

    /// The image store as a tenant sees it. A private server's only tenant is the operator.
    pub fn image_store(&self, tenant: &str) -> Result<ImageStore, Error> {
        let store = ImageStore::of_user()?;
        Ok(if self.is_temporary {
            store
        } else {
            store.for_tenant(tenant)
        })
    }

    /// The folders of the layers, topmost first.
    pub fn paths(&self, chain: &LayerChain) -> Vec<PathBuf> {
        let layers = chain.layers.iter();
        layers.map(|layer| self.folder.part(&layer.id)).collect()
    }

    /// Call this when a row that lists parts has changed or gone.
    pub fn note_released(&self) {
        self.may_have_unused.store(true, Ordering::SeqCst);
    }

    /// Removes what nothing needs, if there may be any.
    pub fn collect(&self) -> Result<(), Error> {
        if !self.may_have_unused.swap(false, Ordering::SeqCst) {
            return Ok(());
        }
        let unused = self.claim_unused().inspect_err(|_| self.note_released())?;
        if unused.is_empty() {
            return Ok(());
        }
        // Otherwise a power cut could bring back a row whose parts are gone.
        let flushed = self.store.checkpoint();
        for id in unused {
            // Half a part must never be leased, so it stays claimed until the server's next start.
            if flushed.is_ok()
                && let Err(error) = self.remove(&id)
            {
                log_error(&error);
                continue;
            }
            self.table.lock().being_removed.remove(&id);
        }
        flushed.inspect_err(|_| self.note_released())
    }

    fn claim_unused(&self) -> Result<Vec<String>, Error> {
        let mut unused = self.folder.part_ids()?;
        if unused.is_empty() {
            return Ok(unused);
        }
        // No lease can end while the rows are read, so a part cannot pass from one to the other unseen.
        let mut table = self.table.lock();
        let Some(listed) = self.store.parts_in_use()? else {
            return Ok(Vec::new());
        };
        unused.retain(|id| !listed.contains(id) && !table.leases.contains_key(id));
        unused.retain(|id| table.being_removed.insert(id.clone()));
        Ok(unused)
    }

    pub fn remove_all(&self) -> Result<(), Error> {
        let mut ids = self.folder.part_ids()?;
        ids.retain(|id| self.table.lock().being_removed.insert(id.clone()));
        ids.iter().try_for_each(|id| self.remove(id))
    }

    fn remove(&self, id: &str) -> Result<(), Error> {
        if id.starts_with(PIN) && self.table.lock().held_images.remove(id).is_none() {
            ImageStore::of_user()?.unpin(id)?;
        }
        let path = self.folder.part(id);
        let removed = match fs::remove_file(&path) {
            Err(error) if error.kind() == io::ErrorKind::IsADirectory => remove_tree(&path),
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            removed => removed,
        };
        removed.map_err(disk_error("remove a snapshot's files"))
    }
}

impl PartLease {
    /// Adds the parts of `files`. Returns false if one of them has gone.
    pub fn add(&mut self, files: &SnapshotFiles) -> bool {
        files
            .parts()
            .all(|id| self.add_id(id) && self.parts.folder.part(id).exists())
    }

    fn add_id(&mut self, id: &str) -> bool {
        let mut table = self.parts.table.lock();
        *table.leases.entry(id.into()).or_default() += 1;
        self.ids.push(id.into());
        !table.being_removed.contains(id)
    }

    fn new_part(&mut self, kind: &str) -> Result<(String, PathBuf), Error> {
        let id = new_id(kind)?;
        self.add_id(&id);
        let path = self.parts.folder.part(&id);
        Ok((id, path))
    }

    /// Makes an empty layer, and returns its id and folder.
    pub fn new_layer(&mut self) -> Result<(String, PathBuf), Error> {
        let (id, path) = self.new_part(LAYER)?;
        fs::create_dir(&path).map_err(disk_error("make a layer"))?;
        Ok((id, path))
    }

    pub fn new_archive(&mut self) -> Result<(String, File), Error> {
        let (id, path) = self.new_part(ARCHIVE)?;
        let file = File::create_new(path).map_err(disk_error("write the snapshot"))?;
        Ok((id, file))
    }

    /// Keeps the image that has this name now.
    pub fn pin_image(&mut self, tenant: &str, name: &str) -> Result<SavedImage, Error> {
        let image = self.parts.image_store(tenant)?.find(name)?.ok_or_else(|| {
            let message = format!("the image {} has just been removed", quoted(name));
            Error::new(Code::Conflict, message, "send the request again")
        })?;
        // This file comes first, so that every pin can be found and undone.
        let (pin, path) = self.new_part(PIN)?;
        File::create_new(path).map_err(disk_error("pin the image"))?;
        let saved = SavedImage {
            name: name.into(),
            id: image.id.clone(),
            pin: pin.clone(),
        };
        if self.parts.is_temporary {
            self.parts.table.lock().held_images.insert(pin, image);
        } else {
            self.parts.folder.flush_names_of_parts()?;
            image.pin(&pin)?;
        }
        Ok(saved)
    }
}

impl Drop for PartLease {
    fn drop(&mut self) {
        if self.ids.is_empty() {
            return;
        }
        let mut table = self.parts.table.lock();
        for id in &self.ids {
            match table.leases.get_mut(id) {
                Some(count) if *count > 1 => *count -= 1,
                _ => {
                    table.leases.remove(id);
                }
            }
        }
        self.parts.note_released();
    }
}
