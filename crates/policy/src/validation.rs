//! Checks values that the config file, the command line and requests all give.

use std::path::Path;

use shutfast_api::Error;
use shutfast_api::text::quoted;

/// A `hide` pattern as it was given, and also from `folder` if it is a relative path, since it may mean either.
pub fn hide_patterns(
    given: &str,
    folder: &Path,
    home: Option<&Path>,
) -> Result<Vec<String>, Error> {
    // A stray space or carriage return would keep the pattern from matching, and the file would be seen.
    let given = given.trim();
    let (sign, pattern) = given
        .strip_prefix('!')
        .map_or(("", given), |pattern| ("!", pattern));
    let from = |start: &Path, rest: &str| {
        // Brackets keep the characters of a folder's name from acting as wildcards.
        let start = start
            .to_string_lossy()
            .replace('[', "[[]")
            .replace('*', "[*]")
            .replace('?', "[?]");
        format!("{sign}{start}/{rest}")
    };
    if let Some(rest) = pattern.strip_prefix("~/") {
        let message = format!("{} starts with ~ but HOME is not set", quoted(given));
        let home = home.ok_or(Error::invalid(message, "write the full path"))?;
        return Ok(vec![from(home, rest)]);
    }
    let is_relative_path =
        !pattern.starts_with(['/', '*']) && pattern.trim_end_matches('/').contains('/');
    let mut patterns = vec![given.to_owned()];
    if is_relative_path {
        patterns.push(from(folder, pattern));
    }
    Ok(patterns)
}

/// The module's name, if it is one.
pub fn check_module(name: &str) -> Result<String, Error> {
    let is_word =
        |word: &str| !word.is_empty() && word.chars().all(|c| c.is_alphanumeric() || c == '_');
    if !name.trim().split('.').all(is_word) {
        let remedy = "name it as `import` would, such as sklearn or matplotlib.pyplot";
        return Err(Error::invalid(
            format!("{} is not a module to preload", quoted(name)),
            remedy,
        ));
    }
    Ok(name.trim().into())
}

/// Refuses an environment variable that `execve` could not carry.
pub fn check_variable(name: &str, value: &str) -> Result<(), Error> {
    if name.is_empty() || name.contains(['=', '\0']) {
        let message = format!("{} is not a name for an environment variable", quoted(name));
        return Err(Error::invalid(
            message,
            "use a name that is not empty and has no `=` or NUL",
        ));
    }
    if value.contains('\0') {
        let message = format!("the value of the variable {} has a NUL in it", quoted(name));
        return Err(Error::invalid(
            message,
            "pass binary data in a file instead",
        ));
    }
    Ok(())
}
