//! Redirections and here-documents.

use std::mem;

use super::{Input, Item, Parser, Read, Stop};
use crate::word::Word;

pub struct HereDocument {
    end: String,
    expands: bool,
    strips_tabs: bool,
    body: Input,
}

impl Parser<'_> {
    /// Reads a redirection, if one is next, and keeps `input` up to date. From a file, it has no text.
    pub(super) fn redirect(&mut self, input: &mut Option<Input>) -> Read<bool> {
        if !self
            .peek()
            .is_some_and(|c| c.is_ascii_digit() || "<>&{".contains(c))
        {
            return Ok(false);
        }
        let start = self.at;
        if self.eat_bash("&>>") || self.eat_bash("&>") {
            self.target()?;
        } else {
            let braced = self.eat("{");
            let name = self.name();
            let descriptor = if braced {
                name.starts_with(|c: char| !c.is_ascii_digit()) && self.eat("}")
            } else {
                name.bytes().all(|b| b.is_ascii_digit())
            };
            let operator =
                descriptor && matches!(self.peek(), Some('<' | '>')) && !self.sees_process();
            // To dash, a descriptor is one digit.
            if !operator || ((braced || name.len() > 1) && !self.bash()) {
                self.at = start;
                return Ok(false);
            }
            let standard = if name.is_empty() {
                self.sees("<")
            } else {
                name.bytes().all(|b| b == b'0')
            };
            if braced {
                self.found(Item::Assignment {
                    name: name.into(),
                    number: true,
                });
            }
            let text = self.operation()?;
            if standard {
                *input = Some(text.unwrap_or_default());
            }
        }
        Ok(true)
    }

    /// An operator and its word. Gives the text, if it is a here-string or a here-document.
    fn operation(&mut self) -> Read<Option<Input>> {
        if self.eat_bash("<<<") {
            self.target().map(|word| Some(Input::of(word.text)))
        } else if self.eat("<<") {
            self.announce().map(Some)
        } else if self.eat(">&") || self.eat("<&") {
            self.duplicate().map(|()| None)
        } else {
            [">>", ">|", "<>", "<", ">"]
                .iter()
                .any(|operator| self.eat(operator));
            self.target().map(|_| None)
        }
    }

    fn target(&mut self) -> Read<Word> {
        self.blanks();
        Ok(self.token()?.word)
    }

    fn duplicate(&mut self) -> Read {
        self.blanks();
        // The dash is a token of its own to bash, so a word may follow with no space.
        if !self.eat("-") {
            let target = self.token()?.word;
            // If it is not a number, bash expands it a second time.
            if target
                .known()
                .is_none_or(|text| text.contains(['$', '`', '(']))
            {
                self.found(Item::Unknown("a descriptor that comes from an expansion"));
            }
        }
        Ok(())
    }

    fn announce(&mut self) -> Read<Input> {
        let strips_tabs = self.eat("-");
        self.blanks();
        let token = self.token()?;
        if token.word.known().is_none() || token.source.contains(['$', '`', '\n']) {
            return Err(Stop::Syntax);
        }
        let expands = !token.source.contains(['\'', '"', '\\']);
        let body = Input::default();
        self.pending.push(HereDocument {
            end: token.word.text,
            expands,
            strips_tabs,
            body: body.clone(),
        });
        Ok(body)
    }

    pub(super) fn here_documents(&mut self) -> Read {
        for document in mem::take(&mut self.pending) {
            let start = self.at;
            let mut body = self.here_body(&document);
            if document.expands {
                body = self.apart(&body, start).expand_body()?;
            }
            self.literal(&body);
            document.body.fill(body);
        }
        Ok(())
    }

    fn here_body(&mut self, document: &HereDocument) -> String {
        let mut body = String::new();
        // Where the line began in `body`, which continuations make earlier than the last newline.
        let (mut begun, mut continued) = (0, false);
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
                || (self.inner && joined.starts_with(&document.end) && joined.contains(')'))
            {
                self.fault(self.at - 1);
                body.truncate(begun);
                break;
            }
            body.push('\n');
            (begun, continued) = (body.len(), false);
        }
        body
    }

    fn expand_body(&mut self) -> Read<String> {
        let mut word = Word::default();
        while let Ok(c) = self.take() {
            match c {
                '\\' => match self.take_raw() {
                    Ok(c @ ('$' | '`' | '\\')) => word.text.push(c),
                    other => word.text.extend(['\\'].into_iter().chain(other)),
                },
                '$' => self.quoted_dollar(&mut word)?,
                '`' => {
                    let start = self.at;
                    let read = self.backquoted(&mut word, true);
                    self.faulted(start, read)?;
                }
                c => word.text.push(c),
            }
        }
        Ok(word.text)
    }
}
