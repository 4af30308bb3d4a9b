//! Plays a run's output as a terminal would, into lines of coloured text.
//!
//! Lines do not wrap, and every character takes one column. Titles, links and the clipboard are ignored.

use std::collections::VecDeque;

use vte::{Params, Parser, Perform};

/// A progress bar can print much and leave little, so more is played than is kept.
const MAX_PLAYED_BYTES: usize = 2 << 20;
const MAX_LINES: usize = 5000;
const MAX_CELLS: usize = 256 << 10;
/// The cursor cannot be sent further than this past the end of a line.
const MAX_GAP: usize = 200;
/// The most blanks that all moves and erasures together may make, so that no output is slow to play.
const MAX_BLANKS: usize = 8 << 20;
/// The lines that a move to an absolute place can reach.
const SCREEN_LINES: usize = 50;
const TAB_WIDTH: usize = 8;

/// Colours are numbered as in xterm's palette of 256.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) struct TextStyle {
    pub foreground: Option<u8>,
    pub background: Option<u8>,
    pub bold: bool,
    pub dim: bool,
    pub italic: bool,
    pub underlined: bool,
    pub inverse: bool,
}

pub(super) type ScreenCell = (char, TextStyle);

#[derive(Default)]
pub(super) struct Screen {
    pub lines: VecDeque<Vec<ScreenCell>>,
    /// Whether the start of the output was left out.
    pub is_cut: bool,
    row: usize,
    column: usize,
    /// The first line since the screen was last cleared.
    top: usize,
    style: TextStyle,
    blanks: usize,
}

/// The text that a terminal would show of this output, without its colours.
pub fn plain_output(output: &str) -> String {
    let screen = Screen::play(output);
    let mut text = String::from(if screen.is_cut { "[...]\n" } else { "" });
    for line in &screen.lines {
        text.extend(line.iter().map(|(c, _)| c));
        text.push('\n');
    }
    text
}

/// The end of `text`, from the first character that lets it fit.
pub(super) fn end_of(text: &str, max_bytes: usize) -> &str {
    let mut start = text.len().saturating_sub(max_bytes);
    while !text.is_char_boundary(start) {
        start += 1;
    }
    &text[start..]
}

impl Screen {
    pub fn play(output: &str) -> Self {
        let played = end_of(output, MAX_PLAYED_BYTES);
        let mut screen = Self {
            lines: [Vec::new()].into(),
            is_cut: played.len() < output.len(),
            ..Self::default()
        };
        Parser::new().advance(&mut screen, played.as_bytes());
        while screen.lines.back().is_some_and(Vec::is_empty) {
            screen.lines.pop_back();
        }
        screen.keep_last_cells();
        screen
    }

    fn keep_last_cells(&mut self) {
        let cells: usize = self.lines.iter().map(Vec::len).sum();
        let mut excess = cells.saturating_sub(MAX_CELLS);
        while excess > 0 {
            self.is_cut = true;
            let removed = excess.min(self.lines[0].len());
            excess -= removed;
            self.lines[0].drain(..removed);
            if self.lines[0].is_empty() {
                self.lines.pop_front();
            }
        }
    }

    fn line_feed(&mut self) {
        self.column = 0;
        self.row += 1;
        if self.row == self.lines.len() {
            self.lines.push_back(Vec::new());
        }
        if self.lines.len() > MAX_LINES {
            self.lines.pop_front();
            self.row -= 1;
            self.top = self.top.saturating_sub(1);
            self.is_cut = true;
        }
    }

    fn move_to(&mut self, row: usize, column: usize) {
        self.row = row.min(self.lines.len() - 1);
        self.column = column.min(self.lines[self.row].len() + MAX_GAP);
    }

    fn screen_top(&self) -> usize {
        self.top.max(self.lines.len().saturating_sub(SCREEN_LINES))
    }

    fn may_blank(&mut self, count: usize) -> bool {
        self.blanks += count;
        self.blanks <= MAX_BLANKS
    }

    fn erase_in_line(&mut self, mode: usize) {
        let before_cursor = self.lines[self.row].len().min(self.column + 1);
        match mode {
            0 => self.lines[self.row].truncate(self.column),
            1 if self.may_blank(before_cursor) => {
                self.lines[self.row][..before_cursor].fill((' ', TextStyle::default()));
            }
            2 => self.lines[self.row].clear(),
            _ => {}
        }
    }

    /// What a clear removes from the screen stays above it, as in a terminal's scrollback.
    fn erase_in_display(&mut self, mode: usize) {
        let is_at_top = self.row == self.screen_top() && self.column == 0;
        if mode == 2 || (mode == 0 && is_at_top && self.lines.len() >= SCREEN_LINES) {
            self.row = self.lines.len() - 1;
            if !self.lines[self.row].is_empty() {
                self.line_feed();
            }
            self.top = self.row;
        } else if mode == 0 {
            self.erase_in_line(0);
            self.lines.truncate(self.row + 1);
            self.top = self.top.min(self.row);
        }
    }

    fn set_style(&mut self, params: &Params) {
        let mut groups = params.iter();
        while let Some(group) = groups.next() {
            let style = &mut self.style;
            match *group {
                [0] => *style = TextStyle::default(),
                [1] => style.bold = true,
                [2] => style.dim = true,
                [3] => style.italic = true,
                [24] | [4, 0] => style.underlined = false,
                [4, ..] => style.underlined = true,
                [7] => style.inverse = true,
                [22] => {
                    style.bold = false;
                    style.dim = false;
                }
                [23] => style.italic = false,
                [27] => style.inverse = false,
                [code @ 30..=37] => style.foreground = Some(code as u8 - 30),
                [code @ 40..=47] => style.background = Some(code as u8 - 40),
                [code @ 90..=97] => style.foreground = Some(code as u8 - 90 + 8),
                [code @ 100..=107] => style.background = Some(code as u8 - 100 + 8),
                [39] => style.foreground = None,
                [49] => style.background = None,
                [code @ (38 | 48), ref joined @ ..] => {
                    let colour = match *joined {
                        [] => extended_colour(groups.by_ref().map(|group| group[0])),
                        // The form with colons may name a colour space before the three values.
                        [2, _, red, green, blue] => Some(nearest_colour([red, green, blue])),
                        _ => extended_colour(joined.iter().copied()),
                    };
                    if code == 38 {
                        style.foreground = colour;
                    } else {
                        style.background = colour;
                    }
                }
                _ => {}
            }
        }
    }
}

fn extended_colour(mut values: impl Iterator<Item = u16>) -> Option<u8> {
    match values.next()? {
        5 => u8::try_from(values.next()?).ok(),
        2 => Some(nearest_colour([
            values.next()?,
            values.next()?,
            values.next()?,
        ])),
        _ => None,
    }
}

/// The nearest in the palette's cube, whose levels are 0, and 95 to 255 in steps of 40.
fn nearest_colour(rgb: [u16; 3]) -> u8 {
    let [red, green, blue] = rgb.map(|value| match value.min(255) as u8 {
        ..48 => 0,
        48..115 => 1,
        value => (value - 35) / 40,
    });
    16 + 36 * red + 6 * green + blue
}

impl Perform for Screen {
    fn print(&mut self, c: char) {
        // A terminal does not obey the characters that override the direction of text.
        if c.is_control() || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}') {
            return;
        }
        let length = self.lines[self.row].len();
        if self.column > length && !self.may_blank(self.column - length) {
            self.column = length;
        }
        let line = &mut self.lines[self.row];
        if self.column >= length {
            line.resize(self.column + 1, (' ', TextStyle::default()));
        }
        line[self.column] = (c, self.style);
        self.column += 1;
    }

    fn execute(&mut self, byte: u8) {
        match byte {
            b'\n' | 0x0b | 0x0c => self.line_feed(),
            b'\r' => self.column = 0,
            b'\t' => self.move_to(self.row, (self.column / TAB_WIDTH + 1) * TAB_WIDTH),
            0x08 => self.column = self.column.saturating_sub(1),
            _ => {}
        }
    }

    fn csi_dispatch(&mut self, params: &Params, intermediates: &[u8], ignore: bool, action: char) {
        if ignore || !intermediates.is_empty() {
            return;
        }
        let parameter = |index| {
            params
                .iter()
                .nth(index)
                .map_or(0, |group| group[0] as usize)
        };
        let count = parameter(0).max(1);
        match action {
            'm' => self.set_style(params),
            'K' => self.erase_in_line(parameter(0)),
            'J' => self.erase_in_display(parameter(0)),
            'A' => self.move_to(self.row.saturating_sub(count), self.column),
            'B' => self.move_to(self.row + count, self.column),
            'C' => self.move_to(self.row, self.column + count),
            'D' => self.move_to(self.row, self.column.saturating_sub(count)),
            'E' => self.move_to(self.row + count, 0),
            'F' => self.move_to(self.row.saturating_sub(count), 0),
            'G' => self.move_to(self.row, count - 1),
            'H' | 'f' => self.move_to(self.screen_top() + count - 1, parameter(1).max(1) - 1),
            _ => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_last_state_of_a_progress_bar_is_left() {
        assert_eq!(plain_output("10%\r55%\r100%\r\ndone\n"), "100%\ndone\n");
        assert_eq!(plain_output("long line\r\x1b[Kok"), "ok\n");
        assert_eq!(plain_output("a 1\nb 1\n\x1b[2Aa 2\nb 2\n"), "a 2\nb 2\n");
        assert_eq!(plain_output("ab\x08c\td"), "ac      d\n");
    }

    #[test]
    fn titles_links_and_overrides_are_dropped() {
        let output = "\x1b]0;title\x07\x1b]8;;http://a\x1b\\x\x1b]8;;\x1b\\\u{202e}y\x1b[?25l";
        assert_eq!(plain_output(output), "xy\n");
    }

    #[test]
    fn each_way_to_name_a_colour_is_read() {
        for code in [
            "38;5;196",
            "38:5:196",
            "38;2;255;0;0",
            "38:2::255:0:0",
            "38:2:255:0:0",
        ] {
            let screen = Screen::play(&format!("\x1b[{code};1mx\x1b[my"));
            let [(_, styled), (_, reset)] = screen.lines[0][..] else {
                panic!("{code}");
            };
            assert_eq!((styled.foreground, styled.bold), (Some(196), true));
            assert!(reset == TextStyle::default());
        }
    }

    #[test]
    fn any_output_leaves_a_bounded_screen() {
        for piece in [
            "x",
            "\n",
            "\x1b[65535Cx",
            "x\x1b[1K",
            "\x1b[9;9H\x1b[J\x1b[2Jx\x1b[99A",
        ] {
            let screen = Screen::play(&piece.repeat(300_000));
            assert!(screen.lines.len() <= MAX_LINES);
            assert!(screen.lines.iter().map(Vec::len).sum::<usize>() <= MAX_CELLS);
        }
    }
}
