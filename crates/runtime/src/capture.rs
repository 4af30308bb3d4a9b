//! A run's output, kept up to the output limit.

use std::collections::BTreeMap;

use shutfast_api::Size;
use shutfast_protocol::Stream;

#[derive(Clone, Default)]
pub struct Capture {
    most: usize,
    pub stdout: Vec<u8>,
    pub stderr: Vec<u8>,
    /// Rich values have the limit to themselves, so that a flood of text does not cost a chart.
    results: Vec<u8>,
    pub truncated: bool,
}

impl Capture {
    pub fn new(most: Size) -> Self {
        Self {
            most: most.0 as usize,
            ..Self::default()
        }
    }

    pub fn push(&mut self, stream: Stream, bytes: &[u8]) {
        let mut room = self.most - self.stdout.len() - self.stderr.len();
        let kept = match stream {
            Stream::Stdout => &mut self.stdout,
            Stream::Stderr => {
                // A flood on standard output must not crowd out the traceback that follows it.
                let share = (self.most / 2)
                    .saturating_sub(self.stderr.len())
                    .min(bytes.len());
                self.truncated |= bytes.len() > room;
                self.stdout
                    .truncate(self.stdout.len() - share.saturating_sub(room));
                room = room.max(share);
                &mut self.stderr
            }
            Stream::Results => {
                room = self.most - self.results.len();
                &mut self.results
            }
        };
        self.truncated |= bytes.len() > room;
        kept.extend_from_slice(&bytes[..bytes.len().min(room)]);
    }

    /// The whole, well-formed ones. The workload wrote them, and tiny ones would cost far more than their bytes.
    pub fn results(&mut self) -> Vec<BTreeMap<String, String>> {
        const MAX_RESULTS: usize = 10_000;
        const MAX_FORMS: usize = 16;
        // Outside text, a quote starts or ends each name and form.
        let quotes = |line: &[u8]| {
            line.windows(2)
                .filter(|pair| pair[1] == b'"' && pair[0] != b'\\')
                .count()
        };
        let mut lines = self
            .results
            .split(|byte| *byte == b'\n')
            .filter(|line| !line.is_empty() && quotes(line) <= 4 * MAX_FORMS);
        let results = lines
            .by_ref()
            .take(MAX_RESULTS)
            .flat_map(serde_json::from_slice)
            .collect();
        self.truncated |= lines.next().is_some();
        results
    }
}
