//! The names of images, read as Docker reads them.

use std::fmt;
use std::net::Ipv6Addr;

use shutfast_api::Error;
use shutfast_api::text::quoted;

use crate::digest::ContentDigest;

pub(crate) const DOCKER_HUB: &str = "docker.io";
const MAX_NAME_BYTES: usize = 255;
const MAX_TAG_BYTES: usize = 128;

/// A name in full. `debian` is `docker.io/library/debian:latest`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ImageReference {
    pub(crate) registry: String,
    pub(crate) repository: String,
    /// A tag or a digest. A name with both means its digest.
    pub(crate) version: String,
}

impl ImageReference {
    pub fn parse(text: &str) -> Result<Self, Error> {
        Self::parse_parts(text).map_err(|cause| {
            Error::invalid(
                format!("{} is not an image's name: {cause}", quoted(text)),
                "write [REGISTRY/]NAME[:TAG][@sha256:DIGEST], such as python:3.13-slim",
            )
        })
    }

    fn parse_parts(text: &str) -> Result<Self, String> {
        if ContentDigest::parse_id(text).is_some() {
            return Err("it is an id".into());
        }
        let (tagged, digest) = match text.split_once('@') {
            Some((tagged, digest)) => (tagged, Some(ContentDigest::try_from(digest.to_owned())?)),
            None => (text, None),
        };
        let (name, tag) = match tagged.rsplit_once(':') {
            Some((name, tag)) if !tag.contains('/') => (name, tag),
            _ => (tagged, "latest"),
        };
        if name.len() > MAX_NAME_BYTES {
            return Err(format!("it is longer than {MAX_NAME_BYTES} characters"));
        }
        if !is_tag(tag) {
            return Err(format!(
                "a tag is 1 to {MAX_TAG_BYTES} letters, digits, `_`, `.` and `-`"
            ));
        }
        let (registry, path) = match name.split_once('/') {
            Some((first, path)) if names_a_registry(first) => (canonical_registry(first), path),
            _ => (DOCKER_HUB.to_owned(), name),
        };
        if !is_registry(&registry) {
            return Err("its registry is not HOST or HOST:PORT".into());
        }
        if !path.split('/').all(is_path_component) {
            return Err(
                "a name is lower-case letters and digits, joined by `/`, `.`, `_` or `-`".into(),
            );
        }
        let is_official = registry == DOCKER_HUB && !path.contains('/');
        Ok(Self {
            registry,
            repository: format!("{}{path}", if is_official { "library/" } else { "" }),
            version: digest.map_or_else(|| tag.to_owned(), String::from),
        })
    }

    pub(crate) fn digest(&self) -> Option<ContentDigest> {
        ContentDigest::try_from(self.version.clone()).ok()
    }

    /// The name as `docker images` shows it, without `docker.io/library/`.
    pub fn familiar(&self) -> String {
        let full = self.to_string();
        ["docker.io/library/", "docker.io/"]
            .iter()
            .filter_map(|prefix| full.strip_prefix(prefix))
            .find(|short| Self::parse_parts(short).as_ref() == Ok(self))
            .unwrap_or(&full)
            .to_owned()
    }
}

impl fmt::Display for ImageReference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let separator = if self.version.contains(':') { '@' } else { ':' };
        write!(
            f,
            "{}/{}{separator}{}",
            self.registry, self.repository, self.version
        )
    }
}

pub(crate) fn canonical_registry(host: &str) -> String {
    let host = host.to_ascii_lowercase();
    match host.as_str() {
        "index.docker.io" | "registry-1.docker.io" => DOCKER_HUB.to_owned(),
        _ => host,
    }
}

fn names_a_registry(first: &str) -> bool {
    first == "localhost" || first.contains(|c: char| matches!(c, '.' | ':' | 'A'..='Z'))
}

fn is_registry(registry: &str) -> bool {
    let (host, port) = match registry.rsplit_once(':') {
        Some((host, port)) if !port.ends_with(']') => (host, port),
        _ => (registry, "443"),
    };
    let is_label = |label: &str| {
        let is_plain = label
            .bytes()
            .all(|c| c.is_ascii_alphanumeric() || c == b'-');
        is_plain && !label.is_empty() && label.trim_matches('-') == label
    };
    let is_host = match host
        .strip_prefix('[')
        .and_then(|rest| rest.strip_suffix(']'))
    {
        Some(address) => address.parse::<Ipv6Addr>().is_ok(),
        None => host.split('.').all(is_label),
    };
    is_host && !port.starts_with('+') && port.parse::<u16>().is_ok()
}

fn is_tag(tag: &str) -> bool {
    let is_plain = tag
        .bytes()
        .all(|c| c.is_ascii_alphanumeric() || b"_.-".contains(&c));
    is_plain && (1..=MAX_TAG_BYTES).contains(&tag.len()) && !tag.starts_with(['.', '-'])
}

fn is_path_component(component: &str) -> bool {
    let is_word = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit();
    let is_separator =
        |run: &str| matches!(run, "." | "_" | "__") || run.bytes().all(|c| c == b'-');
    component.starts_with(is_word)
        && component.ends_with(is_word)
        && component.split(is_word).all(is_separator)
}
