//! What is known of a run that failed.

use std::cell::Cell;

use super::view::SandboxView;
use crate::request::Work;

/// How much of a step's code or command is kept, to find an address or a path that an error leaves out.
const MAX_REQUEST_BYTES: usize = 8 << 10;
/// How many lines of one run's output may cause a search of the host's files.
const MAX_SEARCHES: usize = 32;

pub(crate) struct FailedRun<'a> {
    pub view: &'a SandboxView<'a>,
    /// The end of the output.
    pub lines: Vec<String>,
    /// The start of the code or command.
    pub request: &'a str,
    pub exit_code: i32,
    searches: Cell<usize>,
}

impl<'a> FailedRun<'a> {
    pub fn new(
        view: &'a SandboxView,
        lines: Vec<String>,
        request: &'a str,
        exit_code: i32,
    ) -> Self {
        Self {
            view,
            lines,
            request,
            exit_code,
            searches: Cell::new(0),
        }
    }

    /// Whether any line of the output has one of the phrases.
    pub fn says(&self, phrases: &[&str]) -> bool {
        self.lines.iter().any(|line| has_any(line, phrases))
    }

    /// The lines of the output, from the last, and then the request.
    pub fn texts(&self) -> impl Iterator<Item = &str> {
        let lines = self.lines.iter().rev().map(String::as_str);
        lines.chain([self.request])
    }

    /// Counts one costly search, and returns false once there have been too many.
    pub fn may_search(&self) -> bool {
        self.searches.set(self.searches.get() + 1);
        self.searches.get() <= MAX_SEARCHES
    }
}

pub(super) fn has_any(text: &str, phrases: &[&str]) -> bool {
    phrases.iter().any(|phrase| text.contains(phrase))
}

/// The text that follows the first `marker`.
pub(super) fn after<'a>(text: &'a str, marker: &str) -> Option<&'a str> {
    text.split_once(marker).map(|(_, rest)| rest)
}

pub(crate) fn request_text(work: &Work) -> String {
    let mut bytes = Vec::new();
    let mut add = |piece: &[u8]| {
        let room = MAX_REQUEST_BYTES - bytes.len();
        bytes.extend_from_slice(&piece[..piece.len().min(room)]);
    };
    let words = match work {
        Work::Command(words) => words,
        Work::Code {
            source, arguments, ..
        } => {
            add(source);
            arguments
        }
    };
    for word in words {
        add(b" ");
        add(word.as_encoded_bytes());
    }
    String::from_utf8_lossy(&bytes).into_owned()
}
