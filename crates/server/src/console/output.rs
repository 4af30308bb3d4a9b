//! A run's output as HTML. Colours are classes, because the pages' policy forbids inline styles.

use std::collections::BTreeMap;

use maud::{Markup, html};
use shutfast_api::text::visible;

use super::screen::{Screen, TextStyle, end_of};
use super::show::text;

const MAX_RAW_BYTES: usize = 256 << 10;
/// Past this many changes of style in one stream, the rest has none, so that a browser stays quick.
const MAX_STYLED_SPANS: usize = 20_000;
const BASIC_COLOURS: [u32; 16] = [
    0x3b4048, 0xff7b72, 0x56d364, 0xe3b341, 0x6cb6ff, 0xd2a8ff, 0x56d4dd, 0xd0d7de, 0x8b949e,
    0xffa198, 0x7ee787, 0xf8e3a1, 0xa5d6ff, 0xe2c5ff, 0xb3f0ff, 0xffffff,
];

#[derive(Clone, Copy, PartialEq)]
pub(super) enum OutputView {
    Terminal,
    /// Nothing is erased or overwritten, and control characters are spelt out.
    Raw,
}

/// The style sheet's rules for the 256 colours.
pub(super) fn palette() -> String {
    let level = |step: u32| if step == 0 { 0 } else { 55 + 40 * step };
    let rule = |index: u32| {
        let rgb = match index {
            ..16 => BASIC_COLOURS[index as usize],
            16..232 => {
                let cube = index - 16;
                (level(cube / 36) << 16) | (level(cube / 6 % 6) << 8) | level(cube % 6)
            }
            _ => (8 + 10 * (index - 232)) * 0x010101,
        };
        format!(".f{index} {{ color: #{rgb:06x}; }} .b{index} {{ background: #{rgb:06x}; }}\n")
    };
    (0..256).map(rule).collect()
}

fn classes(style: TextStyle) -> String {
    let mut foreground = style.foreground;
    let mut background = style.background;
    if style.inverse {
        foreground = style.background.or(Some(16));
        background = style.foreground.or(Some(7));
    }
    let mut classes = Vec::new();
    classes.extend(foreground.map(|colour| format!("f{colour}")));
    classes.extend(background.map(|colour| format!("b{colour}")));
    for (is_set, class) in [
        (style.bold, "bold"),
        (style.dim, "dim"),
        (style.italic, "italic"),
        (style.underlined, "underlined"),
    ] {
        if is_set {
            classes.push(class.into());
        }
    }
    classes.join(" ")
}

fn styled(screen: &Screen) -> Markup {
    let mut pieces = vec![(TextStyle::default(), String::new())];
    for line in &screen.lines {
        for &(c, style) in line.iter().chain(&[('\n', TextStyle::default())]) {
            let is_full = pieces.len() > MAX_STYLED_SPANS;
            let style = if is_full { TextStyle::default() } else { style };
            match pieces.last_mut() {
                Some((last, piece)) if *last == style => piece.push(c),
                _ => pieces.push((style, c.into())),
            }
        }
    }
    html! { @for (style, piece) in &pieces {
        @if *style == TextStyle::default() { (piece) } @else { span class=(classes(*style)) { (piece) } }
    } }
}

pub(super) fn stream(name: &str, output: &str, view: OutputView) -> Markup {
    if output.is_empty() {
        return html! {};
    }
    let (content, is_cut) = match view {
        OutputView::Terminal => {
            let screen = Screen::play(output);
            (styled(&screen), screen.is_cut)
        }
        OutputView::Raw => {
            let end = end_of(output, MAX_RAW_BYTES);
            (html! { (visible(end)) }, end.len() < output.len())
        }
    };
    html! {
        h3 { (name) @if is_cut { ", without its start" } }
        .terminal { pre.output { (content) } }
    }
}

/// Only a raster image is shown as itself. HTML and SVG could act, so they are shown as their source.
pub(super) fn rich_result(by_media_type: &BTreeMap<String, String>, view: OutputView) -> Markup {
    let image = ["image/png", "image/jpeg"]
        .into_iter()
        .find_map(|media_type| Some((media_type, by_media_type.get(media_type)?)));
    let as_source = by_media_type.iter().filter(|(media_type, _)| {
        !["text/plain", "image/png", "image/jpeg"].contains(&media_type.as_str())
    });
    html! {
        @if let Some((media_type, base64)) = image {
            h3 { "Chart" } img alt="A chart that the run drew" src={ "data:" (media_type) ";base64," (base64) };
        } @else if let Some(plain) = by_media_type.get("text/plain") { (stream("Value", plain, view)) }
        @for (media_type, source) in as_source {
            details { summary { "As " (text(media_type)) } (stream("Source", source, OutputView::Raw)) }
        }
    }
}
