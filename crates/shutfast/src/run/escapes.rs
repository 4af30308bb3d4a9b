//! Lets a workload draw on the caller's terminal, and nothing more.
//!
//! Some escape sequences set the clipboard, write files, or make the terminal type text that the
//! workload chose. Only listed sequences pass, and each is written out afresh from its parsed form.

use std::collections::{BTreeSet, VecDeque};
use std::io::Write;
use std::time::{Duration, Instant};

use vte::{Params, Parser, Perform};

/// Bell, backspace, tab, line feed, vertical tab, form feed and return.
const CONTROLS: std::ops::RangeInclusive<u8> = 0x07..=0x0D;
/// Colours, and moving, erasing and scrolling.
const DRAWING: &str = "@ABCDEFGHIJKLMPSTXZ`abdefgmrsu";
/// Modes that make the terminal send something by itself: the mouse, focus and pasting.
const SENDING_MODES: [u16; 9] = [9, 1000, 1002, 1003, 1004, 1005, 1006, 1015, 2004];
/// Cursor keys, wrapping, the cursor, and the alternate screen.
const DRAWING_MODES: [u16; 8] = [1, 7, 12, 25, 47, 1047, 1049, 2026];
const USUALLY_ON: [u16; 2] = [7, 25];
const MAX_QUERIES_A_SECOND: usize = 60;
const ANSWER_TIMEOUT: Duration = Duration::from_millis(200);

pub struct EscapeFilter {
    parser: Box<Parser>,
    passed: FilteredOutput,
}

struct FilteredOutput {
    bytes: Vec<u8>,
    /// The terminal's input goes to the workload, so answers to queries do not reach a shell.
    interactive: bool,
    queries: VecDeque<Instant>,
    undo: BTreeSet<String>,
}

impl EscapeFilter {
    pub fn new(interactive: bool) -> Self {
        let passed = FilteredOutput {
            bytes: Vec::new(),
            interactive,
            queries: VecDeque::new(),
            undo: BTreeSet::new(),
        };
        Self {
            parser: Box::default(),
            passed,
        }
    }

    pub fn apply(&mut self, output: &[u8]) -> &[u8] {
        self.passed.bytes.clear();
        self.parser.advance(&mut self.passed, output);
        &self.passed.bytes
    }

    /// How long the terminal may still be answering the workload's queries.
    pub fn answers_due_within(&self) -> Duration {
        self.passed.queries.back().map_or(Duration::ZERO, |asked| {
            ANSWER_TIMEOUT.saturating_sub(asked.elapsed())
        })
    }

    /// Puts back what the workload left changed, so that what is printed next can be read.
    pub fn undo(&self) -> Vec<u8> {
        self.passed
            .undo
            .iter()
            .flat_map(|sequence| sequence.bytes())
            .collect()
    }
}

impl FilteredOutput {
    fn set_modes(&mut self, parameters: &Params, action: char) {
        for mode in parameters.iter().flatten() {
            if DRAWING_MODES.contains(mode) || (self.interactive && SENDING_MODES.contains(mode)) {
                let usual = if USUALLY_ON.contains(mode) { 'h' } else { 'l' };
                self.note(action != usual, &format!("\x1b[?{mode}{usual}"));
                self.bytes.extend(format!("\x1b[?{mode}{action}").bytes());
            }
        }
    }

    fn note(&mut self, changed: bool, undo: &str) {
        if !changed {
            self.undo.remove(undo);
        } else if !self.undo.contains(undo) {
            self.undo.insert(undo.into());
        }
    }

    /// A flood of answers would bury the keys that end the run.
    fn may_query(&mut self) -> bool {
        self.queries
            .retain(|asked| asked.elapsed() < Duration::from_secs(1));
        let allowed = self.interactive && self.queries.len() < MAX_QUERIES_A_SECOND;
        if allowed {
            self.queries.push_back(Instant::now());
        }
        allowed
    }
}

impl Perform for FilteredOutput {
    fn print(&mut self, character: char) {
        if !character.is_control() {
            self.bytes
                .extend(character.encode_utf8(&mut [0; 4]).bytes());
        }
    }

    fn execute(&mut self, control: u8) {
        if CONTROLS.contains(&control) {
            self.bytes.push(control);
        }
    }

    fn csi_dispatch(&mut self, parameters: &Params, marks: &[u8], overlong: bool, action: char) {
        let only = |number| parameters.iter().eq([[number].as_slice()]);
        let passes = match (marks, action) {
            _ if overlong => false,
            (b"?", 'h' | 'l') => return self.set_modes(parameters, action),
            // Insert mode.
            (b"", 'h' | 'l') => only(4),
            // Where the cursor is, and what kind of terminal this is. The answers are numbers.
            (b"", 'n') => only(6) && self.may_query(),
            (b"", 'c') => only(0) && self.may_query(),
            // The cursor's shape.
            (b" ", 'q') => true,
            (b"", _) => DRAWING.contains(action),
            _ => false,
        };
        if passes {
            match action {
                'm' => self.note(!only(0), "\x1b[0m"),
                'h' | 'l' => self.note(action == 'h', "\x1b[4l"),
                // Setting the scrolling region moves the cursor.
                'r' => self.note(!only(0), "\x1b7\x1b[r\x1b8"),
                _ => {}
            }
            let group = |numbers: &[u16]| {
                numbers
                    .iter()
                    .map(u16::to_string)
                    .collect::<Vec<_>>()
                    .join(":")
            };
            let numbers = parameters.iter().map(group).collect::<Vec<_>>().join(";");
            // An absent number is parsed as 0, and a few sequences take none.
            let numbers = if numbers == "0" && action != 'm' {
                ""
            } else {
                &numbers
            };
            write!(self.bytes, "\x1b[{numbers}{}{action}", marks.escape_ascii())
                .expect("writing to memory");
        }
    }

    fn esc_dispatch(&mut self, marks: &[u8], overlong: bool, action: u8) {
        // Saving the cursor, the keypad, indexing, and the line-drawing character set.
        let passes = matches!(
            (marks, action),
            (b"", b'7' | b'8' | b'=' | b'>' | b'D' | b'E' | b'M') | (b"(", b'0' | b'B')
        );
        if passes && !overlong {
            if marks == b"(" {
                self.note(action == b'0', "\x1b(B");
            }
            self.bytes.extend([&[0x1B], marks, &[action]].concat());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shown(interactive: bool, output: &str) -> String {
        let mut filter = EscapeFilter::new(interactive);
        let bytes: Vec<u8> = output
            .bytes()
            .flat_map(|byte| filter.apply(&[byte]).to_vec())
            .collect();
        String::from_utf8([bytes, filter.undo()].concat()).unwrap()
    }

    #[test]
    fn drawing_passes_unchanged() {
        let drawing =
            "\x1b[1;38:5:2mé€\x1b[0m\r\n\x1b[2J\x1b[H\x1b[K\x1b[?25l\x1b[?25h\x1b(0q\x1b(B";
        assert_eq!(shown(false, drawing), drawing);
    }

    #[test]
    fn clipboard_titles_and_echoed_text_are_dropped() {
        let hostile =
            "a\x1b]52;c;aWQ=\x07b\x1b]0;id\x1b\\\x1b[21tc\x1bP$qid\x1b\\d\x05\x1b_Gf\x1b\\e";
        assert_eq!(shown(true, hostile), "abcde");
    }

    #[test]
    fn queries_pass_only_when_the_workload_gets_the_answer() {
        assert_eq!(
            (shown(true, "\x1b[6n"), shown(false, "\x1b[6n\x1b[?1000h")),
            ("\x1b[6n".into(), String::new())
        );
    }

    #[test]
    fn what_was_left_changed_is_put_back() {
        assert_eq!(
            shown(false, "\x1b[8m\x1b[?25l"),
            "\x1b[8m\x1b[?25l\x1b[0m\x1b[?25h"
        );
        assert_eq!(shown(true, "\x1b[?1000h"), "\x1b[?1000h\x1b[?1000l");
    }
}
