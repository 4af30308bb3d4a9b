//! What confines this server's code: each profile, as it was last proved.

use maud::{Markup, html};
use shutfast_policy::{GateSettings, Verdict};

use super::page::Shown;
use super::session::Visitor;
use super::show::{self, text};
use crate::App;

pub(super) async fn show(visitor: Visitor) -> Shown {
    let content = |app: &App, visitor: &Visitor| {
        Ok(html! {
            h1 { "What confines this server" }
            p.quiet { "Read back from a trial of each profile. Every sandbox is proved again before it gets code." }
            @for (name, proved) in app.service.profiles(&visitor.who) { article.card {
                .heading { h2 { "Profile " code { (text(&name)) } } span { (show::isolation(&proved.enforcement)) } }
                dl { dt { "Limits" } dd { (proved.limits) } (show::grants(&proved.enforcement)) (gate(&proved.gate)) }
                (show::guarantees(&proved.enforcement))
                details { summary { "In a lasting sandbox" } (show::guarantees(&proved.sandbox_enforcement)) }
            } }
        })
    };
    visitor.page("Confinement", content).await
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
