//! The parser's state, and its steps over single characters. The grammar is in the files beside this one.

use super::input::HereDocument;
use super::script::{Dialect, ParseError, ParseResult, ParsedScript, ScriptItem};
use crate::variables::has_command_in_subscript;

pub const MAX_DEPTH: usize = 32;

pub(super) struct ShellParser<'a> {
    pub text: &'a str,
    pub at: usize,
    /// Where `text` begins in the whole script.
    pub origin: usize,
    pub dialect: Dialect,
    pub depth: usize,
    pub steps: &'a mut usize,
    pub script: &'a mut ParsedScript,
    /// Here-documents whose bodies begin after the next newline.
    pub pending_here_documents: Vec<HereDocument>,
    /// The parser is inside a substitution in parentheses.
    pub in_substitution: bool,
}

impl<'a> ShellParser<'a> {
    pub(super) fn rest(&self) -> &'a str {
        &self.text[self.at..]
    }

    /// The next character, past line continuations: they may split any word or operator.
    #[inline]
    pub(super) fn peek(&mut self) -> Option<char> {
        match self.text.as_bytes().get(self.at) {
            Some(&b) if b.is_ascii() && b != b'\\' => Some(b.into()),
            _ => self.peek_slowly(),
        }
    }

    #[cold]
    fn peek_slowly(&mut self) -> Option<char> {
        while self.rest().starts_with("\\\n") {
            self.at += 2;
        }
        self.rest().chars().next()
    }

    pub(super) fn next_char(&mut self) -> ParseResult<char> {
        self.peek();
        self.next_raw_char()
    }

    /// Consumes a character, even one that begins a line continuation.
    pub(super) fn next_raw_char(&mut self) -> ParseResult<char> {
        let c = self.rest().chars().next().ok_or(ParseError::Syntax)?;
        self.at += c.len_utf8();
        Ok(c)
    }

    /// Consumes `token` if it is next. Most tries fail at the first character, so that test is inlined.
    #[inline]
    pub(super) fn eat(&mut self, token: &str) -> bool {
        self.peek() == token.chars().next() && self.eat_whole(token)
    }

    fn eat_whole(&mut self, token: &str) -> bool {
        let start = self.at;
        let found = token.chars().all(|c| self.next_char() == Ok(c));
        if !found {
            self.at = start;
        }
        found
    }

    /// Whether `token` is next.
    #[inline]
    pub(super) fn sees(&mut self, token: &str) -> bool {
        let start = self.at;
        let found = self.eat(token);
        self.at = start;
        found
    }

    pub(super) fn expect(&mut self, token: &str) -> ParseResult {
        if self.eat(token) {
            Ok(())
        } else {
            Err(ParseError::Syntax)
        }
    }

    /// Whether bash's own syntax applies. Ask only on meeting some, since that is recorded.
    pub(super) fn allows_bash_syntax(&mut self) -> bool {
        self.script.has_bash_syntax = true;
        self.dialect == Dialect::Bash
    }

    /// As [`Self::eat`], for a token that only bash knows.
    #[inline]
    pub(super) fn eat_bash(&mut self, token: &str) -> bool {
        self.sees(token) && self.allows_bash_syntax() && self.eat(token)
    }

    /// Skips blanks and a comment.
    pub(super) fn skip_blanks(&mut self) {
        while matches!(self.peek(), Some(' ' | '\t')) {
            self.at += 1;
        }
        if self.peek() == Some('#') {
            self.at += self.rest().find('\n').unwrap_or(self.rest().len());
        }
    }

    pub(super) fn skip_newlines(&mut self) -> ParseResult {
        self.skip_blanks();
        while self.eat("\n") {
            self.here_documents()?;
            self.skip_blanks();
        }
        Ok(())
    }

    pub(super) fn record(&mut self, item: ScriptItem) {
        self.script.items.push(item);
    }

    /// Records literal text that would run a command if it reached arithmetic.
    pub(super) fn check_literal(&mut self, text: &str) {
        if has_command_in_subscript(text) {
            self.record(ScriptItem::CommandInSubscript);
        }
    }

    /// Counts a word or a command against the limit.
    pub(super) fn count_step(&mut self) -> ParseResult {
        *self.steps = self.steps.checked_sub(1).ok_or(ParseError::TooLong)?;
        Ok(())
    }

    /// Parses one level deeper. Every cycle of calls in the parser passes through here.
    pub(super) fn nested<T>(
        &mut self,
        read: impl FnOnce(&mut Self) -> ParseResult<T>,
    ) -> ParseResult<T> {
        if self.depth >= MAX_DEPTH {
            return Err(ParseError::TooDeep);
        }
        self.count_step()?;
        self.depth += 1;
        let result = read(self);
        self.depth -= 1;
        result
    }

    /// A parser for text that the shell extracts first and reads afterwards.
    pub(super) fn sub_parser<'b>(&'b mut self, text: &'b str, start: usize) -> ShellParser<'b> {
        ShellParser {
            text,
            at: 0,
            origin: self.origin + start,
            dialect: self.dialect,
            depth: self.depth,
            steps: self.steps,
            script: self.script,
            pending_here_documents: Vec::new(),
            in_substitution: false,
        }
    }
}

pub(super) fn ends_word(c: char) -> bool {
    matches!(
        c,
        ' ' | '\t' | '\n' | ';' | '&' | '|' | '(' | ')' | '<' | '>'
    )
}
