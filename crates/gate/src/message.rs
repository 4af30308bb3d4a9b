//! The code blocks of a Markdown message.

use std::borrow::Cow;
use std::ops::Range;

use pulldown_cmark::{CodeBlockKind, Event, Parser, Tag, TagEnd};
use serde::Serialize;
use shutfast_api::text::quoted;
use shutfast_api::{Code, Error, Language};

use crate::unclosed_fence;

const MAX_BYTES: usize = 16 << 20;
const MAX_BLOCKS: usize = 100;
const MAX_MARKS: usize = 1_000_000;
const MAX_MARKER_COLUMN: usize = 200;
const MAX_TAG_CHARS: usize = 40;
const MAX_FILENAME_BYTES: usize = 1024;

const QUOTES: [(char, char); 5] = [('`', '`'), ('"', '"'), ('\'', '\''), ('“', '”'), ('‘', '’')];

const IN_HTML: &str = "it is inside HTML; put a blank line before its fence";
const INDENTED: &str = "its fence is indented by four spaces or more";

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Message {
    pub blocks: Vec<Block>,
    pub skipped: Vec<Skipped>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Block {
    /// Its place among all the message's fenced blocks, from 1.
    pub index: usize,
    pub language: Language,
    /// The whole block, with its `filename:` line.
    pub code: String,
    /// Relative to the workspace, with no `.` or `..` in it.
    pub filename: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Skipped {
    pub index: usize,
    pub tag: String,
    pub reason: String,
}

impl Message {
    pub fn parse(markdown: &str) -> Result<Self, Error> {
        let markdown = markdown.strip_prefix('\u{feff}').unwrap_or(markdown);
        check_size(markdown)?;
        let markdown = &*with_line_feeds(markdown);
        let mut message = Self::default();
        let mut events = Parser::new(markdown).into_offset_iter();
        while let Some((event, whole)) = events.next() {
            let info = match event {
                Event::Start(Tag::CodeBlock(CodeBlockKind::Fenced(info))) => info,
                // Markdown sees no fence in these, but their writer meant one and should hear why not.
                Event::Start(tag @ (Tag::CodeBlock(_) | Tag::HtmlBlock)) => {
                    let reason = if tag == Tag::HtmlBlock {
                        IN_HTML
                    } else {
                        INDENTED
                    };
                    for info in markdown[whole].lines().filter_map(after_fence).step_by(2) {
                        message.skip(message.next_index()?, tag_of(info), reason);
                    }
                    continue;
                }
                _ => continue,
            };
            let index = message.next_index()?;
            let mut code = String::new();
            let mut code_end = whole.start;
            for (event, range) in events.by_ref() {
                match event {
                    Event::End(TagEnd::CodeBlock) => break,
                    Event::Text(text) => {
                        code.push_str(&text);
                        code_end = range.end;
                    }
                    _ => {}
                }
            }
            if !is_closed(markdown, whole.clone(), code_end) {
                return Err(unclosed_fence::refusal(markdown, whole, index));
            }
            message.add(index, &info, code)?;
        }
        Ok(message)
    }

    fn next_index(&self) -> Result<usize, Error> {
        match self.blocks.len() + self.skipped.len() {
            MAX_BLOCKS.. => Err(too_large("has more than 100 code blocks")),
            count => Ok(count + 1),
        }
    }

    fn add(&mut self, index: usize, info: &str, code: String) -> Result<(), Error> {
        let tag = tag_of(info);
        let reason = match tag.parse() {
            Ok(language) => {
                let filename = filename(&code)
                    .map(|name| inside_workspace(index, name))
                    .transpose()?;
                self.blocks.push(Block {
                    index,
                    language,
                    code,
                    filename,
                });
                return Ok(());
            }
            Err(_) if tag.is_empty() => "it has no language tag",
            Err(_) => "its tag is not a language that can be run",
        };
        self.skip(index, tag, reason);
        Ok(())
    }

    fn skip(&mut self, index: usize, tag: &str, reason: &str) {
        let tag = tag.chars().take(MAX_TAG_CHARS).collect();
        self.skipped.push(Skipped {
            index,
            tag,
            reason: reason.into(),
        });
    }
}

/// Turns carriage returns into line feeds, if the message has none of those. Among line feeds, a lone carriage
/// return may be part of the code, and a new line there would turn the rest of a comment into a command.
fn with_line_feeds(markdown: &str) -> Cow<'_, str> {
    if markdown.trim_end().contains('\n') {
        return markdown.into();
    }
    markdown.replace("\r\n", "\n").replace('\r', "\n").into()
}

fn tag_of(info: &str) -> &str {
    info.trim()
        .split([' ', '\t', ','])
        .next()
        .unwrap_or_default()
}

fn after_fence(line: &str) -> Option<&str> {
    let line = line.trim_start();
    (line.starts_with("```") || line.starts_with("~~~"))
        .then(|| line.trim_start_matches(['`', '~']))
}

/// Refuses a message that would cost too much to parse. The Markdown parser has no limits of its own: it
/// makes a node for each mark, and visits every open list on every line.
fn check_size(markdown: &str) -> Result<(), Error> {
    if markdown.len() > MAX_BYTES {
        return Err(too_large("is larger than 16 MiB"));
    }
    let is_mark = |pair: &&[u8]| {
        matches!(pair, [b'.' | b')', b' ' | b'\t']) || b"\n\r*_&\\[]<>`!-+".contains(&pair[0])
    };
    let mut marks = markdown.as_bytes().windows(2).filter(is_mark);
    if markdown.len() > MAX_MARKS && marks.nth(MAX_MARKS).is_some() {
        return Err(too_large(
            "has more than 1,000,000 line ends and Markdown marks",
        ));
    }
    if markdown.split(['\n', '\r']).any(nests_too_deeply) {
        return Err(too_large("nests lists or quotes past column 200"));
    }
    Ok(())
}

fn nests_too_deeply(mut line: &str) -> bool {
    let mut column = 0;
    loop {
        let marker = line.trim_start_matches([' ', '\t']);
        let bullet = marker.strip_prefix(['-', '+', '*']);
        let item = bullet.or_else(|| {
            marker
                .trim_start_matches(|c: char| c.is_ascii_digit())
                .strip_prefix(['.', ')'])
        });
        let item = item.filter(|rest| rest.is_empty() || rest.starts_with([' ', '\t']));
        let Some(rest) = marker.strip_prefix('>').or(item) else {
            return false;
        };
        column += line[..line.len() - rest.len()]
            .bytes()
            .map(|b| if b == b'\t' { 4 } else { 1 })
            .sum::<usize>();
        if column > MAX_MARKER_COLUMN {
            return true;
        }
        line = rest;
    }
}

fn too_large(fault: &str) -> Error {
    Error::new(
        Code::TooLarge,
        format!("nothing ran: the message {fault}"),
        "send it as several messages",
    )
}

/// Whether a fence follows the last of the code. CommonMark itself accepts a block that is never closed.
fn is_closed(markdown: &str, whole: Range<usize>, code_end: usize) -> bool {
    let Some(opening) = markdown[whole.clone()].find(['\n', '\r']) else {
        return false;
    };
    let after = markdown
        .get(code_end.max(whole.start + opening)..whole.end)
        .unwrap_or_default();
    after.contains("```") || after.contains("~~~")
}

/// The name in a first line such as `# filename: main.py`.
fn filename(code: &str) -> Option<&str> {
    let line = code.lines().next()?.trim();
    let comment = (line.strip_prefix('#').or_else(|| line.strip_prefix("//")))
        .or_else(|| line.strip_prefix("/*")?.strip_suffix("*/"))?;
    let (key, name) = comment.split_once(':')?;
    key.trim()
        .eq_ignore_ascii_case("filename")
        .then(|| unquoted(name.trim()))
}

fn unquoted(name: &str) -> &str {
    let inside = |(open, close): &(char, char)| name.strip_prefix(*open)?.strip_suffix(*close);
    QUOTES.iter().find_map(inside).unwrap_or(name)
}

fn inside_workspace(index: usize, name: &str) -> Result<String, Error> {
    let refuse = |fault| {
        Error::invalid(
            format!(
                "nothing ran: the filename {} of code block {index} {fault}",
                quoted(name)
            ),
            "name a file inside the workspace, such as `src/main.py`",
        )
    };
    if name.len() > MAX_FILENAME_BYTES || name.contains(char::is_control) {
        return Err(refuse(
            "is longer than 1,024 bytes or holds a control character",
        ));
    }
    let name = match name.strip_prefix("/workspace/") {
        Some(inside) => inside,
        None if name.starts_with('/') || name.starts_with("~/") => {
            return Err(refuse("is not under `/workspace`"));
        }
        None => name,
    };
    if matches!(name.rsplit('/').next(), Some("" | "." | "..")) {
        return Err(refuse("does not name a file"));
    }
    let mut steps = Vec::new();
    for step in name.split('/') {
        match step {
            "" | "." => {}
            ".." => {
                if steps.pop().is_none() {
                    return Err(refuse("leaves the workspace"));
                }
            }
            _ => steps.push(step),
        }
    }
    Ok(steps.join("/"))
}
