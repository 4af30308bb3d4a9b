//! How much an image may hold.

use serde::{Deserialize, Serialize};
use shutfast_api::{Code, Error, Size};
use shutfast_meter::tree::MIN_FILE_BYTES;

/// The most that an index, a manifest or a config may weigh.
pub(crate) const MAX_DOCUMENT_BYTES: usize = 8 << 20;

/// Each covers all of an image's layers together.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct ImageLimits {
    /// The sizes of the unpacked files, holes included.
    pub bytes: u64,
    /// Files, folders, links and whiteouts.
    pub entries: u64,
}

impl Default for ImageLimits {
    fn default() -> Self {
        Self {
            bytes: 64 << 30,
            entries: 2_000_000,
        }
    }
}

/// What counts toward the [`ImageLimits`].
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct ImageWeight {
    pub bytes: u64,
    pub entries: u64,
}

impl ImageWeight {
    /// What it counts for toward a tenant's storage.
    pub(crate) fn stored_bytes(self) -> u64 {
        let entries = self.entries.saturating_mul(MIN_FILE_BYTES);
        self.bytes.saturating_add(entries)
    }

    pub(crate) fn plus(self, other: Self) -> Self {
        Self {
            bytes: self.bytes.saturating_add(other.bytes),
            entries: self.entries.saturating_add(other.entries),
        }
    }
}

impl ImageLimits {
    pub(crate) fn check(&self, weight: ImageWeight) -> Result<(), Error> {
        if weight.bytes > self.bytes {
            return Err(self.too_many_bytes());
        }
        if weight.entries > self.entries {
            return Err(Error::new(
                Code::TooLarge,
                format!(
                    "the image has more than the limit of {} files",
                    self.entries
                ),
                "use a smaller image, or give `shutfast image` a higher --max-files",
            ));
        }
        Ok(())
    }

    /// The most that the archives of an image within these limits weigh, with their headers and padding.
    pub(crate) fn archive_bytes(&self) -> u64 {
        let headers = self.entries.saturating_mul(2048).saturating_add(1 << 20);
        self.bytes.saturating_add(headers)
    }

    pub(crate) fn too_many_bytes(&self) -> Error {
        Error::new(
            Code::TooLarge,
            format!(
                "the image unpacks to more than the limit of {}",
                Size(self.bytes)
            ),
            "use a smaller image, or give `shutfast image` a higher --max-size",
        )
    }
}
