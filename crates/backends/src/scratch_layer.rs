//! An upper layer that ends with its instance. It is on disk, so that what is installed in it takes no memory.

use std::fs::{self, File};
use std::io;
use std::path::Path;
use std::sync::Once;

use shutfast_layers::UpperLayer;
use shutfast_meter::tree;
use shutfast_system::private_folder::make_folder;

/// It is removed when it is dropped. Until then its folder is locked, so one that is not locked was abandoned.
pub(crate) struct ScratchLayer {
    pub layer: UpperLayer,
    _locked: File,
}

impl ScratchLayer {
    /// Makes an empty one in `parent`. A process's first also removes those that a killed process left there.
    pub fn make(parent: &Path) -> io::Result<Self> {
        static SWEPT: Once = Once::new();
        make_folder(parent)?;
        SWEPT.call_once(|| {
            if let Err(error) = remove_abandoned(parent) {
                tracing::warn!("an abandoned layer stays in {}: {error}", parent.display());
            }
        });
        // This keeps a sweep from seeing the new folder before it is locked.
        let making = File::open(parent)?;
        making.lock_shared()?;
        let folder = tempfile::Builder::new().prefix("").tempdir_in(parent)?;
        let locked = File::open(folder.path())?;
        locked.lock()?;
        Ok(Self {
            layer: UpperLayer(folder.keep()),
            _locked: locked,
        })
    }
}

impl Drop for ScratchLayer {
    fn drop(&mut self) {
        let folder = self.layer.folder();
        if let Err(error) = tree::remove_tree(folder) {
            eprintln!("shutfast: could not remove {}: {error}", folder.display());
        }
    }
}

pub(crate) fn remove_abandoned(parent: &Path) -> io::Result<()> {
    let listing = File::open(parent)?;
    listing.lock()?;
    let mut abandoned = Vec::new();
    for entry in fs::read_dir(parent)? {
        let path = entry?.path();
        // One that cannot be opened has just been removed by its owner.
        if let Ok(folder) = File::open(&path)
            && folder.try_lock().is_ok()
        {
            abandoned.push((path, folder));
        }
    }
    drop(listing);
    abandoned
        .iter()
        .try_for_each(|(path, _)| tree::remove_tree(path))
}
