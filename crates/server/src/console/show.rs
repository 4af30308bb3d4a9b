//! Values as HTML. Untrusted text must go through [`text`] or [`code`].

use maud::{Markup, html};
use shutfast_api::text::{is_hidden, visible};
use shutfast_api::{Enforcement, Isolation, Time};

/// Past this, an element for each line or mark would stall a browser.
const MAX_MARKED_BYTES: usize = 64 << 10;

/// Shows untrusted text. Each control, bidirectional or zero-width character is spelt out in a mark
/// that text cannot imitate.
pub(super) fn text(raw: &str) -> Markup {
    html! { @for piece in raw.split_inclusive(is_hidden) {
        @let hidden = piece.chars().next_back().filter(|last| is_hidden(*last));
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
pub(super) fn code(raw: &str) -> Markup {
    let lines = raw.strip_suffix('\n').unwrap_or(raw).split('\n');
    if raw.len() > MAX_MARKED_BYTES {
        return html! { pre { (visible(raw)) } };
    }
    html! { pre.code { @for line in lines { span { (text(line)) "\n" } } } }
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

pub(super) fn isolation(enforcement: &Enforcement) -> Markup {
    let tone = if enforcement.isolation == Isolation::Full {
        "good"
    } else {
        "bad"
    };
    html! { (badge(tone, format_args!("isolation {}", enforcement.isolation))) " " (enforcement.backend) " back end" }
}

/// Shows the granted host paths, as rows of a `dl`.
pub(super) fn grants(enforcement: &Enforcement) -> Markup {
    html! { @for (label, paths) in [("Host writes", &enforcement.grants.write), ("Host reads", &enforcement.grants.read)] {
        @if !paths.is_empty() { dt { (label) } dd { @for path in paths { code { (text(path)) } " " } } }
    } }
}

pub(super) fn guarantees(enforcement: &Enforcement) -> Markup {
    html! {
        table { thead { tr { th { "Guarantee" } th { "Strength" } th { "Held by" } } }
            tbody { @for (guarantee, held) in &enforcement.guarantees { tr {
                td { (guarantee) }
                td {
                    @if held.enforced { (badge("good", held.strength)) }
                    @else if enforcement.waived.contains(guarantee) || enforcement.isolation == Isolation::None {
                        (badge("bad", "not held"))
                    } @else { (badge("plain", "no limit set")) }
                }
                td { (text(&held.by.join(", "))) }
            } } }
        }
        @for caveat in &enforcement.caveats { p.quiet { "Caveat: " (text(caveat)) "." } }
    }
}

pub(super) fn table(columns: &[&str], rows: &[Markup], when_empty: &str) -> Markup {
    html! { @if rows.is_empty() { p.empty { (when_empty) } } @else { .card.scroll { table {
        thead { tr { @for column in columns { th { (column) } } } }
        tbody { @for row in rows { tr { (row) } } }
    } } } }
}
