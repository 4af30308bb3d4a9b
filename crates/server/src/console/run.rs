//! One run, with its code, output, charts and approval.

use axum::extract::Path;
use maud::{Markup, html};
use shutfast_api::text::rounded_bytes;
use shutfast_api::{Error, RunResult, Time};
use shutfast_policy::Role;
use shutfast_service::{Lookup, RunDetail};
use shutfast_store::{Approval, KeptCode, RunRecord};

use super::filters::PageAddress;
use super::layout::RUNS;
use super::output::{OutputView, rich_result, stream};
use super::page::{PageResult, sentence};
use super::show::text;
use super::user::ConsoleUser;
use super::{decision, holds, show, usage};
use crate::app::App;
use crate::query::Query;

const MAX_RESULTS: usize = 100;

pub(super) async fn detail(user: ConsoleUser, Path(id): Path<String>, query: Query) -> PageResult {
    let view = if query.is_set("raw")? {
        OutputView::Raw
    } else {
        OutputView::Terminal
    };
    let content = move |app: &App, user: &ConsoleUser| {
        let RunDetail {
            record,
            code,
            approval,
            state,
        } = user.oversight().run(&id)?;
        let is_open = record.ended.is_none();
        let is_waiting = matches!(state, Ok(Lookup::Waiting(_)));
        let body = match state {
            Ok(Lookup::Waiting(_)) => html! {},
            Ok(Lookup::Running(so_far)) => html! {
                (output_card(&so_far.stdout, &so_far.stderr, html! {}, view))
                @if let Some(usage) = user.oversight().usage_of_run(&id) {
                    h2 { "Its sandbox now" } (usage::tiles(&usage, None)) (usage::processes(&usage))
                }
            },
            Ok(Lookup::Ended(answer)) => result(&answer.into_result()?, view),
            Err(error) => html! { p.notice.bad { (sentence(&error.message)) } },
        };
        Ok(html! { #live data-refresh=[is_open.then_some(2000)] {
            .title {
                h1 { "Run " code { (text(&record.id)) } }
                @if is_waiting { (show::badge("busy", "waiting for approval")) } @else { (show::outcome(&record)) }
                @if is_open && user.may_act() {
                    .actions { a.button.danger href={ "/console/runs/" (record.id) "/cancel" } { "Cancel…" } }
                }
            }
            article.card { dl.columns { (facts(&record, approval.as_ref(), user)?) } }
            @if !is_waiting { (code_card(code.as_ref(), app.service.server_settings().keep_code)) }
            (body)
        } })
    };
    user.page(&RUNS, content).await
}

fn facts(
    run: &RunRecord,
    approval: Option<&Approval>,
    user: &ConsoleUser,
) -> Result<Markup, Error> {
    let since = approval.map_or(run.started, |approval| approval.created_at);
    let audit = PageAddress::new("/console/audit")
        .with("text", Some(&run.id))
        .with("since", Some(Time(since.0.saturating_sub(60_000))));
    Ok(html! {
        dt { "Tenant" } dd { (text(&run.tenant)) }
        dt { "Source" } dd { (show::optional(run.source.as_deref())) }
        dt { "Started" } dd { (show::time(run.started)) }
        dt { "Took" } dd {
            (show::duration(run.ended.unwrap_or_else(Time::now).0.saturating_sub(run.started.0)))
            @if run.ended.is_none() { " so far" }
        }
        dt { "Sandbox" } dd { @if let Some(id) = &run.sandbox { (show::link_to("sandboxes", id)) } @else { "a fresh one" } }
        dt { "Profile" } dd { (show::optional(run.profile.as_deref())) }
        @if let Some(token) = &run.token { dt { "Token" } dd { code { (text(token)) } } }
        @if user.who.has_role(Role::Audit) { dt { "Audit log" } dd { a href=(audit.link()) { "This run’s entries" } } }
        @if let Some(approval) = approval {
            dt.whole { "Approval" }
            dd.whole #approval {
                (decision::summary(approval, user)?)
                br; span.quiet { "Why it was asked: " (show::prose(&approval.question.reason)) ". " }
                @if user.who.may_read(Role::Approve) { a href={ "/console/approvals/" (approval.id) } { "See the request" } }
            }
        }
    })
}

fn code_card(code: Option<&KeptCode>, keeps_code: bool) -> Markup {
    html! { section.card #code {
        .heading { h2 { "Code" } @if let Some(code) = code { span.quiet { (text(&code.kind)) } } }
        @if let Some(code) = code {
            (show::code(&code.text.replace("\r\n", "\n"), show::readable))
            @if let Some(arguments) = &code.arguments { h3 { "Arguments" } (show::code(arguments, show::readable)) }
            @if code.truncated { p.notice { "It was too long to keep whole, so this is only its start." } }
        } @else if keeps_code { p.quiet { "This run’s code was not kept." } }
        @else { p.quiet { "This server keeps no code, because " code { "server.keep_code" } " is off." } }
    } }
}

fn output_card(stdout: &str, stderr: &str, displayed: Markup, view: OutputView) -> Markup {
    let has_streams = !stdout.is_empty() || !stderr.is_empty();
    html! { section.card #output {
        .heading {
            h2 { "Output" }
            @if view == OutputView::Raw { a href="?raw=false" { "Show as a terminal" } }
            @else if has_streams { a href="?raw=true" { "Show every character" } }
        }
        (stream("Standard output", stdout, view)) (stream("Standard error", stderr, view)) (displayed)
        @if !has_streams && displayed.0.is_empty() { p.quiet { "Nothing was printed." } }
    } }
}

fn result(result: &RunResult, view: OutputView) -> Markup {
    let displayed = html! {
        @for by_media_type in result.results.iter().take(MAX_RESULTS) { (rich_result(by_media_type, view)) }
        @if result.results.len() > MAX_RESULTS {
            p.notice { (result.results.len() - MAX_RESULTS) " more values are in the result that the API gives." }
        }
    };
    let enforcement = &result.enforcement;
    html! {
        @for note in &result.notes { p.notice { (sentence(note)) } }
        @for block in result.skipped.iter().flatten() { p.notice { "Block " (block.index) " was skipped: " (text(&block.reason)) "." } }
        (output_card(&result.stdout, &result.stderr, displayed, view))
        section.card #held {
            .heading { h2 { "What held it" } span { (holds::isolation(enforcement)) } }
            dl {
                dt { "Used" } dd {
                    (show::duration(result.usage.cpu_ms as i64)) " of CPU, and at most "
                    (rounded_bytes(result.usage.peak_memory_bytes)) " of memory"
                }
                (holds::terms(None, enforcement))
                @for blocked in &result.blocked_hosts {
                    dt { "Blocked" } dd { code { (text(&blocked.host)) ":" (blocked.port) } " " (show::prose(&blocked.reason)) }
                }
            }
            details { summary { "Each guarantee" } (holds::guarantees(enforcement)) }
        }
    }
}
