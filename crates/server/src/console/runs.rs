//! Runs, with their output and charts.

use std::collections::BTreeMap;

use axum::extract::Path;
use maud::{Markup, html};
use shutfast_api::{Code, Error, RunResult, Size};
use shutfast_service::Lookup;
use shutfast_store::{RunRecord, Token};

use super::layout::RUNS;
use super::page::{PageResult, sentence};
use super::show;
use super::show::text;
use super::user::ConsoleUser;
use crate::app::App;

const MAX_RUNS: u32 = 200;
const MAX_OUTPUT_BYTES: usize = 256 << 10;
const MAX_RESULTS: usize = 100;

pub(super) async fn list(user: ConsoleUser) -> PageResult {
    let content = |app: &App, user: &ConsoleUser| {
        let runs = app
            .service
            .store()
            .recent_runs(user.who.oversees(), None, MAX_RUNS)?;
        let row = |run: &RunRecord| {
            html! {
                td { a href={ "/console/runs/" (run.id) } { code { (run.id) } } }
                td { (outcome_badge(run)) }
                td { (show::time(run.started)) }
                td.number { @if let Some(ended) = run.ended { (ended.0 - run.started.0) " ms" } }
                td { (text(&run.tenant)) }
                td { (show::optional(run.source.as_deref())) }
            }
        };
        let rows: Vec<_> = runs.iter().map(row).collect();
        let columns = ["Run", "Outcome", "Started", "Took", "Tenant", "Source"];
        Ok(
            html! { h1 { "Latest runs" } (show::table(&columns, &rows, "No run is in progress, and no result is kept.")) },
        )
    };
    user.page(&RUNS, content).await
}

pub(super) async fn detail(user: ConsoleUser, Path(id): Path<String>) -> PageResult {
    let content = move |app: &App, user: &ConsoleUser| {
        let unknown = || {
            Error::new(
                Code::NotFound,
                "there is no such run",
                "its result may have expired",
            )
        };
        let run = app
            .service
            .store()
            .recent_runs(user.who.oversees(), Some(&id), 1)?
            .pop()
            .ok_or_else(unknown)?;
        // An admin may see any tenant's run, but the service looks only within the token's tenant.
        let as_its_tenant = Token {
            tenant: run.tenant.clone(),
            ..user.who.clone()
        };
        let body = match app.service.runs().find(&as_its_tenant, &id) {
            Ok(Lookup::Waiting(so_far) | Lookup::Running(so_far)) => {
                streams(&so_far.stdout, &so_far.stderr)
            }
            Ok(Lookup::Ended(answer)) => result(&answer.into_result()?),
            Err(error) => html! { p.notice.bad { (sentence(&error.message)) } },
        };
        Ok(html! { h1 { "Run" } article.card {
            .heading { h2 { code { (run.id) } } (outcome_badge(&run)) }
            dl {
                dt { "Tenant" } dd { (text(&run.tenant)) }
                dt { "Source" } dd { (show::optional(run.source.as_deref())) }
                dt { "Sandbox" } dd { (run.sandbox.as_deref().unwrap_or("its own")) }
                dt { "Started" } dd { (show::time(run.started)) }
            }
            (body)
        } })
    };
    user.page(&RUNS, content).await
}

fn outcome_badge(run: &RunRecord) -> Markup {
    match (run.outcome.as_deref(), run.exit_code) {
        (None, _) => show::badge("busy", "running"),
        (Some("exited"), Some(code)) => show::badge(
            if code == 0 { "good" } else { "bad" },
            format_args!("exit {code}"),
        ),
        (Some(outcome), _) => show::badge("bad", outcome),
    }
}

fn output(name: &str, whole: &str) -> Markup {
    let start = (whole.len().saturating_sub(MAX_OUTPUT_BYTES)..)
        .find(|at| whole.is_char_boundary(*at))
        .unwrap_or(0);
    html! { @if !whole.is_empty() {
        h3 { (name) @if start > 0 { ", the last " (Size(MAX_OUTPUT_BYTES as u64)) } }
        pre.output { (text(&whole[start..])) }
    } }
}

fn streams(stdout: &str, stderr: &str) -> Markup {
    html! { (output("Output", stdout)) (output("Errors", stderr)) }
}

fn result(result: &RunResult) -> Markup {
    html! {
        @for note in &result.notes { p.notice { (sentence(note)) } }
        @for block in result.skipped.iter().flatten() { p.notice { "Block " (block.index) " was skipped: " (text(&block.reason)) "." } }
        (streams(&result.stdout, &result.stderr))
        @for by_media_type in result.results.iter().take(MAX_RESULTS) { (rich_result(by_media_type)) }
        h3 { "What held it" }
        p { (show::isolation(&result.enforcement)) "; " (result.duration_ms) " ms, " (result.usage.cpu_ms) " ms of CPU" }
        details { summary { "Each guarantee" } dl { (show::grants(&result.enforcement)) } (show::guarantees(&result.enforcement)) }
    }
}

/// Only a raster image is shown as itself. HTML and SVG could act, so they are shown as their source.
fn rich_result(by_media_type: &BTreeMap<String, String>) -> Markup {
    let image = ["image/png", "image/jpeg"]
        .into_iter()
        .find_map(|media_type| Some((media_type, by_media_type.get(media_type)?)));
    let as_source = by_media_type.iter().filter(|(media_type, _)| {
        !["text/plain", "image/png", "image/jpeg"].contains(&media_type.as_str())
    });
    html! {
        @if let Some((media_type, base64)) = image {
            h3 { "Chart" } img alt="A chart that the run drew" src={ "data:" (media_type) ";base64," (base64) };
        } @else if let Some(plain) = by_media_type.get("text/plain") { (output("Value", plain)) }
        @for (media_type, source) in as_source { details { summary { "As " (text(media_type)) } (output("Source", source)) } }
    }
}
