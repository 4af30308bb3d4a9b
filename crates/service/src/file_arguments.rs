//! Checks the paths and modes that a tenant gives.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;

use shutfast_api::Error;
use shutfast_api::text::quoted;

const MAX_PATH_BYTES: usize = 4096;

pub fn check_path(path: Vec<u8>) -> Result<OsString, Error> {
    if path.is_empty() || path.contains(&0) || path.len() > MAX_PATH_BYTES {
        let remedy = format!("give 1 to {MAX_PATH_BYTES} bytes, with no NUL");
        return Err(Error::invalid(
            format!("{} is not a path", quoted(&String::from_utf8_lossy(&path))),
            remedy,
        ));
    }
    Ok(OsString::from_vec(path))
}

pub fn parse_mode(text: &str) -> Result<u32, Error> {
    match u32::from_str_radix(text.trim_start_matches("0o"), 8) {
        Ok(mode) if mode <= 0o777 => Ok(mode),
        _ => Err(Error::invalid(
            format!("{} is not a file's mode", quoted(text)),
            "give up to 777 in octal, such as 644",
        )),
    }
}
