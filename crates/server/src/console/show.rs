//! Values as HTML. Untrusted text must go through [`text`], [`readable`] or [`code`].

use maud::{Markup, html};
use shutfast_api::Time;
use shutfast_api::text::{is_hidden, visible};
use shutfast_store::RunRecord;

/// Past this, an element for each line or mark would stall a browser.
const MAX_MARKED_BYTES: usize = 64 << 10;
const SHORT_ID_CHARS: usize = 12;

/// Shows untrusted text. Each control, bidirectional or zero-width character is spelt out in a mark
/// that text cannot imitate.
pub(super) fn text(raw: &str) -> Markup {
    marked(raw, is_hidden)
}

/// As [`text`], for what no one is asked to approve. It leaves unmarked the joiners, selectors, direction
/// marks and spaces that emoji and many scripts are written with.
pub(super) fn readable(raw: &str) -> Markup {
    let is_marked = |c| {
        is_hidden(c)
            && !matches!(
                c,
                '\u{a0}' | '\u{200c}'..='\u{200f}' | '\u{3000}' | '\u{fe0e}' | '\u{fe0f}'
            )
    };
    html! { bdi dir="ltr" { (marked(raw, is_marked)) } }
}

fn marked(raw: &str, is_marked: fn(char) -> bool) -> Markup {
    html! { @for piece in raw.split_inclusive(is_marked) {
        @let hidden = piece.chars().next_back().filter(|last| is_marked(*last));
        (piece[..piece.len() - hidden.map_or(0, char::len_utf8)])
        @if let Some(hidden) = hidden { mark { (format!("U+{:04X}", u32::from(hidden))) } }
    } }
}

/// Shows one of shutfast's own messages, in which backticks mark code.
pub(super) fn prose(message: &str) -> Markup {
    html! { @for (index, piece) in message.split('`').enumerate() {
        @if index % 2 == 1 { code { (text(piece)) } } @else { (text(piece)) }
    } }
}

/// Shows untrusted code with its lines numbered and wrapped, so that nothing can lie out of sight.
pub(super) fn code(raw: &str, show_line: fn(&str) -> Markup) -> Markup {
    let lines = raw.strip_suffix('\n').unwrap_or(raw).split('\n');
    if raw.len() > MAX_MARKED_BYTES {
        return html! { pre { (visible(raw)) } };
    }
    html! { pre.code { @for line in lines { span { (show_line(line)) "\n" } } } }
}

/// `live.js` changes this to the reader's time zone.
pub(super) fn time(moment: Time) -> Markup {
    html! { time datetime=(moment) { (moment) } }
}

pub(super) fn optional(value: Option<&str>) -> Markup {
    value.map_or(html! { span.quiet { "–" } }, text)
}

pub(super) fn badge(tone: &str, label: impl std::fmt::Display) -> Markup {
    html! { span.badge.(tone) { (label.to_string().replace('_', " ")) } }
}

pub(super) fn outcome(run: &RunRecord) -> Markup {
    match (run.outcome.as_deref(), run.exit_code) {
        (None, _) if run.queued => badge("warn", "queued"),
        (None, _) => badge("busy", "running"),
        (Some("exited"), Some(0)) => badge("good", "exit 0"),
        (Some("exited"), Some(code)) => badge("bad", format_args!("exit {code}")),
        (Some(outcome @ ("cancelled" | "denied")), _) => badge("plain", outcome),
        (Some(outcome @ ("timeout" | "out_of_memory" | "out_of_disk")), _) => {
            badge("warn", outcome)
        }
        (Some(outcome), _) => badge("bad", outcome),
    }
}

/// A whole number, with its thousands set apart.
pub(super) fn count(number: impl ToString) -> String {
    let mut digits = number.to_string();
    for place in (1..digits.len()).rev().skip(2).step_by(3) {
        digits.insert(place, ',');
    }
    digits
}

pub(super) fn duration(ms: i64) -> String {
    let (amount, unit) = match ms {
        ..1000 => return format!("{ms} ms"),
        1000..60_000 => (ms as f64 / 1e3, "s"),
        60_000..3_600_000 => (ms as f64 / 60e3, "min"),
        _ => (ms as f64 / 3600e3, "h"),
    };
    format!("{} {unit}", (amount * 10.0).round() / 10.0)
}

/// A link to the page of a run, a sandbox or an approval.
pub(super) fn link_to(section: &str, id: &str) -> Markup {
    html! { a href={ "/console/" (section) "/" (id) } { code { (text(id)) } } }
}

pub(super) fn short_link_to(section: &str, id: &str) -> Markup {
    html! { a href={ "/console/" (section) "/" (id) } { (short_id(id)) } }
}

/// The start of an id, which is enough to tell it from those around it.
pub(super) fn short_id(id: &str) -> Markup {
    let start: String = id.chars().take(SHORT_ID_CHARS).collect();
    html! { code.id title=(id) { (text(&start)) } }
}

pub(super) fn table(class: &str, columns: &[&str], rows: &[Markup], when_empty: &str) -> Markup {
    html! { @if rows.is_empty() { p.empty { (when_empty) } } @else { .card.scroll { table.(class) {
        thead { tr { @for column in columns { th { (column) } } } }
        tbody { @for row in rows { tr { (row) } } }
    } } } }
}
