//! The end of a process's output. It shares the chunks that were relayed, so nothing is copied until a run fails.

use std::collections::VecDeque;
use std::sync::Arc;

use shutfast_protocol::Stream;

use crate::output::OutputChunk;

/// For each stream. A Java stack trace or a test runner's summary can follow the complaint.
const MAX_BYTES: usize = 32 << 10;
const MAX_CHUNKS: usize = 1024;
const MAX_LINES: usize = 300;

#[derive(Default)]
pub(crate) struct OutputTail {
    stdout: LastChunks,
    stderr: LastChunks,
}

#[derive(Default)]
struct LastChunks {
    chunks: VecDeque<Arc<Vec<u8>>>,
    bytes: usize,
}

impl OutputTail {
    pub fn push(&mut self, chunk: &OutputChunk) {
        match chunk.stream {
            Stream::Stdout => self.stdout.push(&chunk.bytes),
            Stream::Stderr => self.stderr.push(&chunk.bytes),
            Stream::Results => {}
        }
    }

    /// Plain lines. Those of standard error come last.
    pub fn lines(&self) -> Vec<String> {
        [self.stdout.lines(), self.stderr.lines()].concat()
    }

    pub fn error_lines(&self) -> Vec<String> {
        self.stderr.lines()
    }
}

impl LastChunks {
    fn push(&mut self, chunk: &Arc<Vec<u8>>) {
        self.bytes += chunk.len();
        self.chunks.push_back(chunk.clone());
        while let Some(oldest) = self.chunks.front()
            && (self.bytes - oldest.len() >= MAX_BYTES || self.chunks.len() > MAX_CHUNKS)
        {
            self.bytes -= oldest.len();
            self.chunks.pop_front();
        }
    }

    fn lines(&self) -> Vec<String> {
        let chunks: Vec<&[u8]> = self.chunks.iter().map(|chunk| &chunk[..]).collect();
        let bytes = chunks.concat();
        let end = &bytes[bytes.len().saturating_sub(MAX_BYTES)..];
        let text = without_colours(&String::from_utf8_lossy(end));
        let lines = text.rsplit(['\n', '\r']).map(str::trim);
        let lines = lines.filter(|line| !line.is_empty()).take(MAX_LINES);
        let mut lines: Vec<_> = lines.map(String::from).collect();
        lines.reverse();
        lines
    }
}

/// Removes the control sequences with which a program colours text on a terminal.
fn without_colours(text: &str) -> String {
    let mut pieces = text.split("\x1b[");
    let mut plain = pieces.next().unwrap_or_default().to_owned();
    for piece in pieces {
        let after_parameters = piece.trim_start_matches(|c| matches!(c, ' '..='?'));
        plain.extend(after_parameters.chars().skip(1));
    }
    plain
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_end_is_kept_and_a_split_line_is_joined() {
        let mut last = LastChunks::default();
        for _ in 0..100 {
            last.push(&Arc::new(vec![b'\n'; MAX_BYTES / 4]));
        }
        last.push(&Arc::new(b"\x1b[1;35mErr".into()));
        last.push(&Arc::new(b"or\x1b[0m: x\r\n".into()));
        assert!(last.bytes < 2 * MAX_BYTES);
        assert_eq!(last.lines(), ["Error: x"]);
    }
}
