//! Redirections and here-documents.

use std::mem;

use super::input::{HereDocument, StdinText};
use super::parser::ShellParser;
use super::script::{ParseError, ParseResult, ScriptItem};
use crate::word::Word;

impl ShellParser<'_> {
    /// Reads a redirection, if one is next, and keeps `input` up to date. From a file, it has no text.
    pub(super) fn redirect(&mut self, input: &mut Option<StdinText>) -> ParseResult<bool> {
        if !self
            .peek()
            .is_some_and(|c| c.is_ascii_digit() || "<>&{".contains(c))
        {
            return Ok(false);
        }
        let start = self.at;
        if self.eat_bash("&>>") || self.eat_bash("&>") {
            self.redirect_target()?;
        } else {
            let is_braced = self.eat("{");
            let name = self.name();
            let is_descriptor = if is_braced {
                name.starts_with(|c: char| !c.is_ascii_digit()) && self.eat("}")
            } else {
                name.bytes().all(|b| b.is_ascii_digit())
            };
            let operator = is_descriptor
                && matches!(self.peek(), Some('<' | '>'))
                && !self.sees_process_substitution();
            // To dash, a descriptor is one digit.
            if !operator || ((is_braced || name.len() > 1) && !self.allows_bash_syntax()) {
                self.at = start;
                return Ok(false);
            }
            let is_stdin = if name.is_empty() {
                self.sees("<")
            } else {
                name.bytes().all(|b| b == b'0')
            };
            if is_braced {
                self.record(ScriptItem::Assignment {
                    name: name.into(),
                    is_number: true,
                });
            }
            let text = self.redirect_operator()?;
            if is_stdin {
                *input = Some(text.unwrap_or_default());
            }
        }
        Ok(true)
    }

    /// An operator and its word. Gives the text, if it is a here-string or a here-document.
    fn redirect_operator(&mut self) -> ParseResult<Option<StdinText>> {
        if self.eat_bash("<<<") {
            let word = self.redirect_target()?;
            return Ok(Some(StdinText::of(word.text)));
        }
        if self.eat("<<") {
            return self.here_document_operator().map(Some);
        }
        if self.eat(">&") || self.eat("<&") {
            self.duplicate_descriptor()?;
            return Ok(None);
        }
        for operator in [">>", ">|", "<>", "<", ">"] {
            if self.eat(operator) {
                break;
            }
        }
        self.redirect_target()?;
        Ok(None)
    }

    fn redirect_target(&mut self) -> ParseResult<Word> {
        self.skip_blanks();
        Ok(self.token()?.word)
    }

    fn duplicate_descriptor(&mut self) -> ParseResult {
        self.skip_blanks();
        // The dash is a token of its own to bash, so a word may follow with no space.
        if !self.eat("-") {
            let target = self.token()?.word;
            // If it is not a number, bash expands it a second time.
            if target
                .known()
                .is_none_or(|text| text.contains(['$', '`', '(']))
            {
                self.record(ScriptItem::Unknown(
                    "a descriptor that comes from an expansion",
                ));
            }
        }
        Ok(())
    }

    fn here_document_operator(&mut self) -> ParseResult<StdinText> {
        let strips_tabs = self.eat("-");
        self.skip_blanks();
        let token = self.token()?;
        if token.word.known().is_none() || token.source.contains(['$', '`', '\n']) {
            return Err(ParseError::Syntax);
        }
        let expands = !token.source.contains(['\'', '"', '\\']);
        let body = StdinText::default();
        self.pending_here_documents.push(HereDocument {
            end: token.word.text,
            expands,
            strips_tabs,
            body: body.clone(),
        });
        Ok(body)
    }

    pub(super) fn here_documents(&mut self) -> ParseResult {
        for document in mem::take(&mut self.pending_here_documents) {
            let start = self.at;
            let mut body = self.here_body(&document);
            if document.expands {
                body = self.sub_parser(&body, start).expand_body()?;
            }
            self.check_literal(&body);
            document.body.fill(body);
        }
        Ok(())
    }

    fn here_body(&mut self, document: &HereDocument) -> String {
        let mut body = String::new();
        // Where the line began in `body`, which continuations make earlier than the last newline.
        let mut begun = 0;
        let mut continued = false;
        for whole in self.rest().split_inclusive('\n') {
            self.at += whole.len();
            let line = whole.strip_suffix('\n').unwrap_or(whole);
            let bare = if document.strips_tabs {
                line.trim_start_matches('\t')
            } else {
                line
            };
            if bare == document.end && !continued {
                break;
            }
            body.push_str(if continued { line } else { bare });
            if document.expands && line.bytes().rev().take_while(|b| *b == b'\\').count() % 2 == 1 {
                body.pop();
                continued = true;
                continue;
            }
            // Shells disagree on an end made by a continuation, or followed by a substitution's `)`.
            let joined = body[begun..].trim_start_matches('\t');
            if (continued && (joined == document.end || bare == document.end))
                || (self.in_substitution
                    && joined.starts_with(&document.end)
                    && joined.contains(')'))
            {
                self.record_syntax_error(self.at - 1);
                body.truncate(begun);
                break;
            }
            body.push('\n');
            begun = body.len();
            continued = false;
        }
        body
    }

    fn expand_body(&mut self) -> ParseResult<String> {
        let mut word = Word::default();
        while let Ok(c) = self.next_char() {
            match c {
                '\\' => match self.next_raw_char() {
                    Ok(c @ ('$' | '`' | '\\')) => word.text.push(c),
                    Ok(c) => word.text.extend(['\\', c]),
                    // The body ends with this backslash.
                    Err(_) => word.text.push('\\'),
                },
                '$' => self.quoted_dollar(&mut word)?,
                '`' => {
                    let start = self.at;
                    let read = self.backquoted(&mut word, true);
                    self.recover(start, read)?;
                }
                c => word.text.push(c),
            }
        }
        Ok(word.text)
    }
}
