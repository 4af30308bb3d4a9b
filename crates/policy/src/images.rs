//! The names of images, and the patterns that say which of them a request may choose.
//!
//! A name is split into its parts before it is compared, and only its full form is passed on. So an engine cannot
//! take it for another registry's, for a file or for the start of an image's id.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Deserializer, Serialize, Serializer};
use shutfast_api::text::quoted;

use crate::hosts::HostRule;

pub const DOCKER_HUB: &str = "docker.io";
const DEFAULT_TAG: &str = "latest";
const ANY: &str = "*";
const MAX_NAME_BYTES: usize = 512;
const MAX_TAG_BYTES: usize = 128;

/// An image's name, with all that Docker lets one leave out.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ImageName {
    /// In lower case, with its port if it has one.
    registry: String,
    repository: String,
    /// It has no meaning beside a digest.
    tag: Option<String>,
    digest: Option<String>,
}

/// One entry of a profile's `images`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ImagePattern(
    /// Absent for `*`, which allows any image of any registry.
    Option<ImageName>,
);

impl ImageName {
    pub fn registry(&self) -> &str {
        &self.registry
    }

    pub fn repository(&self) -> &str {
        &self.repository
    }

    /// Its digest, or else its tag.
    pub fn version(&self) -> &str {
        self.digest
            .as_deref()
            .or(self.tag.as_deref())
            .unwrap_or(DEFAULT_TAG)
    }

    /// The name as `docker images` shows it, without `docker.io/library/`.
    pub fn familiar(&self) -> String {
        let full = self.to_string();
        ["docker.io/library/", "docker.io/"]
            .iter()
            .filter_map(|prefix| full.strip_prefix(prefix))
            .find(|short| short.parse().as_ref() == Ok(self))
            .unwrap_or(&full)
            .to_owned()
    }

    /// `wildcard` is the character that the tag and the last part of the path may also have.
    fn parse(text: &str, wildcard: Option<char>) -> Result<Self, &'static str> {
        if text.len() > MAX_NAME_BYTES {
            return Err("it is over 512 bytes");
        }
        let (rest, digest) = match text.split_once('@') {
            Some((rest, digest)) => (rest, Some(check_digest(digest)?)),
            None => (text, None),
        };
        let (path, tag) = match rest.rsplit_once(':') {
            Some((path, tag)) if !tag.contains('/') => (path, Some(check_tag(tag, wildcard)?)),
            _ => (rest, None),
        };
        let (registry, repository) = match path.split_once('/') {
            Some((first, rest)) if is_registry(first) => (check_registry(first)?, rest),
            _ => (DOCKER_HUB.into(), path),
        };
        check_repository(repository, wildcard)?;
        let is_official = registry == DOCKER_HUB && !repository.contains('/') && repository != ANY;
        let prefix = if is_official { "library/" } else { "" };
        Ok(Self {
            registry,
            repository: format!("{prefix}{repository}"),
            tag: tag.map(str::to_owned),
            digest: digest.map(str::to_owned),
        })
    }
}

impl FromStr for ImageName {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let mut name = Self::parse(text, None)?;
        name.tag = match name.digest {
            Some(_) => None,
            None => name.tag.or(Some(DEFAULT_TAG.into())),
        };
        Ok(name)
    }
}

impl fmt::Display for ImageName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.registry, self.repository)?;
        if let Some(tag) = &self.tag {
            write!(f, ":{tag}")?;
        }
        if let Some(digest) = &self.digest {
            write!(f, "@{digest}")?;
        }
        Ok(())
    }
}

impl ImagePattern {
    /// The registry that it names, if it names one.
    pub fn host(&self) -> Option<HostRule> {
        self.0.as_ref()?.registry.parse().ok()
    }

    pub fn allows(&self, name: &ImageName) -> bool {
        let Some(pattern) = &self.0 else {
            return true;
        };
        let has_repository = match pattern.repository.strip_suffix(ANY) {
            Some(start) if start.is_empty() || start.ends_with('/') => {
                name.repository.starts_with(start)
            }
            _ => matches(&pattern.repository, &name.repository),
        };
        // A digest can name any image of its repository, whatever tag is written beside it.
        let has_version = match (&pattern.digest, pattern.tag.as_deref(), &name.tag) {
            (Some(digest), _, _) => name.digest.as_ref() == Some(digest),
            (None, Some(ANY), _) => true,
            (None, Some(allowed), Some(tag)) => matches(allowed, tag),
            (None, _, _) => false,
        };
        pattern.registry == name.registry && has_repository && has_version
    }
}

impl FromStr for ImagePattern {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let text = text.trim();
        if text == ANY {
            return Ok(Self(None));
        }
        let mut pattern = ImageName::parse(text, Some('*'))?;
        if pattern.tag.is_none() && pattern.digest.is_none() {
            let tag = if text.ends_with(ANY) {
                ANY
            } else {
                DEFAULT_TAG
            };
            pattern.tag = Some(tag.into());
        }
        Ok(Self(Some(pattern)))
    }
}

impl fmt::Display for ImagePattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Some(pattern) => pattern.fmt(f),
            None => f.write_str(ANY),
        }
    }
}

impl Serialize for ImagePattern {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        out.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for ImagePattern {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        let text = String::deserialize(input)?;
        text.parse().map_err(|cause| {
            serde::de::Error::custom(format_args!(
                "{} is not a pattern of images, such as python:3.* or ghcr.io/acme/*: {cause}",
                quoted(&text)
            ))
        })
    }
}

/// Whether `text` is `pattern`, in which each `*` stands for any characters but `/`.
fn matches(pattern: &str, text: &str) -> bool {
    let options = glob::MatchOptions {
        require_literal_separator: true,
        ..glob::MatchOptions::new()
    };
    glob::Pattern::new(pattern).is_ok_and(|pattern| pattern.matches_with(text, options))
}

/// This is Docker's rule for the first part of a name.
fn is_registry(part: &str) -> bool {
    part == "localhost" || part.contains(['.', ':']) || part.contains(char::is_uppercase)
}

fn check_registry(text: &str) -> Result<String, &'static str> {
    if text.contains(ANY) {
        return Err("a registry cannot have a wildcard");
    }
    let registry = text.to_ascii_lowercase();
    let (host, port) = match registry.rsplit_once(':') {
        Some((host, port)) if !port.ends_with(']') => (host, Some(port)),
        _ => (&*registry, None),
    };
    let is_label = |label: &str| {
        label.starts_with(|first: char| first.is_ascii_alphanumeric())
            && label.chars().all(|c| c.is_ascii_alphanumeric() || c == '-')
    };
    let is_host = match host.strip_prefix('[').and_then(|it| it.strip_suffix(']')) {
        Some(address) => address.parse::<std::net::Ipv6Addr>().is_ok(),
        None => host.split('.').all(is_label),
    };
    let is_port = |port: &str| port.parse().is_ok_and(|it: u16| it.to_string() == port);
    // In lower case, a first part that only its capitals made a registry would be a user of Docker Hub.
    if !is_host || !port.is_none_or(is_port) || !is_registry(&registry) {
        return Err("its first part is neither a registry's host nor a name in lower case");
    }
    Ok(match &*registry {
        "index.docker.io" => DOCKER_HUB.into(),
        _ => registry,
    })
}

fn check_repository(path: &str, wildcard: Option<char>) -> Result<(), &'static str> {
    let is_letter = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || Some(c) == wildcard;
    let is_part = |part: &str| {
        part.starts_with(is_letter)
            && part.ends_with(is_letter)
            && part.chars().all(|c| is_letter(c) || "._-".contains(c))
    };
    if !path.split('/').all(is_part) {
        return Err(
            "each part of its path must be lower-case letters and digits, with . _ or - between them",
        );
    }
    let parents = path.rsplit_once('/').map_or("", |(parents, _)| parents);
    if parents.contains(ANY) || path.contains("**") {
        return Err("only the tag and the last part of the path can have a wildcard, a single *");
    }
    Ok(())
}

fn check_tag(tag: &str, wildcard: Option<char>) -> Result<&str, &'static str> {
    let is_letter = |c: char| c.is_ascii_alphanumeric() || c == '_' || Some(c) == wildcard;
    let is_tag = tag.len() <= MAX_TAG_BYTES
        && tag.starts_with(is_letter)
        && tag.chars().all(|c| is_letter(c) || ".-".contains(c))
        && !tag.contains("**");
    if !is_tag {
        return Err("its tag must be 1 to 128 letters, digits, dots, dashes and underscores");
    }
    Ok(tag)
}

fn check_digest(digest: &str) -> Result<&str, &'static str> {
    let is_hex = |c: char| matches!(c, '0'..='9' | 'a'..='f');
    match digest.strip_prefix("sha256:") {
        Some(hex) if hex.len() == 64 && hex.chars().all(is_hex) => Ok(digest),
        _ => Err("its digest must be sha256: and 64 hexadecimal digits in lower case"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// `SUM` and `OTHER` stand for two digests.
    fn allows(pattern: &str, name: &str) -> bool {
        let expand = |text: &str| {
            text.replace("SUM", &format!("sha256:{}", "a".repeat(64)))
                .replace("OTHER", &format!("sha256:{}", "b".repeat(64)))
        };
        let pattern: ImagePattern = expand(pattern).parse().unwrap();
        assert_eq!(pattern.to_string().parse(), Ok(pattern.clone()));
        pattern.allows(&expand(name).parse().unwrap())
    }

    #[test]
    fn a_pattern_allows_what_it_says_and_nothing_like_it() {
        let cases: [(&str, &[&str], &[&str]); 9] = [
            (
                "python",
                &["python:latest", "INDEX.docker.io/library/python"],
                &["python:3", "python3", "evil/python", "python@SUM"],
            ),
            (
                "python:3.*",
                &["python:3.12-slim", "docker.io/python:3.9"],
                &["python:30", "python:3.12@SUM", "evil.test/python:3.12"],
            ),
            (
                "python:*",
                &["python", "python@SUM"],
                &["python:5000/x", "python/x", "python.evil.test/x"],
            ),
            ("python*", &["python3:1"], &["library/python3/x"]),
            ("python@SUM", &["python:1@SUM"], &["python", "python@OTHER"]),
            (
                "Reg.test/acme/*",
                &["reg.TEST/acme/a", "reg.test/acme/a/b:1"],
                &[
                    "reg.test/acme",
                    "reg.test/acme-evil/a",
                    "reg.test:444/acme/a",
                    "reg.test.evil.test/acme/a",
                    "evil.test/reg.test/acme/a",
                ],
            ),
            (
                "localhost:5000/*",
                &["localhost:5000/a/b"],
                &["localhost:50001/a", "localhost/a", "localhost:5000"],
            ),
            ("docker.io/*", &["python", "a/b"], &["reg.test/a"]),
            ("*", &["python", "[::1]:5000/a"], &[]),
        ];
        for (pattern, allowed, refused) in cases {
            for name in allowed {
                assert!(allows(pattern, name), "{pattern} {name}");
            }
            for name in refused {
                assert!(!allows(pattern, name), "{pattern} {name}");
            }
        }
    }

    #[test]
    fn what_could_mean_something_else_is_no_name() {
        for name in [
            "",
            "-x",
            "Python",
            "Acme/x",
            "python ",
            "python:*",
            "reg.test/acme/../x",
            "reg.test//x",
            "reg.test:05000/x",
            "reg.test./x",
            "user@reg.test/x",
            "oci-archive:/etc/x",
            "https://reg.test/x",
        ] {
            assert!(name.parse::<ImageName>().is_err(), "{name}");
        }
        for pattern in ["*.test/x", "reg.test:*/x", "*/x", "reg.test/**", ""] {
            assert!(pattern.parse::<ImagePattern>().is_err(), "{pattern}");
        }
    }
}
