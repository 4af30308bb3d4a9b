//! Reading on after code that does not parse, so that a syntax error cannot soften a later denial.

use super::parser::ShellParser;
use super::script::{ParseError, ParseResult};

impl ShellParser<'_> {
    /// Records a syntax error. Only the first is kept, since the rest may follow from it.
    pub(super) fn record_syntax_error(&mut self, at: usize) {
        self.script.syntax_error_at.get_or_insert(self.origin + at);
    }

    /// Records a syntax error in what began at `start`, and returns whether there was one. A limit is still an error.
    pub(super) fn recover(&mut self, start: usize, result: ParseResult) -> ParseResult<bool> {
        if result != Err(ParseError::Syntax) {
            return result.map(|()| false);
        }
        // What is never closed is best shown where it opens.
        let at = if self.rest().is_empty() {
            start
        } else {
            self.at
        };
        self.record_syntax_error(at);
        Ok(true)
    }

    /// Commands up to `end`, or to the end of the text, past anything that closes nothing.
    pub(super) fn commands(&mut self, end: Option<char>) -> ParseResult {
        loop {
            self.list()?;
            if self.peek().is_none_or(|c| Some(c) == end) {
                return Ok(());
            }
            self.record_syntax_error(self.at);
            match self.at_closer() {
                Some(closer) => self.expect(closer)?,
                None => {
                    self.next_char()?;
                }
            }
        }
    }

    /// Passes the rest of a broken command word by word, so that quotes and substitutions still count.
    pub(super) fn skip_command(&mut self) -> ParseResult {
        if self.at_closer().is_some() {
            return Ok(());
        }
        let mut open = 0_usize;
        loop {
            self.skip_blanks();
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
                        Some(_) => return self.next_char().map(drop),
                    }
                    self.next_char().map(drop)
                }
                redirected => redirected.map(drop),
            };
            self.recover(start, read)?;
        }
    }
}
