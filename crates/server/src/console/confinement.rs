//! What confines this server's code: each profile, as it was last verified.

use maud::{Markup, html};
use shutfast_policy::{GateSettings, Verdict};

use super::holds;
use super::layout::CONFINEMENT;
use super::page::PageResult;
use super::show::text;
use super::user::ConsoleUser;
use crate::app::App;

pub(super) async fn show(user: ConsoleUser) -> PageResult {
    let content = |app: &App, user: &ConsoleUser| {
        Ok(html! {
            h1 { "What confines this server" }
            p.quiet { "Read back from a trial of each profile. Every sandbox is proved again before it gets code." }
            @for (name, verified) in app.service.profiles().list(&user.who) { article.card {
                .heading { h2 { "Profile " code { (text(&name)) } } span { (holds::isolation(&verified.enforcement)) } }
                dl { (holds::terms(Some(&verified.limits), &verified.enforcement)) (gate(&verified.gate)) }
                (holds::guarantees(&verified.enforcement))
                details { summary { "In a persistent sandbox" } (holds::guarantees(&verified.sandbox_enforcement)) }
            } }
        })
    };
    user.page(&CONFINEMENT, content).await
}

fn gate(gate: &GateSettings) -> Markup {
    fn names<T: ToString>(given: &Option<Vec<T>>) -> Option<Vec<String>> {
        given
            .as_ref()
            .map(|given| given.iter().map(T::to_string).collect())
    }
    let lists = [
        ("Sources", gate.sources.clone()),
        ("Languages", names(&gate.languages)),
        ("Presets", names(&gate.presets)),
        ("Denies", gate.deny.clone()),
        ("Asks about", gate.ask.clone()),
        ("Allows", gate.allow.clone()),
    ];
    html! {
        @for (label, items) in lists { @if let Some(items) = items {
            dt { (label) } dd { @if items.is_empty() { "none" } @for item in items { code { (text(&item)) } " " } }
        } }
        @if gate.shell == Some(false) { dt { "Shells" } dd { "denied" } }
        dt { "Gate default" } dd { (gate.default.unwrap_or(Verdict::Allow)) }
    }
}
