//! The exceptions to "a file is shown if a package shipped it": files that the host generates or that are
//! commonly edited, and files that are never shown.

use std::path::Path;
use std::sync::LazyLock;

use glob::{MatchOptions, Pattern};

/// What a file must be, and so how it is filtered, to be shown although no package shipped it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum FileFormat {
    Certificates,
    /// Text in a format that has no use for a credential, or that names one as such.
    Settings,
    /// Settings in which these begin a comment, as `#` does.
    Commented(&'static [&'static str]),
    /// Settings that may be anything, of which only those with these names are shown.
    Keys(&'static [&'static str]),
    /// A binary file that begins with one of these.
    Binary(&'static [&'static [u8]]),
    /// Only links are shown, even those that lead nowhere: a grant may bring their targets.
    Links,
}

use FileFormat::{Binary, Certificates, Commented, Keys, Links, Settings};

/// A pattern for a file or a folder, patterns for the names of files at or beneath it, and their format.
type FileRule = (&'static str, &'static str, FileFormat);

const JAVA_SETTINGS: &str = "java.security jvm*.cfg nss*.cfg blocked.certs public_suffix_list.dat *.jfc \
                             logging.properties sound.properties swing.properties accessibility.properties psfont*";

const PHP_KEYS: &[&str] = &[
    "extension",
    "extension_dir",
    "zend_extension",
    "memory_limit",
    "date.timezone",
];

const R_KEYS: &[&str] = &[
    "R_BROWSER",
    "R_BZIPCMD",
    "R_DEFAULT_PACKAGES",
    "R_GZIPCMD",
    "R_LIBS",
    "R_LIBS_SITE",
    "R_LIBS_USER",
    "R_PAPERSIZE",
    "R_PAPERSIZE_USER",
    "R_PDFVIEWER",
    "R_PLATFORM",
    "R_PRINTCMD",
    "R_RD4PDF",
    "R_STRIP_SHARED_LIB",
    "R_STRIP_STATIC_LIB",
    "R_SYSTEM_ABI",
    "R_TEXI2DVICMD",
    "R_UNZIPCMD",
    "R_ZIPCMD",
    "EDITOR",
    "LN_S",
    "MAKE",
    "PAGER",
    "SED",
    "TAR",
];

/// The first rule that matches a file applies.
pub(crate) const GENERATED: &[FileRule] = &[
    ("/etc/alternatives", "*", Links),
    ("/etc/ca-certificates", "*", Certificates),
    ("/etc/crypto-policies", "*.config config current", Settings),
    ("/etc/fonts", "*.conf", Settings),
    ("/etc/gnutls/config", "*", Settings),
    ("/etc/ImageMagick-*", "policy.xml", Settings),
    ("/etc/java*", "cacerts", Certificates),
    ("/etc/java*", "*.policy", Commented(&["//", "/*"])),
    ("/etc/java*", JAVA_SETTINGS, Commented(&["!"])),
    (
        "/etc/ld.so.cache",
        "*",
        Binary(&[b"glibc-ld.so", b"ld.so-"]),
    ),
    ("/etc/ld.so.conf.d", "*.conf", Settings),
    ("/etc/localtime", "*", Binary(&[b"TZif"])),
    ("/etc/matplotlibrc", "*", Settings),
    ("/etc/mime.types", "*", Settings),
    ("/etc/os-release", "*", Settings),
    ("/etc/papersize", "*", Settings),
    ("/etc/php*", "*.ini", Keys(PHP_KEYS)),
    ("/etc/pki/ca-trust", "*", Certificates),
    ("/etc/pki/java", "*", Certificates),
    ("/etc/pki/tls/cert.pem", "*", Certificates),
    ("/etc/pki/tls/certs", "*", Certificates),
    ("/etc/pki/tls/openssl.cnf", "*", Settings),
    ("/etc/pki/trust", "*", Certificates),
    ("/etc/protocols", "*", Settings),
    ("/etc/python3/debian_config", "*", Settings),
    ("/etc/R", "ldpaths Makeconf javaconf", Settings),
    ("/etc/R", "Renviron Renviron.site", Keys(R_KEYS)),
    ("/etc/services", "*", Settings),
    ("/etc/sgml", "catalog *.cat", Settings),
    ("/etc/shells", "*", Settings),
    ("/etc/ssl/ca-bundle.pem", "*", Certificates),
    ("/etc/ssl/cert.pem", "*", Certificates),
    ("/etc/ssl/certs", "*", Certificates),
    ("/etc/ssl/openssl.cnf", "*", Settings),
    ("/etc/ssl/trust-source", "*", Certificates),
    ("/etc/terminfo", "*", Binary(&[b"\x1a\x01", b"\x1e\x02"])),
    ("/etc/texmf", "*.cnf *.cfg ls-R", Commented(&["%"])),
    ("/etc/timezone", "*", Settings),
    ("/etc/xml", "catalog *.xml", Settings),
    ("/etc/zoneinfo", "*", Binary(&[b"TZif"])),
    // openSUSE generates its certificates here.
    ("/var/lib/ca-certificates", "*", Certificates),
];

/// These are left out even as shipped. Most exist to hold credentials, and a company's own package may fill them in.
pub(crate) const NEVER_SHOWN: &[&str] = &[
    "/etc/apt/auth.conf*",
    "/etc/environment*",
    "/etc/netrc",
    "/etc/npmrc",
    "/etc/pip.conf",
    // ssh refuses an included file whose owner is not root, as is so for every file inside.
    "/etc/ssh",
    "/etc/ssl/private",
    // This is NixOS's link to the whole of its /etc.
    "/etc/static",
];

/// Tools keep credentials in these files of /usr, which is shown as it is. Each is a pattern for folders, and a name.
pub(crate) const COVERED_IN_USR: &[(&str, &str)] = &[
    ("/usr", "pip.conf"),
    ("/usr/etc", "npmrc"),
    ("/usr/lib*/jvm/*/conf/management", "jmxremote.password"),
    ("/usr/lib*/jvm/*/jre/lib/management", "jmxremote.password"),
    ("/usr/local", "pip.conf"),
    ("/usr/local/etc", "gitconfig"),
    ("/usr/local/etc", "npmrc"),
];

/// Data that packages' scripts generate, which is too large to copy and holds no settings. It is shown as it is.
pub(crate) const DATA_FOLDERS: &[&str] = &[
    "/var/cache/fontconfig",
    "/var/lib/aspell",
    "/var/lib/dictionaries-common",
    "/var/lib/dpkg",
    "/var/lib/gems",
    "/var/lib/ghc",
    "/var/lib/ghostscript",
    "/var/lib/ispell",
    "/var/lib/texmf",
];

/// The folders whose files are chosen one by one.
pub(crate) const COPIED_FOLDERS: [&str; 2] = ["/etc", "/var/lib/ca-certificates"];

/// A path, or a pattern for paths, with everything beneath it.
struct Subtree {
    /// What every match begins with. Comparing this first spares most uses of the pattern.
    prefix: &'static str,
    itself: Pattern,
    beneath: Pattern,
}

impl Subtree {
    fn new(top: &'static str) -> Self {
        Self {
            prefix: top.split('*').next().unwrap_or(top),
            itself: pattern(top),
            beneath: pattern(&format!("{top}/**/*")),
        }
    }

    fn contains(&self, path: &Path) -> bool {
        let options = MatchOptions {
            require_literal_separator: true,
            ..MatchOptions::new()
        };
        let bytes = path.as_os_str().as_encoded_bytes();
        bytes.starts_with(self.prefix.as_bytes())
            && (self.itself.matches_path_with(path, options)
                || self.beneath.matches_path_with(path, options))
    }
}

fn pattern(text: &str) -> Pattern {
    Pattern::new(text).expect("the rules are valid patterns")
}

static GENERATED_PATTERNS: LazyLock<Vec<(Subtree, Vec<Pattern>, FileFormat)>> =
    LazyLock::new(|| {
        let compile = |(top, names, format): &FileRule| {
            let names = names.split_whitespace().map(pattern).collect();
            (Subtree::new(top), names, *format)
        };
        GENERATED.iter().map(compile).collect()
    });

static NEVER_SHOWN_PATTERNS: LazyLock<Vec<Subtree>> =
    LazyLock::new(|| NEVER_SHOWN.iter().copied().map(Subtree::new).collect());

/// The format in which this file may be shown although no package shipped it.
pub(crate) fn format_of(path: &Path) -> Option<FileFormat> {
    let name = path.file_name()?.to_str()?;
    let rule = GENERATED_PATTERNS.iter().find(|(subtree, names, _)| {
        subtree.contains(path) && names.iter().any(|each| each.matches(name))
    });
    rule.map(|(_, _, format)| *format)
}

/// Whether a rule's path is this one, or is above it.
pub(crate) fn is_listed(path: &Path) -> bool {
    let mut rules = GENERATED_PATTERNS.iter();
    rules.any(|(subtree, _, _)| subtree.contains(path))
}

/// Whether a rule's path is beneath this one.
pub(crate) fn is_above_listed(path: &Path) -> bool {
    GENERATED
        .iter()
        .any(|(top, _, _)| Path::new(top).starts_with(path))
}

pub(crate) fn is_never_shown(path: &Path) -> bool {
    let mut subtrees = NEVER_SHOWN_PATTERNS.iter();
    subtrees.any(|subtree| subtree.contains(path))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rule_covers_its_own_names_at_any_depth() {
        let format = |path: &str| format_of(Path::new(path));
        assert_eq!(format("/etc/shells"), Some(Settings));
        assert_eq!(format("/etc/shells.bak"), None);
        assert_eq!(format("/etc/fonts/conf.d/local.conf"), Some(Settings));
        assert_eq!(format("/etc/fonts/notes.txt"), None);
        let security = "/etc/java/java-21-openjdk/conf/security/java.security";
        assert_eq!(format(security), Some(Commented(&["!"])));
        assert_eq!(format("/etc/java-17/management/jmxremote.password"), None);
        assert_eq!(format("/etc/java-17/net.properties"), None);
    }
}
