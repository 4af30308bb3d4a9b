//! What `$` and backquotes begin. Each leaves an expansion mark in its word, and may hold commands.

use std::mem;

use super::parser::{ShellParser, ends_word};
use super::script::{ParseError, ParseResult, ScriptItem};
use crate::word::{EXPANSION_MARK, Word};

impl ShellParser<'_> {
    pub(super) fn dollar(&mut self, word: &mut Word, quoted: bool) -> ParseResult {
        let start = self.at;
        if self.eat("((") {
            self.nested(|parser| parser.arithmetic("))"))?;
        } else if self.eat("(") {
            self.substitution()?;
        } else if self.eat("{") {
            word.may_split |= self.nested(|parser| parser.parameter(quoted))?;
            word.may_split |= self.text[start..self.at].contains('@');
        } else if self.eat_bash("[") {
            self.nested(|parser| parser.arithmetic("]"))?;
        } else if !quoted && self.eat_bash("'") {
            return self.ansi_quoted(word);
        } else if !quoted && self.eat_bash("\"") {
            return self.double_quoted(word);
        } else if let Some(c) = self
            .peek()
            .filter(|c| c.is_ascii_digit() || "@*#?-$!".contains(*c))
        {
            self.at += 1;
            word.may_split |= c == '@';
            if "$!?#".contains(c) && self.only_a_suffix_follows() {
                word.text.push(EXPANSION_MARK);
                return Ok(());
            }
        } else if self.name().is_empty() {
            word.text.push('$');
            return Ok(());
        }
        word.text.push(EXPANSION_MARK);
        word.may_split |= !quoted;
        Ok(())
    }

    /// Whether the word ends here, or after a suffix such as `.log`. A number splits only if `IFS` holds digits,
    /// and even then such a suffix makes no flag or path.
    fn only_a_suffix_follows(&self) -> bool {
        let rest = self.rest();
        let after =
            rest.trim_start_matches(|c: char| c.is_ascii_alphanumeric() || matches!(c, '.' | '_'));
        (after.len() == rest.len() || rest.starts_with(['.', '_']))
            && after.chars().next().is_none_or(ends_word)
    }

    /// An expansion inside quotes or a here-document, which go on even if it does not parse.
    pub(super) fn quoted_dollar(&mut self, word: &mut Word) -> ParseResult {
        let start = self.at;
        let read = self.dollar(word, true);
        if self.recover(start, read)? {
            word.text.push(EXPANSION_MARK);
        }
        Ok(())
    }

    /// The commands after `$(`, `<(` or `>(`.
    pub(super) fn substitution(&mut self) -> ParseResult {
        let outer_here_documents = mem::take(&mut self.pending_here_documents);
        let was_in_substitution = mem::replace(&mut self.in_substitution, true);
        self.nested(|parser| parser.commands(Some(')')))?;
        if !self.pending_here_documents.is_empty() {
            self.record_syntax_error(self.at);
        }
        self.pending_here_documents = outer_here_documents;
        self.in_substitution = was_in_substitution;
        self.expect(")")
    }

    pub(super) fn backquoted(&mut self, word: &mut Word, quoted: bool) -> ParseResult {
        let start = self.at;
        let mut inside = String::new();
        loop {
            match self.next_char()? {
                '`' => break,
                '\\' => match self.next_raw_char()? {
                    c @ ('$' | '`' | '\\') => inside.push(c),
                    // Whether this backslash stays depends on the shell and on what encloses it.
                    '"' if quoted => {
                        self.record_syntax_error(self.at);
                        inside.push('"');
                    }
                    c => inside.extend(['\\', c]),
                },
                c => inside.push(c),
            }
        }
        word.text.push(EXPANSION_MARK);
        word.may_split |= !quoted;
        self.sub_parser(&inside, start)
            .nested(|parser| parser.commands(None))
    }

    /// An expression, up to `end`: `))`, `]` or `}`.
    pub(super) fn arithmetic(&mut self, end: &str) -> ParseResult {
        let start = self.at;
        let mut word = Word::default();
        let mut parentheses = 0_usize;
        let mut brackets = 0_usize;
        let mut previous = ' ';
        while parentheses > 0 || brackets > 0 || !self.sees(end) {
            let c = self.next_char()?;
            match c {
                '(' => parentheses += 1,
                '[' => brackets += 1,
                // An unbalanced one would send bash back to read the text as subshells.
                ')' => parentheses = parentheses.checked_sub(1).ok_or(ParseError::Syntax)?,
                ']' => brackets = brackets.checked_sub(1).ok_or(ParseError::Syntax)?,
                '#' if ends_word(previous) => return Err(ParseError::Syntax),
                '\\' | '}' => return Err(ParseError::Syntax),
                '\'' => self.ambiguous_quote()?,
                '"' => self.double_quoted(&mut word)?,
                '$' => self.dollar(&mut word, true)?,
                '`' => self.backquoted(&mut word, true)?,
                _ => {}
            }
            previous = c;
        }
        self.record(ScriptItem::Arithmetic(self.text[start..self.at].into()));
        self.expect(end)
    }

    /// Reads single quotes where they may or may not quote. They are accepted if that makes no difference.
    fn ambiguous_quote(&mut self) -> ParseResult {
        let inside = self.single_quoted()?;
        let active = inside.contains(['$', '`', '"', '}', '(', ')', ']']) || inside.ends_with('\\');
        if active {
            self.record_syntax_error(self.at);
        }
        Ok(())
    }

    /// The inside of `${...}`. Tells whether it may lead to an array, and so to many words even in quotes.
    fn parameter(&mut self, quoted: bool) -> ParseResult<bool> {
        let indirect = !self.sees("!}") && self.eat("!");
        let length = self.eat("#");
        let name = self.name();
        if name.is_empty() {
            // `$(` or `${` here would be an expansion to some shells and a name to others.
            if self.sees("$") && !self.sees("$}") {
                return Err(ParseError::Syntax);
            }
            let is_special = ["@", "*", "?", "-", "$", "!"]
                .iter()
                .any(|special| self.eat(special));
            if !is_special && !length {
                return Err(ParseError::Syntax);
            }
        }
        let whole = self.eat("[@]") || self.eat("[*]");
        if !whole && self.eat_bash("[") {
            self.arithmetic("]")?;
        }
        if indirect && !(whole && self.sees("}")) {
            // The name it arrives at may have a subscript, which is arithmetic.
            self.record(ScriptItem::Arithmetic(EXPANSION_MARK.into()));
        }
        if self.sees("@P") {
            self.record(ScriptItem::Unknown("a value expanded as a prompt"));
        }
        if self.eat(":=") || self.eat("=") {
            let name = if indirect {
                EXPANSION_MARK.into()
            } else {
                name.into()
            };
            self.record(ScriptItem::Assignment {
                name,
                is_number: false,
            });
        } else if self.eat(":") && !matches!(self.peek(), Some('-' | '+' | '?')) {
            self.arithmetic("}")?;
            return Ok(indirect);
        }
        let mut word = Word::default();
        loop {
            match self.next_char()? {
                '}' => {
                    self.check_literal(&word.text);
                    return Ok(indirect || word.may_split);
                }
                '\'' if quoted => self.ambiguous_quote()?,
                '$' => self.dollar(&mut word, quoted)?,
                '`' => self.backquoted(&mut word, true)?,
                '<' | '>' if quoted && self.sees("(") => return Err(ParseError::Syntax),
                c if self.quoting_or_expansion(c, &mut word)? => {}
                c => word.text.push(c),
            }
        }
    }
}
