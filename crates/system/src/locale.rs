//! The variables that give a sandbox its caller's time zone and language.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use crate::search_path::{NIX_STORE, NIXOS_PROGRAMS};

const LOCALE_VARIABLES: &str = "LANG LC_ALL LC_ADDRESS LC_COLLATE LC_CTYPE LC_IDENTIFICATION LC_MEASUREMENT \
                                LC_MESSAGES LC_MONETARY LC_NAME LC_NUMERIC LC_PAPER LC_TELEPHONE LC_TIME";
const LOCALE_FOLDER: &str = "/usr/lib/locale";
const ARCHIVE_MAGIC: u32 = 0xde02_0109;
const MAX_ARCHIVE_NAMES_BYTES: u32 = 1 << 20;

/// This process's `TZ`. A zone's file that it names is given by its real path, which a sandbox is likelier to see.
pub fn callers_time_zone() -> Option<(String, String)> {
    let mut zone = std::env::var("TZ").ok()?;
    let file = Path::new(zone.trim_start_matches(':'));
    if file.is_absolute()
        && !file.starts_with("/etc")
        && let Ok(real) = file.canonicalize()
    {
        zone = real.to_str()?.to_owned();
    }
    Some(("TZ".into(), zone))
}

/// Those of this process's locale variables whose locale the host has in UTF-8. With any other, programs
/// would warn that it is missing, or print text that a result cannot hold.
pub fn callers_locale() -> Vec<(String, String)> {
    let mut variables = Vec::new();
    for name in LOCALE_VARIABLES.split_whitespace() {
        let Ok(value) = std::env::var(name) else {
            continue;
        };
        // In these three, "C" would also change the encoding.
        let sets_encoding = matches!(name, "LANG" | "LC_ALL" | "LC_CTYPE");
        if value == "C" || value == "POSIX" {
            let value = if sets_encoding { "C.UTF-8" } else { "C" };
            variables.push((name.to_owned(), value.to_owned()));
        } else if let Some(locale) = installed_in_utf8(&value) {
            variables.push((name.to_owned(), locale));
        }
    }
    if let Ok(languages) = std::env::var("LANGUAGE") {
        variables.push(("LANGUAGE".into(), languages));
    }
    variables
}

/// The variables through which programs from Nix find the host's time zones and locales.
pub fn data_locations() -> Vec<(String, String)> {
    let mut variables = Vec::new();
    if let Some(archive) = nix_archive() {
        let archive = archive.to_string_lossy().into_owned();
        variables.push(("LOCALE_ARCHIVE".into(), archive));
    }
    if Path::new("/etc/zoneinfo").exists() {
        variables.push(("TZDIR".into(), "/etc/zoneinfo".into()));
    }
    variables
}

fn nix_archive() -> Option<PathBuf> {
    let of_system = || Path::new(NIXOS_PROGRAMS).join("lib/locale/locale-archive");
    let archive = std::env::var_os("LOCALE_ARCHIVE").map_or_else(of_system, PathBuf::from);
    let real = archive.canonicalize().ok()?;
    real.starts_with(NIX_STORE).then_some(real)
}

/// The name of this locale's UTF-8 form, if the host has that. A name is `LANGUAGE[.CODESET][@MODIFIER]`.
fn installed_in_utf8(locale: &str) -> Option<String> {
    let (rest, modifier) = locale.split_at(locale.find('@').unwrap_or(locale.len()));
    let (language, codeset) = rest.split_once('.').unwrap_or((rest, ""));
    // The C library stores the codeset in lower case, with no punctuation.
    let stored = format!("{language}.utf8{modifier}");
    let is_utf8 = codeset.replace('-', "").eq_ignore_ascii_case("utf8");
    let name = if is_utf8 { locale } else { &stored };
    let is_installed =
        !locale.contains('/') && (has_folder(name) || has_folder(&stored) || is_archived(&stored));
    is_installed.then(|| name.to_owned())
}

fn has_folder(locale: &str) -> bool {
    Path::new(LOCALE_FOLDER).join(locale).is_dir()
}

fn is_archived(stored: &str) -> bool {
    let folder = Path::new(LOCALE_FOLDER);
    let archive = nix_archive().unwrap_or_else(|| folder.join("locale-archive"));
    archived_names(&archive).is_ok_and(|names| {
        let mut names = names.split(|byte| *byte == 0);
        names.any(|name| name == stored.as_bytes())
    })
}

/// The table of names in glibc's locale archive, each ended by a zero byte.
fn archived_names(archive: &Path) -> io::Result<Vec<u8>> {
    let archive = File::open(archive)?;
    let mut header = [0; 28];
    archive.read_exact_at(&mut header, 0)?;
    let (words, _) = header.as_chunks::<4>();
    let magic = u32::from_ne_bytes(words[0]);
    let offset = u32::from_ne_bytes(words[5]);
    let length = u32::from_ne_bytes(words[6]);
    if magic != ARCHIVE_MAGIC || length > MAX_ARCHIVE_NAMES_BYTES {
        return Err(io::ErrorKind::InvalidData.into());
    }
    let mut names = vec![0; length as usize];
    archive.read_exact_at(&mut names, offset.into())?;
    Ok(names)
}
