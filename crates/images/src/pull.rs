//! Fetches an image from a registry.

use std::cell::RefCell;
use std::io::{self, Read};
use std::time::{Duration, Instant};

use shutfast_api::Error;
use shutfast_api::decoding::read_bytes;
use shutfast_http::header::{self, HeaderValue};
use shutfast_http::{BodyReader, Response, StatusCode};
use shutfast_policy::TenantRegistries;

use crate::assembly::{Assembly, ImageParts};
use crate::catalog::StoredImage;
use crate::digest::ContentDigest;
use crate::limits::MAX_DOCUMENT_BYTES;
use crate::manifest::{ManifestOrIndex, parse_document};
use crate::reference::digest_in_name;
use crate::registry::RegistryClient;
use crate::transport::{ANSWER_TIMEOUT, registry_failure};

const MANIFEST_TYPES: &str = "application/vnd.oci.image.index.v1+json, application/vnd.oci.image.manifest.v1+json, \
    application/vnd.docker.distribution.manifest.list.v2+json, application/vnd.docker.distribution.manifest.v2+json";
const MAX_RESUMES: usize = 4;
/// After this long, a layer must have come at the least rate, so that no registry holds a pull for ever.
const SLOW_START: Duration = Duration::from_secs(600);
const MIN_BYTES_PER_SECOND: u64 = 8 << 10;

pub(crate) fn pull(
    tenant: Option<&TenantRegistries>,
    assembly: Assembly,
) -> Result<StoredImage, Error> {
    let name = &assembly.name;
    let mut registry = RegistryClient::connect(name, tenant)?;
    let top = fetch_manifest(&mut registry, name.version())?;
    let digest = ContentDigest::of(&top);
    if let Some(asked) = digest_in_name(name) {
        asked.check(digest, "the manifest")?;
    }
    let top: ManifestOrIndex = parse_document(&top, "the manifest")?;
    let mut manifest =
        top.resolve(|blob| fetch_manifest(&mut registry, &blob.digest.to_string()))?;
    manifest.digests.insert(0, digest);
    let config = registry.get(&format!("blobs/{}", manifest.config.digest), None)?;
    let parts = ImageParts::of_manifest(&manifest, read_document(config, "the image's config")?)?;
    let registry = RefCell::new(registry);
    assembly.store(parts, |index| {
        let path = format!("blobs/{}", manifest.layers[index].digest);
        let body = registry.borrow_mut().get(&path, None)?.into_body();
        Ok(LayerDownload {
            registry: &registry,
            path,
            body,
            received: 0,
            resumes: 0,
            started: Instant::now(),
        })
    })
}

fn fetch_manifest(registry: &mut RegistryClient, version: &str) -> Result<Vec<u8>, Error> {
    let accept = (header::ACCEPT, HeaderValue::from_static(MANIFEST_TYPES));
    let response = registry.get(&format!("manifests/{version}"), Some(accept))?;
    let stated = response.headers().get("docker-content-digest");
    let stated = stated.and_then(|value| ContentDigest::parse_id(value.to_str().ok()?));
    let bytes = read_document(response, "the manifest")?;
    if let Some(stated) = stated {
        stated.check(ContentDigest::of(&bytes), "the manifest")?;
    }
    Ok(bytes)
}

fn read_document(response: Response<BodyReader>, what: &str) -> Result<Vec<u8>, Error> {
    read_bytes(response.into_body(), MAX_DOCUMENT_BYTES)
        .map_err(|error| registry_failure(format!("{what} could not be read: {error}")))
}

/// A layer's bytes, asked for again from where they broke off. Its reader must stop at the layer's size.
struct LayerDownload<'a, 'b> {
    registry: &'a RefCell<RegistryClient<'b>>,
    path: String,
    body: BodyReader,
    received: u64,
    resumes: usize,
    started: Instant,
}

impl LayerDownload<'_, '_> {
    fn resume(&mut self) -> io::Result<()> {
        let range =
            HeaderValue::try_from(format!("bytes={}-", self.received)).map_err(io::Error::other)?;
        let response = self
            .registry
            .borrow_mut()
            .get(&self.path, Some((header::RANGE, range)));
        let response = response.map_err(|error| io::Error::other(error.message))?;
        let repeated = match response.status() {
            StatusCode::PARTIAL_CONTENT => 0,
            _ => self.received,
        };
        self.body = response.into_body();
        let catching_up = Duration::from_secs(repeated / MIN_BYTES_PER_SECOND);
        self.body.set_timeout(ANSWER_TIMEOUT + catching_up);
        io::copy(&mut self.body.by_ref().take(repeated), &mut io::sink())?;
        Ok(())
    }
}

impl Read for LayerDownload<'_, '_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let allowed = SLOW_START + Duration::from_secs(self.received / MIN_BYTES_PER_SECOND);
        if self.started.elapsed() > allowed {
            return Err(io::Error::other("it came at less than 8K a second"));
        }
        loop {
            self.body.set_timeout(ANSWER_TIMEOUT);
            match self.body.read(buffer) {
                Ok(count @ 1..) => {
                    self.received += count as u64;
                    return Ok(count);
                }
                ended if self.resumes == MAX_RESUMES => return ended,
                _ => {
                    self.resumes += 1;
                    self.resume()?;
                }
            }
        }
    }
}
