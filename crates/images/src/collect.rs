//! Removes the images that have no name, lease or pin, and then the layers that no image has.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io;
use std::path::PathBuf;

use crate::catalog::{Catalog, ImageSummary};
use crate::layout::{StoreLayout, entries_of, read_record};
use crate::staging::{self, StagingFolder};

#[derive(Clone, Copy, Debug, Default)]
pub struct Collected {
    pub images: usize,
    pub layers: usize,
}

pub(crate) fn collect(layout: &StoreLayout) -> io::Result<Collected> {
    staging::remove_abandoned(layout)?;
    // Layers are moved here under the lock, and deleted after it. So a layer in `layers` is always whole.
    let discarded = StagingFolder::new(layout)?;
    let _lock = layout.lock()?;
    let mut collected = Collected::default();
    let mut needed = HashSet::new();
    let mut knows_all_needs = true;
    for folder in entries_of(&layout.catalogs())? {
        let catalog = Catalog {
            layout: layout.clone(),
            folder,
        };
        collected.images += remove_unused_images(&catalog)?;
        for file in catalog.image_files()? {
            match read_record::<ImageSummary>(&file)? {
                Some(image) => needed.extend(image.layers.into_iter().map(|layer| layer.name)),
                None => knows_all_needs = false,
            }
        }
    }
    for layer in entries_of(&layout.layers())? {
        let name = layer.file_name().unwrap_or_default();
        if knows_all_needs && !needed.contains(&*name.to_string_lossy()) {
            fs::rename(&layer, discarded.path.join(name))?;
            collected.layers += 1;
        }
    }
    if collected.layers > 0 {
        File::open(layout.layers())?.sync_all()?;
    }
    Ok(collected)
}

fn remove_unused_images(catalog: &Catalog) -> io::Result<usize> {
    let pins = catalog.layout.pins()?;
    let mut kept: HashSet<PathBuf> = pins.into_iter().map(|pin| pin.image).collect();
    kept.extend(
        catalog
            .names()?
            .iter()
            .map(|name| catalog.image_file(&name.id)),
    );
    let mut removed = 0;
    for file in catalog.image_files()? {
        if !kept.contains(&file)
            && let Some(_locked) = staging::lock_if_unused(&file)?
        {
            fs::remove_file(&file)?;
            // After a crash, no record may come back without its layers.
            File::open(file.parent().expect("a record is in a folder"))?.sync_all()?;
            removed += 1;
        }
    }
    Ok(removed)
}
