//! Which files in the state folder make up a snapshot or a sandbox. The service keeps the files themselves.

use std::collections::HashSet;

use serde::{Deserialize, Serialize};
use shutfast_api::Error;

use crate::database::Store;
use crate::rows::optional_json_column;

/// What a snapshot holds. It is made of parts that never change, which snapshots and sandboxes share.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct SnapshotFiles {
    pub workspace: LayerChain,
    /// The id of an archive that holds the workspace, which then has no layers.
    pub archive: Option<String>,
    /// What lies over the image.
    pub root: LayerChain,
    pub image: Option<SavedImage>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct LayerChain {
    /// The topmost is first.
    pub layers: Vec<ChainLink>,
    /// What the files that show count for toward a disk limit.
    pub size: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ChainLink {
    pub id: String,
    pub bytes: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SavedImage {
    pub name: String,
    /// The image itself, wherever its name has moved since.
    pub id: String,
    /// What keeps it in the image store.
    pub pin: String,
}

/// What a sandbox's own folders lie on, or were copied from.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct SandboxOrigin {
    /// Each rollback gives it new folders, which have the next number.
    pub generation: u64,
    pub base: SnapshotFiles,
}

impl SnapshotFiles {
    pub fn size(&self) -> u64 {
        self.workspace.size.saturating_add(self.root.size)
    }

    pub fn has_workspace(&self) -> bool {
        self.archive.is_some() || !self.workspace.layers.is_empty()
    }

    /// The ids of its layers, archive and pin.
    pub fn parts(&self) -> impl Iterator<Item = &String> {
        let layers = self.workspace.layers.iter().chain(&self.root.layers);
        let pin = self.image.iter().map(|image| &image.pin);
        let layers = layers.map(|layer| &layer.id);
        layers.chain(&self.archive).chain(pin)
    }
}

impl Store {
    /// Every part that a sandbox or snapshot has, whether or not the rest of its row can be read.
    /// `None` if a list of parts is itself unreadable, since any part could then be in it.
    pub fn parts_in_use(&self) -> Result<Option<HashSet<String>>, Error> {
        self.read(|reader| {
            let mut parts = HashSet::new();
            let mut query =
                reader.prepare_cached("SELECT files FROM sandboxes WHERE files IS NOT NULL")?;
            let mut rows = query.query([])?;
            while let Some(row) = rows.next()? {
                let Ok(Some(SandboxOrigin { base, .. })) = optional_json_column(row, "files")
                else {
                    return Ok(None);
                };
                parts.extend(base.parts().cloned());
            }
            let mut query = reader.prepare_cached("SELECT id, files FROM snapshots")?;
            let mut rows = query.query([])?;
            while let Some(row) = rows.next()? {
                match (
                    optional_json_column::<SnapshotFiles>(row, "files"),
                    row.get("id"),
                ) {
                    (Ok(Some(files)), _) => parts.extend(files.parts().cloned()),
                    (Ok(None), Ok(archive)) => {
                        parts.insert(archive);
                    }
                    _ => return Ok(None),
                }
            }
            Ok(Some(parts))
        })
    }
}
