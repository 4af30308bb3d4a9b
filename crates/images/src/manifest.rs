//! The JSON documents of the OCI image format. Docker's schema 2 has the same fields.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde::de::DeserializeOwned;
use shutfast_api::text::quoted;
use shutfast_api::{Code, Error};

use crate::digest::ContentDigest;

/// How many indexes may lie above a manifest.
const MAX_INDEX_DEPTH: usize = 4;
/// They are kept beside the layers, and each sandbox in the image has a copy in memory.
const MAX_DEFAULTS_BYTES: usize = 256 << 10;

#[derive(Clone, Deserialize)]
pub(crate) struct BlobDescriptor {
    pub digest: ContentDigest,
    pub size: u64,
    platform: Option<ImagePlatform>,
    pub annotations: Option<BTreeMap<String, String>>,
}

#[derive(Clone, Deserialize)]
struct ImagePlatform {
    os: Option<String>,
    architecture: Option<String>,
    variant: Option<String>,
}

/// An index has `manifests`, and a manifest has the other two.
#[derive(Deserialize)]
pub(crate) struct ManifestOrIndex {
    pub manifests: Option<Vec<BlobDescriptor>>,
    config: Option<BlobDescriptor>,
    layers: Option<Vec<BlobDescriptor>>,
}

pub(crate) struct ImageManifest {
    pub config: BlobDescriptor,
    /// The lowest is first.
    pub layers: Vec<BlobDescriptor>,
    /// The digests of the documents that were fetched on the way to this one, and its own.
    pub digests: Vec<ContentDigest>,
}

#[derive(Deserialize)]
pub(crate) struct ImageConfig {
    #[serde(flatten)]
    platform: ImagePlatform,
    pub config: Option<ProcessDefaults>,
    pub rootfs: ImageRootfs,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub(crate) struct ProcessDefaults {
    pub env: Option<Vec<String>>,
    pub working_dir: Option<String>,
    pub user: Option<String>,
}

#[derive(Deserialize)]
pub(crate) struct ImageRootfs {
    /// The digests of the layers once they are decompressed.
    pub diff_ids: Vec<ContentDigest>,
}

pub(crate) fn parse_document<T: DeserializeOwned>(bytes: &[u8], what: &str) -> Result<T, Error> {
    serde_json::from_slice(bytes).map_err(|error| {
        Error::invalid(
            format!("{what} cannot be read: {}", quoted(&error.to_string())),
            "use an image in OCI or Docker format",
        )
    })
}

/// This host's architecture, as Go names it.
pub(crate) fn host_architecture() -> &'static str {
    match std::env::consts::ARCH {
        "x86_64" => "amd64",
        "aarch64" => "arm64",
        other => other,
    }
}

impl ImagePlatform {
    fn is_this_host(&self) -> bool {
        let is = |field: &Option<String>, wanted: &str| {
            field
                .as_deref()
                .is_none_or(|value| value.is_empty() || value == wanted)
        };
        is(&self.os, "linux") && is(&self.architecture, host_architecture())
    }

    /// Whether every processor of the architecture can run it.
    fn is_baseline(&self) -> bool {
        matches!(self.variant.as_deref(), None | Some("" | "v1" | "v8"))
    }

    fn name(&self) -> String {
        let parts = [&self.os, &self.architecture, &self.variant];
        let parts: Vec<_> = parts.into_iter().filter_map(Option::as_deref).collect();
        parts.join("/")
    }
}

fn wrong_platform(offered: &[String]) -> Error {
    let host = format!("linux/{}", host_architecture());
    Error::invalid(
        format!(
            "the image is for {}, and this host is {host}",
            quoted(&offered.join(", "))
        ),
        format!("use an image that was built for {host}"),
    )
}

impl ProcessDefaults {
    fn bytes(&self) -> usize {
        let variables = self.env.iter().flatten();
        let texts = variables.chain(&self.working_dir).chain(&self.user);
        texts.map(|text| text.len() + size_of::<String>()).sum()
    }
}

impl ImageConfig {
    pub fn parse(bytes: &[u8]) -> Result<Self, Error> {
        let config: Self = parse_document(bytes, "the image's config")?;
        if !config.platform.is_this_host() {
            return Err(wrong_platform(&[config.platform.name()]));
        }
        if config.config.as_ref().map_or(0, ProcessDefaults::bytes) > MAX_DEFAULTS_BYTES {
            return Err(Error::new(
                Code::TooLarge,
                "the image's variables, user and working folder are over the limit of 256K",
                "build it with fewer or shorter variables",
            ));
        }
        Ok(config)
    }
}

impl ManifestOrIndex {
    /// Follows indexes down to this host's manifest. What `fetch` returns is checked here.
    pub fn resolve(
        mut self,
        mut fetch: impl FnMut(&BlobDescriptor) -> Result<Vec<u8>, Error>,
    ) -> Result<ImageManifest, Error> {
        let mut digests = Vec::new();
        while let Some(manifests) = &self.manifests
            && digests.len() < MAX_INDEX_DEPTH
        {
            let chosen = choose_platform(manifests)?;
            let bytes = fetch(chosen)?;
            chosen
                .digest
                .check(ContentDigest::of(&bytes), "the manifest")?;
            digests.push(chosen.digest);
            self = parse_document(&bytes, "the manifest")?;
        }
        match (self.config, self.layers, self.manifests) {
            (Some(config), Some(layers), None) => Ok(ImageManifest {
                config,
                layers,
                digests,
            }),
            _ => Err(Error::invalid(
                format!(
                    "no manifest with a config and layers lies within {MAX_INDEX_DEPTH} indexes"
                ),
                "use an image in OCI format or Docker's schema 2",
            )),
        }
    }
}

fn choose_platform(manifests: &[BlobDescriptor]) -> Result<&BlobDescriptor, Error> {
    let rank = |manifest: &BlobDescriptor| match &manifest.platform {
        Some(platform) if !platform.is_this_host() => None,
        Some(platform) if platform.is_baseline() => Some(0),
        Some(_) => Some(1),
        None => Some(2),
    };
    let usable = manifests.iter().filter(|manifest| rank(manifest).is_some());
    usable.min_by_key(|manifest| rank(manifest)).ok_or_else(|| {
        let platforms = manifests
            .iter()
            .filter_map(|manifest| manifest.platform.as_ref());
        wrong_platform(&platforms.map(ImagePlatform::name).collect::<Vec<_>>())
    })
}
