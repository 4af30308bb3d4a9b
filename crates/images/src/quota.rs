//! How much of the store one tenant may take.

use std::collections::HashMap;

use serde::{Deserialize, Serialize};
use shutfast_api::{Code, Error, Size};

use crate::catalog::{Catalog, LayerRecord};
use crate::layout::entries_of;
use crate::limits::{ImageLimits, ImageWeight};

/// A name costs no layer, but every collection reads them all.
const MAX_NAMES: usize = 10_000;

/// What is left of a tenant's storage.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct StorageRoom {
    limit: u64,
    left: u64,
}

impl StorageRoom {
    pub const UNLIMITED: Self = Self {
        limit: u64::MAX,
        left: u64::MAX,
    };

    /// What would be left if the catalog also had this name and these layers. What it has already costs nothing.
    pub fn after(
        catalog: &Catalog,
        limit: Size,
        name: &str,
        layers: &[LayerRecord],
    ) -> Result<Self, Error> {
        let names = entries_of(&catalog.folder.join("names")).map_err(catalog.failure())?;
        if names.len() >= MAX_NAMES && !names.contains(&catalog.name_file(name)) {
            return Err(Error::new(
                Code::QuotaExceeded,
                format!("this tenant's images have reached their limit of {MAX_NAMES} names"),
                "ask the operator to remove some",
            ));
        }
        let images = catalog.images().map_err(catalog.failure())?;
        let held = images.iter().flat_map(|image| &image.layers);
        let held: HashMap<_, _> = held.map(|layer| (&layer.name, layer.weight)).collect();
        let used = held.values().map(|weight| weight.stored_bytes()).sum();
        let room = Self {
            limit: limit.0,
            left: limit.0.saturating_sub(used),
        };
        let new = layers.iter().filter(|it| !held.contains_key(&it.name));
        room.less(new.map(|layer| layer.weight.stored_bytes()).sum())
    }

    pub fn less(self, bytes: u64) -> Result<Self, Error> {
        let left = self.left.checked_sub(bytes).ok_or_else(|| {
            Error::new(
                Code::QuotaExceeded,
                format!(
                    "this tenant's images would pass their limit of {}",
                    Size(self.limit)
                ),
                "ask the operator to remove some, or to raise the tenant's registries.storage",
            )
        })?;
        Ok(Self { left, ..self })
    }
}

/// What one layer may hold.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct LayerAllowance {
    pub limits: ImageLimits,
    pub lower_weight: ImageWeight,
    pub room: StorageRoom,
}

impl LayerAllowance {
    pub fn check(&self, weight: ImageWeight) -> Result<(), Error> {
        self.limits.check(weight.plus(self.lower_weight))?;
        self.room.less(weight.stored_bytes()).map(drop)
    }
}
