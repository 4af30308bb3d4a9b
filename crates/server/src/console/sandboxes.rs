//! Persistent sandboxes and runs in fresh ones, with what they are using now.

use axum::extract::Path;
use maud::{Markup, html};
use shutfast_api::{Enforcement, Time};
use shutfast_policy::Limits;
use shutfast_service::{SandboxInfo, WatchedRun, WatchedSandbox};

use super::filters::{PageAddress, tenant_choice};
use super::layout::SANDBOXES;
use super::page::PageResult;
use super::show::text;
use super::user::ConsoleUser;
use super::{holds, show, usage};
use crate::app::App;
use crate::query::Query;

const MAX_ROWS: usize = 200;
const REFRESH_MS: u32 = 2000;

pub(super) async fn list(user: ConsoleUser, query: Query) -> PageResult {
    let tenant = query.tenant()?;
    let content = move |_: &App, user: &ConsoleUser| {
        let activity = user.oversight().activity(tenant.as_deref());
        let sandboxes = activity.sandboxes.iter().take(MAX_ROWS);
        let sandboxes: Vec<_> = sandboxes.map(|each| sandbox_row(each, user)).collect();
        let runs = activity.fresh_runs.iter().take(MAX_ROWS);
        let runs: Vec<_> = runs.map(|each| run_row(each, user)).collect();
        let columns = |first| [first, "Status", "CPU", "Memory", "Disk", "Processes", ""];
        let more = |total: usize| html! { @if total > MAX_ROWS { p.quiet { "These are the " (MAX_ROWS) " busiest of " (show::count(total)) "." } } };
        Ok(html! {
            .title {
                h1 { "Sandboxes" }
                form.filter.instant { (tenant_choice(user, tenant.as_deref())?) noscript { button { "Show" } } }
            }
            #live data-refresh=(REFRESH_MS) {
                (show::table("sandboxes", &columns("Persistent sandbox"), &sandboxes, "There is no persistent sandbox."))
                (more(activity.sandboxes.len()))
                h2 { "Runs in fresh sandboxes" }
                (show::table("fresh", &columns("Run"), &runs, "None is in progress."))
                (more(activity.fresh_runs.len()))
            }
        })
    };
    user.page(&SANDBOXES, content).await
}

pub(super) async fn detail(user: ConsoleUser, Path(id): Path<String>) -> PageResult {
    let content = move |_: &App, user: &ConsoleUser| {
        let sandbox = user.oversight().sandbox(&id)?;
        let info = &sandbox.info;
        let history = PageAddress::new("/console/runs").with("sandbox", Some(&info.id));
        let runs: Vec<_> = sandbox
            .runs
            .iter()
            .map(|run| {
                html! {
                    td { (show::link_to("runs", &run.id)) }
                    td { @if info.processes_kept.is_some() { (show::badge("warn", "paused")) } @else { (run_status(run.started_at, run.queued == Some(true))) } }
                    td.actions { (cancel_button(&run.id, user)) }
                }
            })
            .collect();
        Ok(html! { #live data-refresh=(REFRESH_MS) {
            .title { h1 { "Sandbox " code { (info.id) } } (status(&sandbox)) .actions { (buttons(info, user)) } }
            @if let Some(usage) = &sandbox.usage { (usage::tiles(usage, held(info))) (usage::processes(usage)) }
            @else if info.processes_kept.is_some() { p.notice { "It has no processes. Its files are kept until it is resumed or expires." } }
            @else if info.enforcement.is_none() { p.notice { "It has no processes. Its files are kept, and its next use starts it again." } }
            .title { h2 { "Runs in progress" } .actions { a href=(history.link()) { "All of its runs" } } }
            (show::table("fresh", &["Run", "Status", ""], &runs, "None is in progress."))
            article.card { dl {
                dt { "Tenant" } dd { (text(&sandbox.tenant)) }
                dt { "Profile" } dd { (text(&info.profile)) }
                dt { "Created" } dd { (show::time(info.created_at)) }
                dt { "Last used" } dd { (show::time(info.used_at)) }
                dt { "Expires" } dd { (show::time(info.expires_at)) }
                @if let Some(enforcement) = &info.enforcement {
                    dt { "Held by" } dd { (holds::isolation(enforcement)) }
                    (holds::terms(info.limits.as_ref(), enforcement))
                }
            } }
        } })
    };
    user.page(&SANDBOXES, content).await
}

fn held(info: &SandboxInfo) -> Option<(&Limits, &Enforcement)> {
    info.limits.as_ref().zip(info.enforcement.as_ref())
}

fn status(sandbox: &WatchedSandbox) -> Markup {
    match sandbox.info.processes_kept {
        Some(true) => return show::badge("warn", "paused"),
        Some(false) => return show::badge("plain", "paused, files only"),
        None => {}
    }
    match (sandbox.info.enforcement.is_some(), sandbox.runs.len()) {
        (false, _) => show::badge("plain", sandbox.info.status),
        (true, 0) => show::badge("good", sandbox.info.status),
        (true, 1) => show::badge("busy", "1 run"),
        (true, runs) => show::badge("busy", format_args!("{runs} runs")),
    }
}

fn run_status(since: Time, is_queued: bool) -> Markup {
    let elapsed = show::duration(Time::now().0 - since.0);
    if is_queued {
        return show::badge("warn", format_args!("queued for {elapsed}"));
    }
    show::badge("busy", format_args!("running for {elapsed}"))
}

fn buttons(info: &SandboxInfo, user: &ConsoleUser) -> Markup {
    html! { @if user.may_act() {
        @if info.enforcement.is_some() { a.button href={ "/console/sandboxes/" (info.id) "/stop" } { "Stop…" } " " }
        a.button.danger href={ "/console/sandboxes/" (info.id) "/delete" } { "Delete…" }
    } }
}

fn cancel_button(run: &str, user: &ConsoleUser) -> Markup {
    html! { @if user.may_act() { a.button.danger href={ "/console/runs/" (run) "/cancel" } { "Cancel…" } } }
}

fn sandbox_row(sandbox: &WatchedSandbox, user: &ConsoleUser) -> Markup {
    let info = &sandbox.info;
    html! {
        td.name { (show::link_to("sandboxes", &info.id)) br; (text(&sandbox.tenant)) span.quiet { " · " (text(&info.profile)) } }
        td { (status(sandbox)) }
        (usage::cells(sandbox.usage.as_ref(), held(info)))
        td.actions { (buttons(info, user)) }
    }
}

fn run_row(run: &WatchedRun, user: &ConsoleUser) -> Markup {
    html! {
        td.name { (show::link_to("runs", &run.id)) br; (text(&run.tenant)) }
        td { (run_status(run.started_at, run.queued)) }
        (usage::cells(run.usage.as_ref(), None))
        td.actions { (cancel_button(&run.id, user)) }
    }
}
