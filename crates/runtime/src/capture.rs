//! A run's output, of which both ends are kept up to the output limit.

use std::collections::BTreeMap;

use shutfast_api::Size;
use shutfast_protocol::Stream;

use crate::both_ends::BothEnds;

const MAX_RESULTS: usize = 10_000;
/// The most media types that one rich value may have.
const MAX_FORMS: usize = 16;

#[derive(Default)]
pub struct Capture {
    max_bytes: usize,
    pub stdout: BothEnds,
    pub stderr: BothEnds,
    /// Rich values have the limit to themselves, so that a flood of text does not cost a chart.
    results: Vec<u8>,
    pub truncated: bool,
}

impl Capture {
    pub(crate) fn new(max_bytes: Size) -> Self {
        Self {
            max_bytes: max_bytes.0 as usize,
            ..Self::default()
        }
    }

    pub(crate) fn push(&mut self, stream: Stream, bytes: &[u8]) {
        match stream {
            Stream::Stdout => self.push_text(bytes, &[]),
            Stream::Stderr => self.push_text(&[], bytes),
            Stream::Results => {
                let room = self.max_bytes - self.results.len();
                self.truncated |= bytes.len() > room;
                self.results
                    .extend_from_slice(&bytes[..bytes.len().min(room)]);
            }
        }
    }

    /// Each stream is sure of half the limit, so a flood on one cannot crowd out the other.
    fn push_text(&mut self, stdout: &[u8], stderr: &[u8]) {
        let stdout_total = self.stdout.total() + stdout.len();
        let stderr_total = self.stderr.total() + stderr.len();
        let half = self.max_bytes / 2;
        self.stdout
            .push(stdout, self.max_bytes - stderr_total.min(half));
        self.stderr.push(
            stderr,
            self.max_bytes - stdout_total.min(self.max_bytes - half),
        );
        self.truncated |= stdout_total + stderr_total > self.max_bytes;
    }

    /// The rich values that are whole and well-formed. Their number is limited, because the workload wrote
    /// them, and tiny ones would cost far more than their bytes.
    pub(crate) fn results(&mut self) -> Vec<BTreeMap<String, String>> {
        let lines = self.results.split(|byte| *byte == b'\n');
        let mut lines = lines.filter(|line| !line.is_empty() && has_few_forms(line));
        let mut results = Vec::new();
        for line in lines.by_ref().take(MAX_RESULTS) {
            // A line that does not parse was cut by the output limit, or is the workload's own invention.
            if let Ok(result) = serde_json::from_slice(line) {
                results.push(result);
            }
        }
        self.truncated |= lines.next().is_some();
        results
    }
}

/// One line of a cell's results, as a text for each media type. `None` unless it is whole and well-formed.
pub fn parse_result(line: &[u8]) -> Option<BTreeMap<String, String>> {
    has_few_forms(line).then(|| serde_json::from_slice(line).ok())?
}

/// Counts without parsing: each form has four unescaped quotes, two around its name and two around its value.
fn has_few_forms(line: &[u8]) -> bool {
    let is_quote = |pair: &&[u8]| pair[1] == b'"' && pair[0] != b'\\';
    line.windows(2).filter(is_quote).count() <= 4 * MAX_FORMS
}
