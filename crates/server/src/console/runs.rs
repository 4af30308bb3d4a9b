//! The list of runs.

use maud::{Markup, html};
use shutfast_api::Time;
use shutfast_store::{OutcomeFilter, RunRecord};

use super::charts::group_label;
use super::filters::{self, PageAddress};
use super::layout::RUNS;
use super::page::PageResult;
use super::show;
use super::show::text;
use super::user::ConsoleUser;
use crate::app::App;
use crate::query::Query;

const PAGE_SIZE: u32 = 50;
const FILTERS: [&str; 5] = ["tenant", "sandbox", "outcome", "since", "until"];
const COLUMNS: [&str; 6] = ["Started", "Outcome", "Code", "Tenant", "Source", "Took"];

pub(super) async fn list(user: ConsoleUser, query: Query) -> PageResult {
    let filter = query.run_filter()?;
    let address = PageAddress::of("/console/runs", &query, &FILTERS)?;
    let content = move |app: &App, user: &ConsoleUser| {
        let page = user.oversight().runs(filter.clone(), PAGE_SIZE)?;
        let rows: Vec<_> = page.runs.iter().map(row).collect();
        let outcomes = OutcomeFilter::ALL
            .iter()
            .filter(|each| !matches!(each, OutcomeFilter::Exited | OutcomeFilter::Signaled))
            .map(|each| (each.to_string(), group_label(*each)));
        let settings = app.service.server_settings();
        Ok(html! {
            .title { h1 { "Runs" } (filters::time_shortcuts(&address)) }
            form.filter {
                (filters::tenant_choice(user, filter.tenant.as_deref())?)
                (filters::choice("Outcome", "outcome", filter.outcome.map(OutcomeFilter::name), outcomes))
                (filters::time_fields(filter.since, filter.until))
                @if let Some(sandbox) = &filter.sandbox { label { span { "Sandbox" } input name="sandbox" value=(sandbox); } }
                button.primary { "Filter" }
            }
            p.quiet #total { (filters::run_count(page.total)) }
            (show::table("runs", &COLUMNS, &rows, "No run matches."))
            (filters::pager(&address, filter.before.is_none(), page.next))
            p.quiet {
                "A run is kept for " (settings.result_retention) ", or until its tenant’s newer runs take "
                (settings.result_storage) "."
            }
        })
    };
    user.page(&RUNS, content).await
}

fn row(run: &RunRecord) -> Markup {
    html! {
        td.when { a href={ "/console/runs/" (run.id) } { (show::time(run.started)) } }
        td { (show::outcome(run)) }
        td.preview { a href={ "/console/runs/" (run.id) } title=(run.id) { code {
            @match run.preview.as_deref() {
                None | Some("") => (run.id),
                Some(preview) => (show::readable(preview)),
            }
        } } }
        td { (text(&run.tenant)) }
        td.source { (show::optional(run.source.as_deref())) }
        td.number { (show::duration(run.ended.unwrap_or_else(Time::now).0.saturating_sub(run.started.0))) }
    }
}
