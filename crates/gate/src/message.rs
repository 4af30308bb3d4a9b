//! The code blocks of a Markdown message.

use std::ops::Range;

use pulldown_cmark::{CodeBlockKind, Event, Parser, Tag, TagEnd};
use serde::Serialize;
use shutfast_policy::text::quoted;
use shutfast_policy::{Code, Language, Refusal};

const MAX_BYTES: usize = 16 << 20;
const MAX_BLOCKS: usize = 100;
const MAX_TAG_CHARS: usize = 40;
const MAX_FILENAME_BYTES: usize = 1024;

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
    pub fn parse(markdown: &str) -> Result<Self, Refusal> {
        if markdown.len() > MAX_BYTES {
            return Err(too_large("is larger than 16 MiB"));
        }
        let markdown = markdown.strip_prefix('\u{feff}').unwrap_or(markdown);
        let mut message = Self::default();
        let mut events = Parser::new(markdown).into_offset_iter();
        let mut index = 0;
        while let Some((event, whole)) = events.next() {
            let Event::Start(Tag::CodeBlock(CodeBlockKind::Fenced(info))) = event else { continue };
            index += 1;
            if index > MAX_BLOCKS {
                return Err(too_large("has more than 100 code blocks"));
            }
            let (mut code, mut code_end) = (String::new(), whole.start);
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
            if !is_closed(markdown, whole, code_end) {
                return Err(Refusal::invalid(
                    format!("nothing ran: the message is cut off inside code block {index}"),
                    "send the whole message, with a closing fence after every block",
                ));
            }
            message.add(index, &info, code)?;
        }
        Ok(message)
    }

    fn add(&mut self, index: usize, info: &str, code: String) -> Result<(), Refusal> {
        let tag = info.split([' ', '\t', ',']).next().unwrap_or_default();
        let reason = match tag.parse() {
            Ok(language) => {
                let filename = filename(&code).map(|name| inside_workspace(index, name)).transpose()?;
                self.blocks.push(Block { index, language, code, filename });
                return Ok(());
            }
            Err(_) if tag.is_empty() => "it has no language tag",
            Err(_) => "its tag is not a language that can be run",
        };
        self.skipped.push(Skipped {
            index,
            tag: tag.chars().take(MAX_TAG_CHARS).collect(),
            reason: reason.into(),
        });
        Ok(())
    }
}

fn too_large(fault: &str) -> Refusal {
    Refusal::new(Code::TooLarge, format!("nothing ran: the message {fault}"), "send it as several messages")
}

/// CommonMark accepts a block that is never closed, so look for a fence after the last of its code.
fn is_closed(markdown: &str, whole: Range<usize>, code_end: usize) -> bool {
    let Some(opening) = markdown[whole.clone()].find(['\n', '\r']) else { return false };
    let after = markdown.get(code_end.max(whole.start + opening)..whole.end).unwrap_or_default();
    after.contains("```") || after.contains("~~~")
}

fn filename(code: &str) -> Option<&str> {
    let line = code.lines().next()?.trim();
    let comment = (line.strip_prefix('#').or_else(|| line.strip_prefix("//")))
        .or_else(|| line.strip_prefix("/*")?.strip_suffix("*/"))?;
    let (key, name) = comment.split_once(':')?;
    key.trim().eq_ignore_ascii_case("filename").then(|| name.trim())
}

fn inside_workspace(index: usize, name: &str) -> Result<String, Refusal> {
    let refuse = |fault| {
        Refusal::invalid(
            format!("nothing ran: the filename {} of code block {index} {fault}", quoted(name)),
            "name a file inside the workspace, such as `src/main.py`",
        )
    };
    if name.len() > MAX_FILENAME_BYTES || name.contains(char::is_control) {
        return Err(refuse("is longer than 1,024 bytes or holds a control character"));
    }
    if name.starts_with('/') || name.starts_with("~/") {
        return Err(refuse("is absolute"));
    }
    if matches!(name.rsplit('/').next(), Some("" | "." | "..")) {
        return Err(refuse("does not name a file"));
    }
    let mut steps = Vec::new();
    for step in name.split('/') {
        match step {
            "" | "." => {}
            ".." => _ = steps.pop().ok_or_else(|| refuse("leaves the workspace"))?,
            _ => steps.push(step),
        }
    }
    Ok(steps.join("/"))
}
