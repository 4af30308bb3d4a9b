//! The operator's `hide` patterns, which read as the lines of a .gitignore file do.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use glob::{MatchOptions, Pattern};
use shutfast_api::Error;
use shutfast_api::text::quoted;

use crate::rules;

const MAX_PATTERNS: usize = 1000;
const OPTIONS: MatchOptions = MatchOptions {
    case_sensitive: false,
    require_literal_separator: true,
    require_literal_leading_dot: false,
};

pub(crate) struct Patterns(Vec<HidePattern>);

struct HidePattern {
    /// False after `!`.
    hides: bool,
    only_folders: bool,
    /// It has a slash, so it matches a path and not a name.
    is_anchored: bool,
    whole: Glob,
    last_name: Glob,
}

/// It also matches its own text, so that a name such as `[id].env` needs no escapes.
struct Glob {
    text: PathBuf,
    pattern: Pattern,
}

impl Patterns {
    pub fn parse(texts: &[String]) -> Result<Self, Error> {
        if texts.len() > MAX_PATTERNS {
            let message = format!("there are more than {MAX_PATTERNS} patterns to hide");
            return Err(Error::invalid(
                message,
                "use wildcards, or hide the folders that hold the files",
            ));
        }
        texts
            .iter()
            .map(|text| HidePattern::parse(text))
            .collect::<Result<_, _>>()
            .map(Self)
    }

    /// Whether a file of this name could match.
    pub fn may_match(&self, name: &OsStr) -> bool {
        self.0
            .iter()
            .any(|rule| rule.hides && rule.last_name.matches(Path::new(name)))
    }

    /// Whether the last pattern that matches hides the path or shows it. `None` if none matches.
    pub fn hides(&self, path: &Path, grant: &Path, is_folder: bool) -> Option<bool> {
        let matches =
            |rule: &&HidePattern| (is_folder || !rule.only_folders) && rule.matches(path, grant);
        self.0.iter().rev().find(matches).map(|rule| rule.hides)
    }

    /// Whether the last pattern is `!*`, after which nothing is hidden.
    pub fn show_everything(&self) -> bool {
        self.0.last().is_some_and(|rule| {
            !rule.hides && !rule.only_folders && rule.whole.text == Path::new("*")
        })
    }

    /// The texts of the absolute patterns, as paths.
    pub fn absolute_paths(&self) -> impl Iterator<Item = &Path> {
        self.0
            .iter()
            .filter(|rule| rule.hides)
            .map(|rule| &*rule.whole.text)
            .filter(|path| path.is_absolute())
    }
}

impl HidePattern {
    fn parse(given: &str) -> Result<Self, Error> {
        let refuse = |cause: &str| {
            Error::invalid(
                format!(
                    "the pattern {} cannot be used to hide files: {cause}",
                    quoted(given)
                ),
                "write a name or a path, with *, ?, [abc] or **/ as wildcards; write [[] for a bracket",
            )
        };
        let hides = !given.starts_with('!');
        let text = given.strip_prefix('!').unwrap_or(given);
        // Everything in a folder is hidden by hiding the folder.
        let folder = text.strip_suffix("/**");
        let only_folders = folder.is_some() || text.ends_with('/');
        let text = folder.unwrap_or(text).trim_end_matches('/');
        let is_anchored = folder.is_some() || text.contains('/');
        let path = with_real_folders(Path::new(text.strip_prefix("./").unwrap_or(text)));
        let Some(last_name) = path.file_name() else {
            return Err(refuse("it names no file"));
        };
        let glob = |text: &Path| Glob::new(text).map_err(|error| refuse(error.msg));
        Ok(Self {
            hides,
            only_folders,
            is_anchored,
            last_name: glob(Path::new(last_name))?,
            whole: glob(&path)?,
        })
    }

    fn matches(&self, path: &Path, grant: &Path) -> bool {
        if !self.is_anchored {
            // `*.pem` is not meant for the certificates that a package ships.
            if self.hides
                && path
                    .parent()
                    .and_then(|folder| folder.strip_prefix(grant).ok())
                    .is_some_and(rules::is_in_dependencies)
            {
                return false;
            }
            return path
                .file_name()
                .is_some_and(|name| self.whole.matches(Path::new(name)));
        }
        if self.whole.text.is_absolute() {
            return self.whole.matches(path);
        }
        path.strip_prefix(grant)
            .is_ok_and(|relative| self.whole.matches(relative))
    }
}

impl Glob {
    fn new(text: &Path) -> Result<Self, glob::PatternError> {
        Ok(Self {
            text: text.to_owned(),
            pattern: Pattern::new(&text.to_string_lossy())?,
        })
    }

    fn matches(&self, path: &Path) -> bool {
        path == self.text || self.pattern.matches_with(&path.to_string_lossy(), OPTIONS)
    }
}

/// Scans give real paths, so an absolute pattern's leading folders are resolved as far as they exist.
fn with_real_folders(pattern: &Path) -> PathBuf {
    let pattern: PathBuf = pattern.components().collect();
    if pattern.is_relative() {
        return pattern;
    }
    for folder in pattern.ancestors().skip(1) {
        if let (Ok(real), Ok(rest)) = (folder.canonicalize(), pattern.strip_prefix(folder)) {
            return real.join(rest);
        }
    }
    pattern
}

#[cfg(test)]
mod tests {
    use super::*;

    fn hides(patterns: &[&str], path: &str, is_folder: bool) -> Option<bool> {
        let texts: Vec<String> = patterns.iter().map(|text| text.to_string()).collect();
        Patterns::parse(&texts).unwrap().hides(
            Path::new(path),
            Path::new("/no-such/work"),
            is_folder,
        )
    }

    #[test]
    fn a_name_matches_at_any_depth_and_a_path_from_the_top() {
        assert_eq!(
            hides(&["*.pem"], "/no-such/work/a/b/key.PEM", false),
            Some(true)
        );
        assert_eq!(
            hides(&["a/*.pem"], "/no-such/work/a/key.pem", false),
            Some(true)
        );
        assert_eq!(
            hides(&["a/*.pem"], "/no-such/work/a/b/key.pem", false),
            None
        );
        assert_eq!(hides(&["./key"], "/no-such/work/a/key", false), None);
        assert_eq!(
            hides(&["**/b/key"], "/no-such/work/a/b/key", false),
            Some(true)
        );
        assert_eq!(
            hides(&["/no-such/*/key"], "/no-such/work/key", false),
            Some(true)
        );
        assert_eq!(
            hides(&["[id].txt"], "/no-such/work/[id].txt", false),
            Some(true)
        );
    }

    #[test]
    fn a_final_slash_means_a_folder() {
        for pattern in ["keys/", "keys/**"] {
            assert_eq!(hides(&[pattern], "/no-such/work/keys", true), Some(true));
            assert_eq!(hides(&[pattern], "/no-such/work/keys", false), None);
        }
    }

    #[test]
    fn the_last_match_decides() {
        assert_eq!(
            hides(&["*.pem", "!ca.pem"], "/no-such/work/ca.pem", false),
            Some(false)
        );
        assert_eq!(
            hides(&["!*", "*.pem"], "/no-such/work/ca.pem", false),
            Some(true)
        );
    }

    #[test]
    fn a_pattern_that_names_nothing_is_refused() {
        for text in ["", "/", "!", "a**b", "[a", ".."] {
            assert!(Patterns::parse(&[text.into()]).is_err(), "{text}");
        }
    }
}
