//! Reads an image from a root tar, an OCI layout, or what `docker save` writes.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, BufReader, Read, Seek, SeekFrom, Take};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::{Mode, OFlags, ResolveFlags};
use serde::Deserialize;
use shutfast_api::Error;
use shutfast_api::decoding::read_bytes;
use shutfast_api::text::quoted;
use shutfast_policy::ImageName;
use tar::EntryType;

use crate::archive::{TarReader, path_in_root};
use crate::assembly::{Assembly, ImageParts, LayerBlob};
use crate::catalog::StoredImage;
use crate::compression::{BUFFER_BYTES, decompressed};
use crate::digest::{ContentDigest, DigestReader};
use crate::limits::MAX_DOCUMENT_BYTES;
use crate::manifest::{BlobDescriptor, ManifestOrIndex, host_architecture, parse_document};
use crate::reference::parse_name;
use crate::staging::StagingFolder;

/// An archive of saved images has a few files for each layer, with short names. Others are not looked for.
const MAX_MEMBERS: usize = 100_000;
const MAX_MEMBER_NAME_BYTES: usize = 255;
const NAME_ANNOTATIONS: [&str; 2] = [
    "io.containerd.image.name",
    "org.opencontainers.image.ref.name",
];

/// The files of a saved image.
enum SavedFiles {
    Folder(PathBuf),
    Archive {
        path: PathBuf,
        /// The offset and length of each file.
        members: HashMap<Vec<u8>, (u64, u64)>,
    },
}

/// An entry of the `manifest.json` that `docker save` writes.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct DockerSaved {
    config: String,
    layers: Vec<String>,
    repo_tags: Option<Vec<String>>,
}

fn unreadable(name: &str, error: io::Error) -> Error {
    Error::invalid(
        format!("{} cannot be imported: {error}", quoted(name)),
        "give a whole root tar, OCI layout or `docker save` archive, plain or compressed with gzip or zstd",
    )
}

pub(crate) fn import(file: &Path, assembly: Assembly) -> Result<StoredImage, Error> {
    let unreadable = |error| unreadable(&file.to_string_lossy(), error);
    let is_stdin = file == Path::new("-");
    if !is_stdin && file.is_dir() {
        let files = SavedFiles::Folder(file.to_owned());
        if !files.holds_images() {
            return Err(unreadable(io::Error::other(
                "it is a folder, but not an OCI layout",
            )));
        }
        return files.import(assembly);
    }
    let source = if is_stdin {
        decompressed(io::stdin())
    } else {
        File::open(file).and_then(decompressed)
    };
    // Only the whole archive shows which kind it is, and a pipe cannot be read twice.
    let staging =
        StagingFolder::new(&assembly.catalog.layout).map_err(assembly.catalog.failure())?;
    let path = staging.path.join("archive");
    let copy = File::create(&path).map_err(assembly.catalog.failure())?;
    let max_bytes = assembly.limits.archive_bytes();
    let mut source = DigestReader::new(CopyingReader {
        source: source.map_err(unreadable)?.take(max_bytes),
        copy,
    });
    let members = list_members(&mut source, &assembly);
    let size = source.bytes;
    if size == max_bytes {
        return Err(assembly.limits.too_many_bytes());
    }
    let members = members.map_err(|error| error.downcast::<Error>().unwrap_or_else(unreadable))?;
    let files = SavedFiles::Archive {
        path: path.clone(),
        members,
    };
    if files.holds_images() {
        return files.import(assembly);
    }
    let config = serde_json::json!({
        "architecture": host_architecture(),
        "os": "linux",
        "rootfs": { "type": "layers", "diff_ids": [source.finish()] },
    });
    let parts = ImageParts {
        config: config.to_string().into_bytes(),
        layers: vec![LayerBlob { digest: None, size }],
        digests: Vec::new(),
    };
    assembly.store(parts, |_| File::open(&path).map_err(unreadable))
}

struct CopyingReader<R> {
    source: R,
    copy: File,
}

impl<R: Read> Read for CopyingReader<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.source.read(buffer)?;
        io::Write::write_all(&mut self.copy, &buffer[..count])?;
        Ok(count)
    }
}

/// Reads the archive to its end.
fn list_members(
    source: &mut impl Read,
    assembly: &Assembly,
) -> io::Result<HashMap<Vec<u8>, (u64, u64)>> {
    let mut reader = TarReader::new(BufReader::with_capacity(BUFFER_BYTES, &mut *source));
    let mut members = HashMap::new();
    let mut links = Vec::new();
    let mut is_empty = true;
    while let Some(entry) = reader.next_entry()? {
        is_empty = false;
        if entry.size > assembly.limits.archive_bytes() {
            return Err(io::Error::other(assembly.limits.too_many_bytes()));
        }
        let is_short = entry.path.len().max(entry.link.len()) <= MAX_MEMBER_NAME_BYTES;
        let has_room = is_short && members.len() + links.len() < MAX_MEMBERS;
        let Some(name) = path_in_root(&entry.path).filter(|_| has_room) else {
            continue;
        };
        // `docker save` writes a layer that two images share as a link.
        match entry.kind {
            EntryType::Regular => members.extend([(name, (reader.position, entry.size))]),
            EntryType::Symlink => links.push(([&name[..], b"/../", &entry.link].concat(), name)),
            EntryType::Link => links.push((entry.link, name)),
            _ => {}
        }
    }
    if is_empty || !reader.has_end_mark {
        return Err(io::Error::other("it is empty or cut short"));
    }
    io::copy(source, &mut io::sink())?;
    for (target, name) in links {
        if let Some(place) = path_in_root(&target).and_then(|target| members.get(&target)) {
            members.insert(name, *place);
        }
    }
    Ok(members)
}

fn blob_name(blob: &BlobDescriptor) -> String {
    format!("blobs/sha256/{}", blob.digest.hex())
}

impl SavedFiles {
    fn open(&self, name: &str) -> Result<Take<File>, Error> {
        self.try_open(name.as_bytes())
            .map_err(|error| unreadable(name, error))
    }

    fn try_open(&self, name: &[u8]) -> io::Result<Take<File>> {
        let name =
            path_in_root(name).ok_or_else(|| io::Error::other("it is outside the saved image"))?;
        match self {
            Self::Folder(folder) => {
                let name = std::ffi::OsStr::from_bytes(&name);
                let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::CLOEXEC;
                let opened = rustix::fs::openat2(
                    File::open(folder)?,
                    name,
                    flags,
                    Mode::empty(),
                    ResolveFlags::BENEATH,
                );
                let file = File::from(opened?);
                let length = file.metadata()?.len();
                Ok(file.take(length))
            }
            Self::Archive { path, members } => {
                let (offset, length) = members
                    .get(&name)
                    .ok_or_else(|| io::Error::other("the archive lacks it"))?;
                let mut file = File::open(path)?;
                file.seek(SeekFrom::Start(*offset))?;
                Ok(file.take(*length))
            }
        }
    }

    fn read(&self, name: &str) -> Result<Vec<u8>, Error> {
        read_bytes(self.open(name)?, MAX_DOCUMENT_BYTES).map_err(|error| unreadable(name, error))
    }

    /// A root tar may have a `manifest.json` of some other kind.
    fn docker_manifest(&self) -> Option<Vec<DockerSaved>> {
        let saved: Vec<_> = serde_json::from_slice(&self.read("manifest.json").ok()?).ok()?;
        (!saved.is_empty()).then_some(saved)
    }

    fn holds_images(&self) -> bool {
        self.open("oci-layout").is_ok() || self.docker_manifest().is_some()
    }

    /// Docker 25 and later write both forms. Docker's own comes first, since the index may list absent platforms.
    fn import(&self, assembly: Assembly) -> Result<StoredImage, Error> {
        let (parts, layer_names) = match self.docker_manifest() {
            Some(saved) => self.docker_parts(saved, &assembly.name)?,
            None => self.oci_parts(&assembly.name)?,
        };
        assembly.store(parts, |index| self.open(&layer_names[index]))
    }

    fn docker_parts(
        &self,
        saved: Vec<DockerSaved>,
        name: &ImageName,
    ) -> Result<(ImageParts, Vec<String>), Error> {
        let names_of = |image: &DockerSaved| image.repo_tags.clone().unwrap_or_default();
        let mut chosen = choose_named(saved, name, names_of)?;
        if chosen.len() != 1 {
            return Err(Error::invalid(
                format!(
                    "the archive holds {} images, which have no names",
                    chosen.len()
                ),
                "save one image by itself",
            ));
        }
        let image = chosen.remove(0);
        let digest_in =
            |name: &str| ContentDigest::parse_id(Path::new(name).file_stem()?.to_str()?);
        let config = self.read(&image.config)?;
        if let Some(digest) = digest_in(&image.config) {
            digest.check(ContentDigest::of(&config), "the image's config")?;
        }
        let mut layers = Vec::new();
        for name in &image.layers {
            layers.push(LayerBlob {
                digest: digest_in(name).filter(|_| name.starts_with("blobs/")),
                size: self.open(name)?.limit(),
            });
        }
        Ok((
            ImageParts {
                config,
                layers,
                digests: Vec::new(),
            },
            image.layers,
        ))
    }

    fn oci_parts(&self, name: &ImageName) -> Result<(ImageParts, Vec<String>), Error> {
        let mut index: ManifestOrIndex = parse_document(&self.read("index.json")?, "index.json")?;
        let names_of = |manifest: &BlobDescriptor| {
            let annotation = |key: &&str| manifest.annotations.as_ref()?.get(*key).cloned();
            NAME_ANNOTATIONS.iter().filter_map(annotation).collect()
        };
        index.manifests = Some(choose_named(
            index.manifests.unwrap_or_default(),
            name,
            names_of,
        )?);
        let manifest = index.resolve(|blob| self.read(&blob_name(blob)))?;
        let config = self.read(&blob_name(&manifest.config))?;
        let mut parts = ImageParts::of_manifest(&manifest, config)?;
        // No registry served these for the name that the user has chosen.
        parts.digests.clear();
        Ok((parts, manifest.layers.iter().map(blob_name).collect()))
    }
}

/// Keeps the images that were saved under `name`, or else under its tag. If all have the same names, it keeps all.
fn choose_named<T>(
    mut images: Vec<T>,
    name: &ImageName,
    names_of: impl Fn(&T) -> Vec<String>,
) -> Result<Vec<T>, Error> {
    let has_name = |image: &T| {
        names_of(image)
            .iter()
            .any(|saved| parse_name(saved).is_ok_and(|saved| saved == *name))
    };
    let has_tag = |image: &T| names_of(image).iter().any(|saved| saved == name.version());
    if images.iter().any(has_name) {
        images.retain(has_name);
    } else if images.iter().any(has_tag) {
        images.retain(has_tag);
    } else if images
        .windows(2)
        .any(|pair| names_of(&pair[0]) != names_of(&pair[1]))
    {
        let names: Vec<_> = images.iter().flat_map(&names_of).collect();
        return Err(Error::invalid(
            format!(
                "the file holds several images, and none is {}",
                quoted(&name.familiar())
            ),
            format!(
                "import it under one of these names or tags: {}",
                quoted(&names.join(", "))
            ),
        ));
    }
    Ok(images)
}
