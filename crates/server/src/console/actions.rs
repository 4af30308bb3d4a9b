//! Cancelling a run, and stopping or deleting a sandbox.
//!
//! Each has a page that asks first, because the rows of a live list can move just before a click.

use axum::body::Body;
use axum::extract::Path;
use axum::response::Redirect;
use maud::{Markup, html};
use shutfast_policy::Role;

use super::layout::{RUNS, SANDBOXES};
use super::page::PageResult;
use super::show;
use super::show::text;
use super::user::ConsoleUser;
use crate::app::App;

fn confirmation(
    user: &ConsoleUser,
    action: &str,
    subject: Markup,
    effect: &str,
    back: &str,
) -> Markup {
    html! { form.card.confirm method="post" {
        h1 { (action) "?" }
        (subject)
        p { (effect) }
        input type="hidden" name="csrf" value=(user.csrf_secret);
        .pager { a.button href=(back) { "Go back" } button.destroy { (action) } }
    } }
}

pub(super) async fn ask_to_cancel(user: ConsoleUser, Path(id): Path<String>) -> PageResult {
    user.require(Role::Run)?;
    let content = move |_: &App, user: &ConsoleUser| {
        let run = user.oversight().run_without_code(&id)?;
        let subject = html! { dl {
            dt { "Run" } dd { (show::link_to("runs", &run.id)) }
            dt { "Tenant" } dd { (text(&run.tenant)) }
            dt { "Started" } dd { (show::time(run.started)) }
        } };
        let effect = "Its processes are killed, and its caller gets what it has printed so far.";
        let back = format!("/console/runs/{}", run.id);
        Ok(confirmation(
            user,
            "Cancel this run",
            subject,
            effect,
            &back,
        ))
    };
    user.page(&RUNS, content).await
}

pub(super) async fn ask_to_stop(user: ConsoleUser, Path(id): Path<String>) -> PageResult {
    let effect = "Its runs and processes end, and its variables are lost. Its files are kept if they are on this \
                  host, and its next use starts it again.";
    ask_about_sandbox(user, id, "Stop this sandbox", effect).await
}

pub(super) async fn ask_to_delete(user: ConsoleUser, Path(id): Path<String>) -> PageResult {
    let effect = "Its runs and processes end, and its workspace is removed unless it is a host folder. This cannot \
                  be undone.";
    ask_about_sandbox(user, id, "Delete this sandbox", effect).await
}

async fn ask_about_sandbox(
    user: ConsoleUser,
    id: String,
    action: &'static str,
    effect: &'static str,
) -> PageResult {
    user.require(Role::Run)?;
    let content = move |_: &App, user: &ConsoleUser| {
        let sandbox = user.oversight().sandbox(&id)?;
        let subject = html! { dl {
            dt { "Sandbox" } dd { (show::link_to("sandboxes", &sandbox.info.id)) }
            dt { "Tenant" } dd { (text(&sandbox.tenant)) }
            dt { "Runs" } dd { (sandbox.runs.len()) " in progress" }
        } };
        Ok(confirmation(
            user,
            action,
            subject,
            effect,
            "/console/sandboxes",
        ))
    };
    user.page(&SANDBOXES, content).await
}

pub(super) async fn cancel(
    user: ConsoleUser,
    Path(id): Path<String>,
    body: Body,
) -> PageResult<Redirect> {
    user.read_own_form(body).await?;
    user.app.cancel_overseen_run(&user.who, &id).await?;
    Ok(Redirect::to(&format!("/console/runs/{id}")))
}

pub(super) async fn stop(
    user: ConsoleUser,
    Path(id): Path<String>,
    body: Body,
) -> PageResult<Redirect> {
    user.read_own_form(body).await?;
    let app = user.app.clone();
    app.blocking(move |_| user.oversight().stop_sandbox(&id))
        .await?;
    Ok(Redirect::to("/console/sandboxes"))
}

pub(super) async fn delete(
    user: ConsoleUser,
    Path(id): Path<String>,
    body: Body,
) -> PageResult<Redirect> {
    user.read_own_form(body).await?;
    let app = user.app.clone();
    app.blocking(move |_| user.oversight().delete_sandbox(&id))
        .await?;
    Ok(Redirect::to("/console/sandboxes"))
}
