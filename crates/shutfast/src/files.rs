use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use shutfast_policy::text::quoted;
use shutfast_policy::{Code, Refusal, Size};

/// Reads a file that the user named, or standard input for `-`.
pub fn read(path: &Path, noun: &str, most: usize) -> Result<Vec<u8>, Refusal> {
    let name = quoted(&path.to_string_lossy());
    let mut bytes = Vec::new();
    let mut fill = |source: &mut dyn Read| source.take(most as u64 + 1).read_to_end(&mut bytes);
    let read = if path == Path::new("-") {
        fill(&mut io::stdin())
    } else {
        File::open(path).and_then(|mut file| fill(&mut file))
    };
    match read {
        Ok(length) if length > most => {
            let message = format!("{noun} {name} is over the limit of {}", Size(most as u64));
            Err(Refusal::new(
                Code::TooLarge,
                message,
                "check that it is the right file, and keep data in other files",
            ))
        }
        Ok(_) => Ok(bytes),
        Err(error) => {
            Err(Refusal::invalid(format!("{noun} {name} cannot be read: {error}"), "correct the path"))
        }
    }
}
