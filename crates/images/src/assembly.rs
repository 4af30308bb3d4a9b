//! Turns a config and its layers into a stored image. Nothing is named until all of it is checked and on the disk.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};

use shutfast_api::{Code, Error, Size, Time};
use shutfast_layers::MAX_LAYERS;
use shutfast_policy::ImageName;

use crate::catalog::{Catalog, ImageRecord, ImageSummary, LayerRecord, NameRecord, StoredImage};
use crate::digest::{ContentDigest, DigestReader};
use crate::layout::{make_folders, read_record};
use crate::limits::{ImageLimits, ImageWeight};
use crate::manifest::{ImageConfig, ImageManifest, ProcessDefaults};
use crate::progress::{LayerProgress, LayerStep};
use crate::quota::{LayerAllowance, StorageRoom};
use crate::staging::{self, StagingFolder};
use crate::unpack::UnpackLayer;

/// A layer's archive is no larger than its files count for, but for what may follow its last entry.
const MAX_PADDING_BYTES: u64 = 1 << 20;

/// A layer as it is fetched, which may be compressed.
pub(crate) struct LayerBlob {
    /// `docker save` gives none. The digest in the config still covers what the layer holds.
    pub digest: Option<ContentDigest>,
    pub size: u64,
}

pub(crate) struct ImageParts {
    pub config: Vec<u8>,
    /// The lowest is first.
    pub layers: Vec<LayerBlob>,
    /// Of the indexes and the manifest that a registry served.
    pub digests: Vec<ContentDigest>,
}

impl ImageParts {
    pub fn of_manifest(manifest: &ImageManifest, config: Vec<u8>) -> Result<Self, Error> {
        manifest
            .config
            .digest
            .check(ContentDigest::of(&config), "the image's config")?;
        let layers = manifest.layers.iter().map(|layer| LayerBlob {
            digest: Some(layer.digest),
            size: layer.size,
        });
        Ok(Self {
            config,
            layers: layers.collect(),
            digests: manifest.digests.clone(),
        })
    }
}

pub(crate) struct Assembly<'a> {
    pub catalog: Catalog,
    pub name: ImageName,
    pub limits: ImageLimits,
    /// The most that the catalog's layers may take.
    pub storage: Option<Size>,
    pub progress: &'a mut dyn FnMut(LayerProgress),
}

impl Assembly<'_> {
    /// `open_layer` is given an index into the layers of `parts`.
    pub fn store<R: Read>(
        self,
        parts: ImageParts,
        mut open_layer: impl FnMut(usize) -> Result<R, Error>,
    ) -> Result<StoredImage, Error> {
        let config = ImageConfig::parse(&parts.config)?;
        let diff_ids = &config.rootfs.diff_ids;
        self.check_blobs(&parts.layers, diff_ids.len())?;
        let id = ContentDigest::of(&parts.config);
        let names = layer_names(diff_ids);

        // A second pull of the same image waits here, and then finds every layer stored.
        let key = self.catalog.image_file(&id).into_os_string();
        let staging = staging::remove_abandoned(&self.catalog.layout)
            .and_then(|()| StagingFolder::for_key(&self.catalog.layout, key.as_encoded_bytes()))
            .map_err(self.catalog.failure())?;
        let (mut layers, _lease) = self.layers_already_held(&names)?;
        let stored = self.catalog.layout.layers();
        let mut folders: Vec<_> = layers
            .iter()
            .map(|layer| stored.join(&layer.name))
            .collect();
        self.limits.check(weight_of(&layers))?;
        let mut room = self.room_after(&layers)?;

        for (index, blob) in parts.layers.iter().enumerate() {
            let mut report = |step| {
                (self.progress)(LayerProgress {
                    number: index + 1,
                    count: names.len(),
                    bytes: blob.size,
                    step,
                });
            };
            if index < layers.len() {
                report(LayerStep::AlreadyStored);
                continue;
            }
            let what = format!("layer {}", index + 1);
            let archive = staging.path.join("archive");
            room.less(blob.size.saturating_sub(MAX_PADDING_BYTES))?;
            let source = open_layer(index)?;
            fetch(&self.catalog, source, blob, &archive, &what, &mut report)?;
            report(LayerStep::Unpacking);
            let folder = staging.path.join(&names[index]);
            make_folders(&folder).map_err(self.catalog.failure())?;
            let allowance = LayerAllowance {
                limits: self.limits,
                lower_weight: weight_of(&layers),
                room,
            };
            let job = UnpackLayer::new(&archive, &folder, &folders, allowance);
            let unpacked = job.run_confined().map_err(|error| Error {
                message: format!("{what} was refused: {}", error.reason()),
                ..error
            })?;
            diff_ids[index].check(unpacked.diff_id, &format!("the content of {what}"))?;
            room = room.less(unpacked.weight.stored_bytes())?;
            report(LayerStep::Unpacked);
            folders.push(folder);
            layers.push(LayerRecord {
                name: names[index].clone(),
                weight: unpacked.weight,
            });
        }

        let new_folders: Vec<_> = folders
            .into_iter()
            .filter(|folder| !folder.starts_with(&stored))
            .collect();
        if !new_folders.is_empty() {
            staging.flush().map_err(self.catalog.failure())?;
        }
        let record = record_of(id, layers, config.config.unwrap_or_default());
        let _lock = self.catalog.layout.lock().map_err(self.catalog.failure())?;
        // The tenant's other pulls may have taken the room meanwhile.
        self.room_after(&record.layers)?;
        self.commit(&new_folders, &record, parts.digests)
            .map_err(self.catalog.failure())?;
        let image = self.catalog.lease(&id, &self.name.to_string())?;
        image.ok_or_else(|| self.catalog.failure()(io::ErrorKind::NotFound.into()))
    }

    fn check_blobs(&self, blobs: &[LayerBlob], listed: usize) -> Result<(), Error> {
        let count = blobs.len();
        if count > MAX_LAYERS {
            return Err(Error::new(
                Code::TooLarge,
                format!("the image has {count} layers, and the limit is {MAX_LAYERS}"),
                "build it with fewer layers",
            ));
        }
        if count == 0 || count != listed {
            return Err(Error::invalid(
                format!("the image has {count} layers, and its config lists {listed}"),
                "use an image that has files, and whose config lists each layer",
            ));
        }
        let bytes = blobs
            .iter()
            .map(|blob| blob.size)
            .fold(0, u64::saturating_add);
        if bytes > self.limits.archive_bytes() {
            return Err(self.limits.too_many_bytes());
        }
        Ok(())
    }

    fn room_after(&self, layers: &[LayerRecord]) -> Result<StorageRoom, Error> {
        match self.storage {
            Some(limit) => StorageRoom::after(&self.catalog, limit, &self.name.to_string(), layers),
            None => Ok(StorageRoom::UNLIMITED),
        }
    }

    /// The lowest layers that an image in this catalog has too, with a lease on that image.
    ///
    /// Another catalog's layers do not count. A digest proves only that its sender knows the digest, so each owner
    /// must fetch the content itself before it can share the stored copy.
    fn layers_already_held(
        &self,
        names: &[String],
    ) -> Result<(Vec<LayerRecord>, Option<StoredImage>), Error> {
        let stored = self.catalog.layout.layers();
        let shared = |image: &ImageSummary| {
            let pairs = image.layers.iter().zip(names);
            pairs
                .take_while(|(layer, name)| layer.name == **name && stored.join(name).is_dir())
                .count()
        };
        let images = self.catalog.images().map_err(self.catalog.failure())?;
        if let Some(best) = images.iter().max_by_key(|image| shared(image))
            && let Some(lease) = self.catalog.lease(&best.id, "")?
        {
            return Ok((best.layers[..shared(best)].to_vec(), Some(lease)));
        }
        Ok((Vec::new(), None))
    }

    /// Each step is on the disk before the next, so a crash leaves at worst something to collect.
    fn commit(
        &self,
        new_folders: &[PathBuf],
        record: &ImageRecord,
        digests: Vec<ContentDigest>,
    ) -> io::Result<()> {
        let layout = &self.catalog.layout;
        make_folders(&layout.layers())?;
        for folder in new_folders {
            let place = layout.layers().join(folder.file_name().unwrap_or_default());
            if !place.try_exists()? {
                fs::rename(folder, place)?;
            }
        }
        File::open(layout.layers())?.sync_all()?;
        // Leases are locks on the record's file, so one that exists is never replaced.
        let file = self.catalog.image_file(&record.id);
        if read_record::<ImageRecord>(&file)?.is_none() {
            layout.write_record(&file, record)?;
        }
        let name = NameRecord {
            reference: self.name.to_string(),
            id: record.id,
            digests,
        };
        layout.write_record(&self.catalog.name_file(&name.reference), &name)
    }
}

/// Copies a blob to a file, and checks it before anything parses it.
fn fetch(
    catalog: &Catalog,
    source: impl Read,
    blob: &LayerBlob,
    path: &Path,
    what: &str,
    report: &mut impl FnMut(LayerStep),
) -> Result<(), Error> {
    let mut source = DigestReader::new(source.take(blob.size));
    let mut file = File::create(path).map_err(catalog.failure())?;
    let mut buffer = vec![0; 256 << 10];
    while source.bytes < blob.size {
        report(LayerStep::Fetching {
            received: source.bytes,
        });
        let count = match source.read(&mut buffer) {
            Ok(0) => Err(io::ErrorKind::UnexpectedEof.into()),
            read => read,
        };
        let count = count.map_err(|error| {
            Error::new(
                Code::IsolationUnavailable,
                format!(
                    "{what} was cut off after {} of {} bytes: {error}",
                    source.bytes, blob.size
                ),
                "try again; the store is unchanged",
            )
        })?;
        file.write_all(&buffer[..count])
            .map_err(catalog.failure())?;
    }
    match blob.digest {
        Some(digest) => digest.check(source.finish(), what),
        None => Ok(()),
    }
}

/// What a layer unpacks to depends on the layers beneath it, so its name comes from OCI's chain id.
fn layer_names(diff_ids: &[ContentDigest]) -> Vec<String> {
    // The chain starts from a fixed word. Otherwise a one-layer image could claim a longer chain's id as its digest.
    let mut chain = ContentDigest::of("layers");
    let name = |diff_id| {
        chain = ContentDigest::of(format!("{chain} {diff_id}"));
        chain.hex()
    };
    diff_ids.iter().map(name).collect()
}

fn weight_of(layers: &[LayerRecord]) -> ImageWeight {
    let weights = layers.iter().map(|layer| layer.weight);
    weights.fold(ImageWeight::default(), ImageWeight::plus)
}

fn record_of(
    id: ContentDigest,
    layers: Vec<LayerRecord>,
    defaults: ProcessDefaults,
) -> ImageRecord {
    // No program can be given an empty name or a NUL.
    let is_usable = |text: &String| !text.is_empty() && !text.contains('\0');
    let mut env = Vec::new();
    for variable in defaults.env.unwrap_or_default() {
        if let Some((name, value)) = variable.split_once('=')
            && is_usable(&variable)
            && !name.is_empty()
        {
            env.push((name.to_owned(), value.to_owned()));
        }
    }
    let working_dir = defaults.working_dir.filter(is_usable);
    ImageRecord {
        id,
        layers,
        env,
        working_dir: working_dir.map(|folder| format!("/{}", folder.trim_start_matches('/'))),
        user: defaults.user.filter(is_usable),
        stored_at: Time::now().0,
    }
}
