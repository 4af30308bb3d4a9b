//! Runs, with their output and charts.

use std::collections::BTreeMap;

use axum::extract::Path;
use maud::{Markup, html};
use shutfast_api::{Code, Error, RunResult, Size};
use shutfast_service::Lookup;
use shutfast_store::{RunRecord, Token};

use super::page::{Shown, sentence};
use super::session::Visitor;
use super::show::{self, text};
use crate::App;

const MAX_RUNS: u32 = 200;
const MAX_OUTPUT_BYTES: usize = 256 << 10;
const MAX_RESULTS: usize = 100;

pub(super) async fn list(visitor: Visitor) -> Shown {
    let content = |app: &App, visitor: &Visitor| {
        let runs = app
            .service
            .store()
            .recent_runs(visitor.who.oversees(), None, MAX_RUNS)?;
        let row = |run: &RunRecord| {
            html! {
                td { a href={ "/console/runs/" (run.id) } { code { (run.id) } } }
                td { (ending(run)) }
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
    visitor.page("Runs", content).await
}

pub(super) async fn one(visitor: Visitor, Path(id): Path<String>) -> Shown {
    let content = move |app: &App, visitor: &Visitor| {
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
            .recent_runs(visitor.who.oversees(), Some(&id), 1)?
            .pop()
            .ok_or_else(unknown)?;
        let as_its_tenant = Token {
            tenant: run.tenant.clone(),
            ..visitor.who.clone()
        };
        let body = match app.service.find_run(&as_its_tenant, &id) {
            Ok(Lookup::Waiting(so_far) | Lookup::Running(so_far)) => {
                streams(&so_far.stdout, &so_far.stderr)
            }
            Ok(Lookup::Ended(answer)) => result(&answer.into_result()?),
            Err(refusal) => html! { p.notice.bad { (sentence(&refusal.message)) } },
        };
        Ok(html! { h1 { "Run" } article.card {
            .heading { h2 { code { (run.id) } } (ending(&run)) }
            dl {
                dt { "Tenant" } dd { (text(&run.tenant)) }
                dt { "Source" } dd { (show::optional(run.source.as_deref())) }
                dt { "Sandbox" } dd { (run.sandbox.as_deref().unwrap_or("its own")) }
                dt { "Started" } dd { (show::time(run.started)) }
            }
            (body)
        } })
    };
    visitor.page("Runs", content).await
}

fn ending(run: &RunRecord) -> Markup {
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
        @for forms in result.results.iter().take(MAX_RESULTS) { (rich(forms)) }
        h3 { "What held it" }
        p { (show::isolation(&result.enforcement)) "; " (result.duration_ms) " ms, " (result.usage.cpu_ms) " ms of CPU" }
        details { summary { "Each guarantee" } dl { (show::grants(&result.enforcement)) } (show::guarantees(&result.enforcement)) }
    }
}

/// Only a raster image is shown as itself. HTML and SVG could act, so they are shown as their source.
fn rich(forms: &BTreeMap<String, String>) -> Markup {
    let image = ["image/png", "image/jpeg"]
        .into_iter()
        .find_map(|form| Some((form, forms.get(form)?)));
    let as_source = forms
        .iter()
        .filter(|(form, _)| !["text/plain", "image/png", "image/jpeg"].contains(&form.as_str()));
    html! {
        @if let Some((form, base64)) = image {
            h3 { "Chart" } img alt="A chart that the run drew" src={ "data:" (form) ";base64," (base64) };
        } @else if let Some(plain) = forms.get("text/plain") { (output("Value", plain)) }
        @for (form, source) in as_source { details { summary { "As " (text(form)) } (output("Source", source)) } }
    }
}
