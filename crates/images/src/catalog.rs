//! The images and names of one owner, who is the store's user or a tenant.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use shutfast_api::text::quoted;
use shutfast_api::{Error, Time};
use shutfast_policy::ImageName;

use crate::digest::ContentDigest;
use crate::layout::{
    StoreLayout, entries_of, if_present, read_record, read_records, store_failure,
};
use crate::limits::ImageWeight;
use crate::reference::{digest_in_name, parse_name};

/// As many digits of an id as `list` shows.
const MIN_ID_DIGITS: usize = 12;

/// An image, which is not removed while this value or a clone of it lasts.
#[derive(Clone, Debug)]
pub struct StoredImage {
    /// `sha256:` and the digest of the image's config.
    pub id: String,
    /// The name that found it, in full, or its id.
    pub reference: String,
    /// The topmost is first, and there is at least one. All are in one folder, and no path has a link in it.
    pub layers: Vec<PathBuf>,
    pub env: Vec<(String, String)>,
    /// An absolute path.
    pub working_dir: Option<String>,
    pub user: Option<String>,
    lease: Arc<ImageLease>,
}

#[derive(Debug)]
struct ImageLease {
    layout: StoreLayout,
    record: PathBuf,
    _locked: File,
}

impl PartialEq for StoredImage {
    fn eq(&self, other: &Self) -> bool {
        self.lease.record == other.lease.record
    }
}

impl Eq for StoredImage {}

impl StoredImage {
    /// Keeps the image, across restarts, until the store's `unpin` is called with the same holder.
    /// A holder pins one image, and its name must be unique among all the user's servers.
    pub fn pin(&self, holder: &str) -> Result<(), Error> {
        let ImageLease { layout, record, .. } = &*self.lease;
        layout
            .pin(holder, record)
            .map_err(store_failure(&layout.root))
    }
}

#[derive(Debug, Serialize)]
pub struct ListedImage {
    /// It is `None` for an image that has lost its last name, and has not been collected.
    pub reference: Option<String>,
    pub id: String,
    /// What the registry's answer for this name had as its digest.
    pub digest: Option<String>,
    pub size_bytes: u64,
    pub layers: usize,
    pub stored_at: Time,
    pub pinned_by: Vec<String>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct ImageRecord {
    pub id: ContentDigest,
    /// The lowest is first.
    pub layers: Vec<LayerRecord>,
    pub env: Vec<(String, String)>,
    pub working_dir: Option<String>,
    pub user: Option<String>,
    pub stored_at: i64,
}

/// An [`ImageRecord`] without its settings, so that a whole catalog's take little memory.
#[derive(Deserialize)]
pub(crate) struct ImageSummary {
    pub id: ContentDigest,
    pub layers: Vec<LayerRecord>,
    pub stored_at: i64,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct LayerRecord {
    pub name: String,
    pub weight: ImageWeight,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct NameRecord {
    pub reference: String,
    pub id: ContentDigest,
    /// Of the indexes and the manifest that a registry served for the name.
    pub digests: Vec<ContentDigest>,
}

pub(crate) struct Catalog {
    pub layout: StoreLayout,
    pub folder: PathBuf,
}

impl Catalog {
    pub fn of(layout: &StoreLayout, tenant: Option<&str>) -> Self {
        let owner = match tenant {
            Some(tenant) => format!("tenant-{}", ContentDigest::of(tenant).hex()),
            None => "user".to_owned(),
        };
        Self {
            layout: layout.clone(),
            folder: layout.catalogs().join(owner),
        }
    }

    pub fn failure(&self) -> impl Fn(io::Error) -> Error {
        store_failure(&self.layout.root)
    }

    pub fn image_file(&self, id: &ContentDigest) -> PathBuf {
        self.folder.join("images").join(id.hex())
    }

    pub fn name_file(&self, reference: &str) -> PathBuf {
        self.folder
            .join("names")
            .join(ContentDigest::of(reference).hex())
    }

    pub fn image_files(&self) -> io::Result<Vec<PathBuf>> {
        entries_of(&self.folder.join("images"))
    }

    pub fn images(&self) -> io::Result<Vec<ImageSummary>> {
        read_records(&self.folder.join("images"))
    }

    pub fn names(&self) -> io::Result<Vec<NameRecord>> {
        read_records(&self.folder.join("names"))
    }

    pub fn find_name(&self, name: &ImageName) -> Result<Option<StoredImage>, Error> {
        let mut tried = None;
        // The name may move, and its old image be collected, between the two steps.
        while let Some(record) = self.read_name(name).map_err(self.failure())?
            && tried != Some(record.id)
        {
            if let Some(image) = self.lease(&record.id, &name.to_string())? {
                return Ok(Some(image));
            }
            tried = Some(record.id);
        }
        Ok(None)
    }

    /// A digest also finds what was pulled from the same repository by a tag.
    fn read_name(&self, name: &ImageName) -> io::Result<Option<NameRecord>> {
        let exact = read_record(&self.name_file(&name.to_string()))?;
        let (None, Some(digest)) = (&exact, digest_in_name(name)) else {
            return Ok(exact);
        };
        let is_same_repository = |other: ImageName| {
            other.registry() == name.registry() && other.repository() == name.repository()
        };
        Ok(self.names()?.into_iter().find(|record| {
            record.digests.contains(&digest)
                && parse_name(&record.reference).is_ok_and(is_same_repository)
        }))
    }

    /// The id of the one image whose id starts with `text`.
    pub fn complete_id(&self, text: &str) -> Result<Option<ContentDigest>, Error> {
        let digits = text.strip_prefix("sha256:").unwrap_or(text);
        if digits.len() < MIN_ID_DIGITS || !digits.bytes().all(|c| c.is_ascii_hexdigit()) {
            return Ok(None);
        }
        let files = self.image_files().map_err(self.failure())?;
        let names = files.iter().filter_map(|file| file.file_name()?.to_str());
        match names
            .filter(|name| name.starts_with(digits))
            .collect::<Vec<_>>()[..]
        {
            [] => Ok(None),
            [id] => Ok(ContentDigest::parse_id(id)),
            _ => Err(Error::invalid(
                format!("several images have ids that start with {}", quoted(text)),
                "give the whole id, from `shutfast image list --json`",
            )),
        }
    }

    pub fn lease(&self, id: &ContentDigest, reference: &str) -> Result<Option<StoredImage>, Error> {
        self.try_lease(id, reference).map_err(self.failure())
    }

    fn try_lease(&self, id: &ContentDigest, reference: &str) -> io::Result<Option<StoredImage>> {
        let path = self.image_file(id);
        let Some(file) = if_present(File::open(&path))? else {
            return Ok(None);
        };
        file.lock_shared()?;
        let was_collected = file.metadata()?.nlink() == 0;
        let (false, Some(record)) = (was_collected, read_record::<ImageRecord>(&path)?) else {
            return Ok(None);
        };
        let folder = self.layout.layers();
        let layers = record.layers.iter().rev();
        Ok(Some(StoredImage {
            id: id.to_string(),
            reference: reference.to_owned(),
            layers: layers.map(|layer| folder.join(&layer.name)).collect(),
            env: record.env,
            working_dir: record.working_dir,
            user: record.user,
            lease: Arc::new(ImageLease {
                layout: self.layout.clone(),
                record: path,
                _locked: file,
            }),
        }))
    }

    pub fn list(&self) -> Result<Vec<ListedImage>, Error> {
        let names = self.names().map_err(self.failure())?;
        let pins = self.layout.pins().map_err(self.failure())?;
        let mut listed = Vec::new();
        for image in self.images().map_err(self.failure())? {
            let file = self.image_file(&image.id);
            let holders = pins.iter().filter(|pin| pin.image == file);
            let row = |name: Option<&NameRecord>| ListedImage {
                reference: name.map(|name| name.reference.clone()),
                id: image.id.to_string(),
                digest: name
                    .and_then(|name| name.digests.first())
                    .map(ToString::to_string),
                size_bytes: image.layers.iter().map(|layer| layer.weight.bytes).sum(),
                layers: image.layers.len(),
                stored_at: Time(image.stored_at),
                pinned_by: holders.clone().map(|pin| pin.holder.clone()).collect(),
            };
            let own_names: Vec<_> = names.iter().filter(|name| name.id == image.id).collect();
            if own_names.is_empty() {
                listed.push(row(None));
            }
            listed.extend(own_names.into_iter().map(|name| row(Some(name))));
        }
        listed.sort_by(|a, b| (&a.reference, &a.id).cmp(&(&b.reference, &b.id)));
        Ok(listed)
    }

    /// Returns the id that the reference stood for, if it stood for any.
    pub fn remove(
        &self,
        reference: &str,
        drops_pins: bool,
    ) -> Result<Option<ContentDigest>, Error> {
        let _lock = self.layout.lock().map_err(self.failure())?;
        let named = match ContentDigest::parse_id(reference) {
            Some(_) => None,
            None => self
                .read_name(&parse_name(reference)?)
                .map_err(self.failure())?,
        };
        let (id, names) = if let Some(name) = named {
            (name.id, vec![name])
        } else if let Some(id) = self.complete_id(reference)? {
            (id, self.names().map_err(self.failure())?)
        } else {
            return Ok(None);
        };
        for name in names.iter().filter(|name| name.id == id) {
            fs::remove_file(self.name_file(&name.reference)).map_err(self.failure())?;
        }
        for pin in self.layout.pins().map_err(self.failure())? {
            if drops_pins && pin.image == self.image_file(&id) {
                self.layout.unpin(&pin.holder)?;
            }
        }
        Ok(Some(id))
    }
}
