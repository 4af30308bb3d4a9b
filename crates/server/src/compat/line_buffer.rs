//! Gathers a stream's bytes into text that ends with a whole line.

use crate::body::incomplete_character_length;

/// A line that is longer than this is given in pieces.
const MAX_HELD_BYTES: usize = 64 << 10;

#[derive(Default)]
pub(super) struct LineBuffer(Vec<u8>);

impl LineBuffer {
    /// Returns the lines that these bytes complete, which may be none.
    pub fn push(&mut self, bytes: &[u8]) -> String {
        self.0.extend_from_slice(bytes);
        match bytes.iter().rev().position(|byte| *byte == b'\n') {
            Some(after_line) => self.take_all_but(after_line),
            None if self.0.len() > MAX_HELD_BYTES => self.take_text(),
            None => String::new(),
        }
    }

    pub fn has_text(&self) -> bool {
        self.0.len() > incomplete_character_length(&self.0)
    }

    /// Leaves the start of a character whose end may still come.
    pub fn take_text(&mut self) -> String {
        self.take_all_but(incomplete_character_length(&self.0))
    }

    pub fn take_all(&mut self) -> String {
        self.take_all_but(0)
    }

    fn take_all_but(&mut self, kept: usize) -> String {
        let rest = self.0.split_off(self.0.len() - kept);
        String::from_utf8_lossy(&std::mem::replace(&mut self.0, rest)).into_owned()
    }
}
