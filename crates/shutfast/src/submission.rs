//! What the command line asks to run: its words, or the file given to `--code` or `--message`.

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use rustix::fs::{CWD, Mode, OFlags, ResolveFlags};
use shutfast_api::decoding::{decode, read_bytes, source_code};
use shutfast_api::text::quoted;
use shutfast_api::{Code, Error, Language, Size};
use shutfast_launcher::ResolvedPath;
use shutfast_policy::Policy;
use shutfast_runtime::{MAX_SCRIPT_BYTES, Submission, Work, command_forms, with_line_feeds};

use crate::arguments::WorkArguments;

impl WorkArguments {
    /// Whether the code or message comes from standard input, which leaves none for the program.
    pub fn reads_stdin(&self) -> bool {
        let stdin = Some(Path::new("-"));
        self.code.as_deref() == stdin || self.message.as_deref() == stdin
    }

    pub fn submission(&self, policy: &Policy) -> Result<Submission, Error> {
        if let (Some(file), Some(source)) = (&self.message, &self.source) {
            let bytes = read("message", file, policy)?;
            let text = decode(&bytes).map_err(|error| {
                Error::invalid(
                    format!("the message is not UTF-8: {error}"),
                    "save it as UTF-8",
                )
            })?;
            return Ok(Submission::Message {
                text: text.into_owned(),
                source: source.clone(),
            });
        }
        let Some(file) = &self.code else {
            if self.words.is_empty() {
                let remedy =
                    "name a program, as in `shutfast run -- python3 -V`, or a file with --code";
                return Err(Error::invalid("there is nothing to run", remedy));
            }
            return Ok(Submission::Work(Work::Command(self.words.clone())));
        };
        let mut source = source_code(&read("code", file, policy)?);
        let language = self.lang.unwrap_or_else(|| language(file, &source));
        if matches!(language, Language::Bash | Language::Sh) {
            source = with_line_feeds(source);
        }
        Ok(Submission::Work(Work::Code {
            language,
            source,
            arguments: self.words.clone(),
            filename: None,
        }))
    }
}

fn read(kind: &str, path: &Path, policy: &Policy) -> Result<Vec<u8>, Error> {
    let name = quoted(&path.to_string_lossy());
    // If the path cannot be made absolute, opening it fails below.
    if let Ok(absolute) = std::path::absolute(path) {
        shutfast_runtime::check_links(&absolute)?;
    }
    let read = open(path, policy).and_then(|file| read_bytes(file, MAX_SCRIPT_BYTES));
    read.map_err(|error| match error.kind() {
        io::ErrorKind::FileTooLarge => Error::new(
            Code::TooLarge,
            format!(
                "the {kind} file {name} is over the limit of {}",
                Size(MAX_SCRIPT_BYTES as u64)
            ),
            "check that it is the right file, and keep data in other files",
        ),
        _ => Error::invalid(
            format!("the {kind} file {name} cannot be read: {error}"),
            remedy_for_unreadable(kind, path),
        ),
    })
}

/// Other tools take the code itself after such an option.
fn remedy_for_unreadable(kind: &str, path: &Path) -> String {
    let given = path.to_string_lossy();
    let looks_like_text = given.contains(|c: char| c.is_whitespace() || "(;=|$`".contains(c));
    let has_extension =
        language_of_extension(path).is_some() || path.extension().is_some_and(|end| end == "md");
    if path.is_dir() {
        "name a file in it, and give the folder to --workspace".into()
    } else if path.exists()
        || has_extension && !given.contains(' ')
        || !looks_like_text && given.contains(['/', '.'])
    {
        "check the path".into()
    } else if kind == "code" {
        format!(
            "--code takes a file's path; if this is the code itself, {}",
            command_forms::give_code(&given)
        )
    } else {
        "--message takes a file's path; if this is the message itself, pipe it to `--message -`"
            .into()
    }
}

/// In a writable grant, an earlier workload may have replaced the file with a link to a secret, or a FIFO.
fn open(path: &Path, policy: &Policy) -> io::Result<Box<dyn Read>> {
    if path == Path::new("-") {
        return Ok(Box::new(io::stdin()));
    }
    // A grant that cannot be resolved holds no file, and is refused when the instance is built.
    let writable: Vec<PathBuf> = policy
        .workspace
        .iter()
        .chain(&policy.write)
        .flat_map(|path| path.canonicalize())
        .collect();
    let resolved_path = match ResolvedPath::follow(&std::path::absolute(path)?) {
        Ok(resolved_path)
            if resolved_path
                .stops()
                .any(|stop| writable.iter().any(|folder| stop.starts_with(folder))) =>
        {
            resolved_path
        }
        // The caller's own pipe, as from `<(...)`, leads to no path.
        Err(_) if path.starts_with("/dev") || path.starts_with("/proc") => {
            return Ok(Box::new(File::open(path)?));
        }
        resolved_path => return Ok(Box::new(File::open(resolved_path?.real)?)),
    };
    if let Some(link) = resolved_path.link_out_of(&writable) {
        let link = quoted(&link.to_string_lossy());
        return Err(io::Error::other(format!(
            "it leads out of a writable folder through the link {link}"
        )));
    }
    let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::CLOEXEC;
    let file = File::from(rustix::fs::openat2(
        CWD,
        &resolved_path.real,
        flags,
        Mode::empty(),
        ResolveFlags::NO_SYMLINKS,
    )?);
    if file.metadata()?.is_file() {
        Ok(Box::new(file))
    } else {
        Err(io::Error::other("it is not a regular file"))
    }
}

/// Guesses the language by the `#!` line, or else by the extension. The default is Python.
fn language(path: &Path, source: &[u8]) -> Language {
    language_of_shebang(source)
        .or_else(|| language_of_extension(path))
        .unwrap_or(Language::Python)
}

fn language_of_shebang(source: &[u8]) -> Option<Language> {
    let first_line = source.split(|byte| b"\r\n".contains(byte)).next()?;
    let command = String::from_utf8_lossy(first_line.strip_prefix(b"#!")?);
    let mut words = command.split_whitespace();
    words.find_map(|word| language_named(word.rsplit('/').next()?))
}

fn language_of_extension(path: &Path) -> Option<Language> {
    match language_named(path.extension()?.to_str()?)? {
        // Most `.sh` files are written for bash.
        Language::Sh if Path::new("/bin/bash").exists() => Some(Language::Bash),
        language => Some(language),
    }
}

/// A version at the end, as in `python3.12`, is ignored.
fn language_named(word: &str) -> Option<Language> {
    let name = word.trim_end_matches(|c: char| c.is_ascii_digit() || c == '.');
    // A word that names no language is not an error here.
    name.parse().ok()
}
