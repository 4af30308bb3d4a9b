//! The AppArmor profile that lets one binary make user namespaces.

use std::os::unix::fs::MetadataExt;
use std::path::Path;

use shutfast_api::Error;
use shutfast_api::text::{quoted, shell_word};

/// The profile in deploy/apparmor covers these, so theirs takes its name and place.
const USUAL_PATHS: [&str; 2] = ["/usr/bin/shutfast", "/usr/local/bin/shutfast"];
const USUAL_PATTERN: &str = "/usr/{,local/}bin/shutfast";
/// The others could be read as a pattern, a variable or the end of the path.
const PLAIN_PUNCTUATION: &str = "/._-+~ ";

pub struct AppArmorProfile {
    pub file: String,
    pub text: String,
}

impl AppArmorProfile {
    /// Each path has a profile of its own, so that one copy of shutfast does not displace another's.
    pub fn for_binary(binary: &Path) -> Result<Self, Error> {
        let is_plain = |c: char| c.is_alphanumeric() || PLAIN_PUNCTUATION.contains(c);
        let Some(path) = binary.to_str().filter(|path| path.chars().all(is_plain)) else {
            return Err(unfit(
                binary,
                "its path has a character that AppArmor could misread",
            ));
        };
        let (name, attachment) = if USUAL_PATHS.contains(&path) {
            ("shutfast".to_owned(), USUAL_PATTERN.to_owned())
        } else {
            let dashed = path.replace(|c: char| !c.is_ascii_alphanumeric(), "-");
            (format!("shutfast{dashed}"), format!("\"{path}\""))
        };
        Ok(Self {
            file: format!("/etc/apparmor.d/{name}"),
            text: format!(
                "abi <abi/4.0>,\n\nprofile {name} {attachment} flags=(unconfined) {{\n  userns,\n\n  \
                 include if exists <local/{name}>\n}}\n"
            ),
        })
    }
}

/// Refuses a binary that anyone but root and the user with these ids could replace, since a profile follows the
/// path. Returns the part of the path that this user can change, if there is one.
pub fn check_replaceable(binary: &Path, (uid, gid): (u32, u32)) -> Result<Option<&Path>, Error> {
    let mut own = None;
    for part in binary.ancestors() {
        let name = quoted(&part.to_string_lossy());
        let found = part
            .metadata()
            .map_err(|error| unfit(binary, &format!("{name} cannot be inspected: {error}")))?;
        let group_writes = found.mode() & 0o020 != 0 && found.gid() != 0;
        // A sticky folder is no better: once it has been emptied, anyone can make the path again.
        let all_write = found.mode() & 0o002 != 0;
        if all_write || ![0, uid].contains(&found.uid()) || group_writes && found.gid() != gid {
            let reason = format!(
                "other users can write {name}, and so could put a program of their own under the profile"
            );
            return Err(unfit(binary, &reason));
        }
        if found.uid() != 0 || group_writes {
            own = Some(part);
        }
    }
    Ok(own)
}

fn unfit(binary: &Path, reason: &str) -> Error {
    let binary = binary.to_string_lossy();
    let copy = USUAL_PATHS[1];
    Error::invalid(
        format!(
            "nothing was changed: {} gets no profile, because {reason}",
            quoted(&binary)
        ),
        format!(
            "sudo install -m 755 {} {copy} && {copy} doctor --fix",
            shell_word(&binary)
        ),
    )
}
