//! The first page: load, outcomes and latency.

use maud::{Markup, html};
use shutfast_store::{OUTCOME_GROUPS, OutcomeFilter, RunInterval};

use super::charts::{RunCharts, group_label};
use super::filters::{PageAddress, tenant_choice};
use super::layout::OVERVIEW;
use super::page::PageResult;
use super::show;
use super::user::ConsoleUser;
use crate::app::App;
use crate::query::Query;
use crate::searches::StatisticsRange;

pub(super) async fn show(user: ConsoleUser, query: Query) -> PageResult {
    let tenant = query.tenant()?;
    let range = query.range()?;
    let content = move |_: &App, user: &ConsoleUser| {
        let tenant = tenant.as_deref();
        let (interval_ms, count) = range.intervals();
        let statistics = user.oversight().statistics(tenant, interval_ms, count)?;
        let total = &statistics.total;
        let now = user.oversight().counts(tenant);
        let page = |path| PageAddress::new(path).with("tenant", tenant);
        let runs_page = page("/console/runs");
        let in_range = runs_page.with("since", Some(total.since));
        let with_outcome = |runs: &PageAddress, outcome| runs.with("outcome", Some(outcome)).link();
        let charts = RunCharts {
            intervals: &statistics.intervals,
            runs_page: &runs_page,
        };
        let waiting = user.pending_approvals()?.map(|pending| {
            let is_shown = |owner: &str| tenant.is_none_or(|tenant| tenant == owner);
            pending.iter().filter(|each| is_shown(&each.tenant)).count()
        });
        let or_dash = |ms: Option<i64>| ms.map_or("–".into(), show::duration);
        Ok(html! {
            .title {
                h1 { "Overview" }
                form.filter.instant {
                    (tenant_choice(user, tenant)?)
                    input type="hidden" name="range" value=(range);
                    noscript { button { "Show" } }
                }
                .chips { @for each in StatisticsRange::ALL {
                    a href=(page("/console/overview").with("range", Some(each)).link())
                        aria-current=[(*each == range).then_some("true")] { (range_label(*each)) }
                } }
            }
            #live data-refresh="10000" {
                .tiles {
                    (tile("In progress", &show::count(now.runs), "runs now", &with_outcome(&runs_page, OutcomeFilter::Running)))
                    (tile("Sandboxes", &show::count(now.sandboxes), &format!("{} running", show::count(now.running_sandboxes)), &page("/console/sandboxes").link()))
                    @if let Some(waiting) = waiting {
                        (tile("Approvals", &show::count(waiting), if waiting == 0 { "Nothing is waiting" } else { "waiting for a person" }, "/console/approvals"))
                    }
                    (tile("Runs", &show::count(total.runs), &success_rate(total), &in_range.link()))
                    (tile("Median time", &or_dash(total.median_ms), &total.p95_ms.map_or("no results yet".into(), |p95| format!("95% within {}", show::duration(p95))), &in_range.link()))
                }
                section.card #outcomes {
                    .heading { h2 { "Outcomes" } span.quiet { "Runs started in each " (show::duration(interval_ms)) } }
                    (charts.outcomes())
                    .legend { @for group in OUTCOME_GROUPS {
                        a href=(with_outcome(&in_range, group)) {
                            span.swatch.(group.name()) {} (group_label(group)) " " strong { (show::count(total.outcomes[&group])) }
                        }
                    } }
                }
                .pair {
                    section.card #load {
                        .heading { h2 { "Load" } span.quiet { "Most runs in progress at once" } }
                        (charts.load())
                        .legend { span { span.swatch.load {} "peak " strong { (show::count(total.peak_in_progress)) } } }
                    }
                    section.card #latency {
                        .heading { h2 { "Latency" } span.quiet { "From a run’s start to its result" } }
                        (charts.latency())
                        .legend {
                            span { span.swatch.median {} "median " strong { (or_dash(total.median_ms)) } }
                            span { span.swatch.p95 {} "95th percentile " strong { (or_dash(total.p95_ms)) } }
                        }
                    }
                }
                p.quiet { "The charts count the runs that are still kept. Click one to see the runs of that moment." }
            }
        })
    };
    user.page(&OVERVIEW, content).await
}

fn range_label(range: StatisticsRange) -> &'static str {
    match range {
        StatisticsRange::Hour => "Last hour",
        StatisticsRange::Day => "24 hours",
        StatisticsRange::Week => "7 days",
    }
}

fn success_rate(total: &RunInterval) -> String {
    let ended = u64::from(total.runs - total.outcomes[&OutcomeFilter::Running]);
    let succeeded = u64::from(total.outcomes[&OutcomeFilter::Succeeded]);
    // It is rounded down, so that only a time with no failure reads 100%.
    match (succeeded * 100).checked_div(ended) {
        Some(percent) => format!("{percent}% succeeded"),
        None => "none has ended".into(),
    }
}

fn tile(label: &str, figure: &str, detail: &str, link: &str) -> Markup {
    html! { a.tile href=(link) { span { (label) } strong { (figure) } span { (detail) } } }
}
