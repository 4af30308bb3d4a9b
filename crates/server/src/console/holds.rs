//! What holds a sandbox and what it can reach, from a report of what was verified.

use maud::{Markup, html};
use shutfast_api::{Enforcement, Guarantee, Isolation};
use shutfast_policy::Limits;

use super::show::{badge, text};

/// The rest of a longer list is folded away.
const MAX_UNFOLDED: usize = 20;

pub(super) fn isolation(enforcement: &Enforcement) -> Markup {
    let tone = if enforcement.isolation == Isolation::Full {
        "good"
    } else {
        "bad"
    };
    html! { (badge(tone, format_args!("isolation {}", enforcement.isolation))) " " (enforcement.backend) " back end" }
}

pub(super) fn waived(enforcement: &Enforcement) -> String {
    let names: Vec<_> = enforcement.waived.iter().map(|each| each.name()).collect();
    names.join(", ")
}

/// The limits, waivers, hosts and host paths, as rows of a `dl`.
pub(super) fn terms(limits: Option<&Limits>, enforcement: &Enforcement) -> Markup {
    let grants = &enforcement.grants;
    let paths = [
        ("Host writes", &grants.write),
        ("Host reads", &grants.read),
        ("Hidden", &grants.hidden),
    ];
    html! {
        @if let Some(limits) = limits { dt { "Limits" } dd.limits { (limits.as_held_by(enforcement)) } }
        @if !enforcement.waived.is_empty() { dt { "Waived" } dd { strong.warning { (waived(enforcement)) } } }
        dt { "Network" }
        dd.network {
            @if !enforcement.holds(Guarantee::Network) { strong.warning { "any host: the network is not restricted" } }
            @else if grants.hosts.is_empty() { "off" }
            @else { "only " (names(&grants.hosts)) }
        }
        @if !enforcement.holds(Guarantee::Filesystem) {
            dt { "Host files" } dd { strong.warning { "not restricted" } }
        }
        @for (label, paths) in paths { @if !paths.is_empty() { dt { (label) } dd { (names(paths)) } } }
    }
}

fn names(all: &[String]) -> Markup {
    let (first, rest) = all.split_at(all.len().min(MAX_UNFOLDED));
    let list = |names: &[String]| html! { @for name in names { code { (text(name)) } " " } };
    html! { (list(first)) @if !rest.is_empty() { details { summary { "and " (rest.len()) " more" } (list(rest)) } } }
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
