//! The runs that wait for a person.

use std::collections::HashMap;
use std::time::Duration;

use axum::body::Body;
use axum::extract::Path;
use axum::response::Redirect;
use maud::{Markup, html};
use shutfast_api::text::is_hidden;
use shutfast_api::{Code, Error};
use shutfast_policy::{ApprovalStatus, Role};
use shutfast_store::{Approval, Question, Token, digest};
use tokio::time::Instant;

use super::layout::APPROVALS;
use super::page::{PageResult, sentence};
use super::show;
use super::show::text;
use super::user::ConsoleUser;
use crate::app::App;
use crate::query::Query;

const MAX_WAIT: Duration = Duration::from_secs(25);
/// The limit is for each tenant, so that none can crowd out another.
const MAX_CARDS_PER_TENANT: usize = 20;
/// In the list, a request with more lines and marks than this gets a link to its own page.
const MAX_LISTED_ELEMENTS: usize = 300;
const MAX_DECIDED: usize = 20;
const MAX_MATCHES_PER_CARD: usize = 20;
/// A long line wraps, and counts as one line for each this many bytes.
const BYTES_PER_LINE: usize = 200;

/// A value that changes whenever the set of pending approvals does.
fn fingerprint(pending: &[Approval]) -> String {
    digest(
        pending
            .iter()
            .map(|approval| &*approval.id)
            .collect::<String>(),
    )
}

/// Given the fingerprint of an earlier page as `seen`, this waits for the pending approvals to change.
pub(super) async fn list(user: ConsoleUser, query: Query) -> PageResult {
    user.require(Role::Approve)?;
    if let Some(seen) = query.value::<String>("seen")? {
        let who = user.who.clone();
        let read = move |app: &App| Ok(fingerprint(&pending_approvals(app, &who)?));
        let deadline = Instant::now() + MAX_WAIT;
        user.app
            .watch_approvals(deadline, read, |now| *now != seen)
            .await?;
    }
    let content = |app: &App, user: &ConsoleUser| {
        let pending = pending_approvals(app, &user.who)?;
        let all = app
            .service
            .approvals()
            .list_without_requests(&user.who, None)?;
        let mut decided: Vec<_> = all
            .iter()
            .filter(|each| each.status != ApprovalStatus::Pending)
            .collect();
        decided.sort_by_key(|each| std::cmp::Reverse(each.decided_at));
        let rows: Vec<_> = decided.into_iter().take(MAX_DECIDED).map(row).collect();
        let cards = cards(&pending, user)?;
        let unseen = pending.len() - cards.len();
        Ok(html! {
            h1 { "Waiting for you" }
            p #offline .notice.bad hidden { "The server is not answering, so this list may be out of date." }
            #pending data-seen=(fingerprint(&pending)) {
                @for card in &cards { (card) }
            }
            p #more .notice hidden[unseen == 0] { (unseen) " more will appear as these are decided." }
            p.empty.unless-pending { "Nothing is waiting. New requests appear here as they come." }
            h2 { "Recently decided" }
            #decided { (show::table(&["When", "Decision", "Tenant", "Source", "Why it was asked"], &rows, "None yet.")) }
        })
    };
    user.page(&APPROVALS, content).await
}

pub(super) async fn detail(user: ConsoleUser, Path(id): Path<String>) -> PageResult {
    let content = move |app: &App, user: &ConsoleUser| {
        Ok(html! { h1 { "Approval" } (card(&app.service.approvals().find(&user.who, &id)?, user)) })
    };
    user.page(&APPROVALS, content).await
}

pub(super) async fn decide(
    user: ConsoleUser,
    Path(id): Path<String>,
    body: Body,
) -> PageResult<Redirect> {
    user.require(Role::Approve)?;
    let form = user.read_own_form(body).await?;
    let approve = match form.value::<String>("decision")?.as_deref() {
        Some("approve") => true,
        Some("deny") => false,
        _ => {
            return Err(Error::invalid("the form has no decision", "press Approve or Deny").into());
        }
    };
    let reason = form.value::<String>("reason")?;
    user.app
        .blocking(move |app| app.decide(&user.who, &id, approve, reason.as_deref()))
        .await?;
    Ok(Redirect::to("/console/approvals"))
}

fn pending_approvals(app: &App, who: &Token) -> Result<Vec<Approval>, Error> {
    app.service
        .approvals()
        .list_without_requests(who, Some(ApprovalStatus::Pending))
}

/// Reads the requests of each tenant's oldest pending approvals, and renders them.
fn cards(pending: &[Approval], user: &ConsoleUser) -> Result<Vec<Markup>, Error> {
    let mut count_by_tenant = HashMap::new();
    let mut cards = Vec::new();
    for brief in pending {
        let count = count_by_tenant.entry(&brief.tenant).or_insert(0);
        *count += 1;
        if *count > MAX_CARDS_PER_TENANT {
            continue;
        }
        match user.app.service.approvals().find(&user.who, &brief.id) {
            Ok(approval) => cards.push(card(&without_large_request(approval), user)),
            // Its request cannot be read. That has been logged, and it is about to be voided.
            Err(error) if error.code == Code::Internal => {}
            Err(error) => return Err(error),
        }
    }
    Ok(cards)
}

fn without_large_request(mut approval: Approval) -> Approval {
    let mut elements = 0;
    for (_, part) in approval.parts() {
        let breaks_and_marks = part.matches(|c| c == '\n' || is_hidden(c)).count();
        elements += 1 + breaks_and_marks + part.len() / BYTES_PER_LINE;
    }
    if elements > MAX_LISTED_ELEMENTS {
        approval.request = None;
    }
    approval
}

fn status_badge(status: ApprovalStatus) -> Markup {
    let tone = match status {
        ApprovalStatus::Approved => "good",
        ApprovalStatus::Denied => "bad",
        ApprovalStatus::Pending => "busy",
        _ => "plain",
    };
    show::badge(tone, status)
}

fn row(approval: &Approval) -> Markup {
    html! {
        td { a href={ "/console/approvals/" (approval.id) } { (show::time(approval.decided_at.unwrap_or(approval.expires_at))) } }
        td { (status_badge(approval.status)) }
        td { (text(&approval.tenant)) }
        td { (show::optional(approval.question.source.as_deref())) }
        td { (show::prose(&approval.question.reason)) }
    }
}

fn card(approval: &Approval, user: &ConsoleUser) -> Markup {
    let Question {
        source,
        reason,
        sandbox,
        profile,
        limits,
        enforcement,
        ..
    } = &approval.question;
    let address = format!("/console/approvals/{}", approval.id);
    let is_pending = approval.status == ApprovalStatus::Pending;
    html! { article.card.approval #(approval.id) {
        .heading { h2 { (sentence(reason)) } (status_badge(approval.status)) }
        dl {
            dt { "From" }
            dd {
                @if let Some(source) = source { strong { (text(source)) } ", of " } "tenant " strong { (text(&approval.tenant)) }
            }
            @for (command, why) in approval.concerns().filter(|(command, _)| !command.is_empty()).take(MAX_MATCHES_PER_CARD) {
                dt { "Matched" } dd { code { (text(command)) } @if why != reason { " " span.quiet { (show::prose(why)) } } }
            }
            dt { "Held by" } dd { (show::isolation(enforcement)) ", profile " code { (text(profile)) } }
            dt { "Runs in" }
            dd { @if let Some(sandbox) = sandbox { "the persistent sandbox " code { (sandbox) } } @else { "a fresh sandbox" } ": " (limits) }
            (show::grants(enforcement))
            dt { "Asked" } dd { (show::time(approval.created_at)) @if is_pending { "; expires " (show::time(approval.expires_at)) } }
            @if let Some(note) = &approval.note { dt { "Note" } dd { (text(note)) } }
            @if approval.settled && user.who.has_role(Role::Run) {
                dt { "Run" } dd { a href={ "/console/runs/" (approval.run) } { (approval.run) } }
            }
        }
        @for (name, part) in approval.parts() { h3 { (name) } (show::code(&part)) }
        @if approval.request.is_none() && is_pending {
            p { a href=(address) { "This request is large. Open it to read it and decide." } }
        } @else if is_pending {
            @let is_own = approval.asked_by == user.who.id;
            // Deny comes first, so that it is what Enter does.
            form.decide method="post" action=(address) {
                input type="hidden" name="csrf" value=(user.csrf_secret);
                input name="reason" maxlength="250" placeholder="Reason (optional)" aria-label="Reason" autocomplete="off";
                button.danger name="decision" value="deny" { "Deny" }
                button.primary name="decision" value="approve" disabled[is_own] { "Approve and run" }
            }
            @if is_own { p.quiet { "Your token asked for this, so another must approve it." } }
        }
    } }
}
