//! Reading on after code that does not parse, so that a fault cannot soften a later denial.

use super::{Parser, Read, Stop};

impl Parser<'_> {
    /// Only the first is kept, since the rest may follow from it.
    pub(super) fn fault(&mut self, at: usize) {
        self.script.fault.get_or_insert(self.origin + at);
    }

    /// Tells whether what began at `start` failed to parse. A limit still ends the reading.
    pub(super) fn faulted(&mut self, start: usize, result: Read) -> Read<bool> {
        if result != Err(Stop::Syntax) {
            return result.map(|()| false);
        }
        // What is never closed is best shown where it opens.
        self.fault(if self.rest().is_empty() {
            start
        } else {
            self.at
        });
        Ok(true)
    }

    /// Commands up to `end`, or to the end of the text, past anything that closes nothing.
    pub(super) fn commands(&mut self, end: Option<char>) -> Read {
        loop {
            self.list()?;
            if self.peek().is_none_or(|c| Some(c) == end) {
                return Ok(());
            }
            self.fault(self.at);
            match self.at_closer() {
                Some(closer) => self.expect(closer)?,
                None => _ = self.take()?,
            }
        }
    }

    /// Passes the rest of a broken command word by word, so that quotes and substitutions still count.
    pub(super) fn skip_command(&mut self) -> Read {
        if self.at_closer().is_some() {
            return Ok(());
        }
        let mut open = 0_usize;
        loop {
            self.blanks();
            let start = self.at;
            let read = match self.redirect(&mut None) {
                Ok(false) if self.sees_word() => self.token().map(drop),
                Ok(false) if self.sees(";;") || self.sees(";&") => return Ok(()),
                Ok(false) => {
                    match self.peek() {
                        None | Some('\n') => return Ok(()),
                        Some(')') if open == 0 => return Ok(()),
                        Some(')') => open -= 1,
                        Some('(') => open += 1,
                        // In an extended glob, a bar parts patterns.
                        Some('|') if open > 0 => {}
                        Some(_) => return self.take().map(drop),
                    }
                    self.take().map(drop)
                }
                redirected => redirected.map(drop),
            };
            self.faulted(start, read)?;
        }
    }
}
