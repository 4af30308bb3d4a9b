//! The controls with which a list is narrowed, and the links that page through it.

use std::collections::BTreeSet;

use maud::{Markup, html};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use shutfast_api::{Error, Time};

use super::show;
use super::user::ConsoleUser;
use crate::query::Query;

const DAY_MS: i64 = 86_400_000;

/// A page's address, from which links to its variants are made.
#[derive(Clone)]
pub(super) struct PageAddress {
    path: &'static str,
    parameters: Vec<(&'static str, String)>,
}

impl PageAddress {
    pub fn new(path: &'static str) -> Self {
        Self {
            path,
            parameters: Vec::new(),
        }
    }

    /// Keeps the query's parameters that have these names.
    pub fn of(path: &'static str, query: &Query, names: &[&'static str]) -> Result<Self, Error> {
        let mut address = Self::new(path);
        for name in names {
            address = address.with(name, query.trimmed(name)?);
        }
        Ok(address)
    }

    /// Sets a parameter, or removes it.
    pub fn with(&self, name: &'static str, value: Option<impl ToString>) -> Self {
        let mut changed = self.clone();
        changed.parameters.retain(|(own, _)| *own != name);
        changed
            .parameters
            .extend(value.map(|value| (name, value.to_string())));
        changed
    }

    pub fn without(&self, name: &'static str) -> Self {
        self.with(name, None::<&str>)
    }

    pub fn between(&self, since: Time, until: Time) -> Self {
        self.with("since", Some(since)).with("until", Some(until))
    }

    pub fn link(&self) -> String {
        let mut link = self.path.to_owned();
        for (index, (name, value)) in self.parameters.iter().enumerate() {
            let separator = if index == 0 { '?' } else { '&' };
            let value = utf8_percent_encode(value, NON_ALPHANUMERIC);
            link += &format!("{separator}{name}={value}");
        }
        link
    }
}

/// A drop-down list of values and their labels, after one that chooses nothing.
pub(super) fn choice(
    label: &str,
    name: &str,
    chosen: Option<&str>,
    options: impl IntoIterator<Item = (String, String)>,
) -> Markup {
    let mut options: Vec<_> = options.into_iter().collect();
    if let Some(chosen) = chosen
        && options.iter().all(|(value, _)| value != chosen)
    {
        options.push((chosen.into(), chosen.into()));
    }
    html! { label { span { (label) } select name=(name) {
        option value="" { "All" }
        @for (value, label) in &options { option value=(value) selected[chosen == Some(value.as_str())] { (label) } }
    } } }
}

/// This is empty for a user who sees only their own tenant.
pub(super) fn tenant_choice(user: &ConsoleUser, chosen: Option<&str>) -> Result<Markup, Error> {
    if user.who.oversees().is_some() {
        return Ok(html! {});
    }
    let tenants: BTreeSet<String> = user.oversight().tenants()?;
    let options = tenants.into_iter().map(|tenant| (tenant.clone(), tenant));
    Ok(choice("Tenant", "tenant", chosen, options))
}

/// The fields hold UTC, which `live.js` changes to the reader's time zone and back.
pub(super) fn time_fields(since: Option<Time>, until: Option<Time>) -> Markup {
    html! { @for (label, name, time) in [("From", "since", since), ("To", "until", until)] {
        @let value = time.map(|time| time.to_string()[.."2026-01-31T14:00".len()].to_owned());
        label { span { (label) span.zone { " (UTC)" } } input type="datetime-local" name=(name) value=[value]; }
    } }
}

/// Links to the usual spans of time. `live.js` changes the two days to the reader's own.
pub(super) fn time_shortcuts(address: &PageAddress) -> Markup {
    let any_time = address.without("since").without("until");
    let today = Time::now().0 / DAY_MS * DAY_MS;
    let day = |ago: i64| {
        let start = today - ago * DAY_MS;
        any_time.between(Time(start), Time(start + DAY_MS)).link()
    };
    html! { .chips.times {
        a href=(any_time.link()) { "Any time" }
        a href=(any_time.with("since", Some("1h")).link()) { "Last hour" }
        a href=(day(0)) data-days-ago="0" { "Today" }
        a href=(day(1)) data-days-ago="1" { "Yesterday" }
        a href=(any_time.with("since", Some("7d")).link()) { "Last 7 days" }
    } }
}

/// `next` is the `before` of the next page, if there is one.
pub(super) fn pager(address: &PageAddress, is_first: bool, next: Option<impl ToString>) -> Markup {
    html! { .pager {
        @if !is_first { a.button href=(address.link()) { "Newest" } }
        @if next.is_some() { a.button rel="next" href=(address.with("before", next).link()) { "Older" } }
    } }
}

pub(super) fn run_count(total: u32) -> String {
    match total {
        1 => "1 run".into(),
        _ => format!("{} runs", show::count(total)),
    }
}
