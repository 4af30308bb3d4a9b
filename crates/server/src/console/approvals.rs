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
use shutfast_store::{Approval, Question, digest};
use tokio::time::Instant;

use super::layout::APPROVALS;
use super::page::{PageResult, sentence};
use super::show::text;
use super::user::ConsoleUser;
use super::{decision, holds, show};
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
    user.require_reading(Role::Approve)?;
    if let Some(seen) = query.value::<String>("seen")? {
        let reader = user.clone();
        let read = move |_: &App| {
            Ok(fingerprint(
                &reader.pending_approvals()?.unwrap_or_default(),
            ))
        };
        let deadline = Instant::now() + MAX_WAIT;
        user.app
            .watch_approvals(deadline, read, |now| *now != seen)
            .await?;
    }
    let content = |app: &App, user: &ConsoleUser| {
        let pending = user.pending_approvals()?.unwrap_or_default();
        let all = app
            .service
            .approvals()
            .list_without_requests(&user.who, None)?;
        let mut decided: Vec<_> = all
            .iter()
            .filter(|each| each.status != ApprovalStatus::Pending)
            .collect();
        decided.sort_by_key(|each| std::cmp::Reverse(each.decided_at));
        let rows = decided.iter().take(MAX_DECIDED).map(|each| row(each, user));
        let rows = rows.collect::<Result<Vec<_>, _>>()?;
        let cards = cards(&pending, user)?;
        let unseen = pending.len() - cards.len();
        Ok(html! {
            h1 { "Waiting for approval" }
            #pending data-seen=(fingerprint(&pending)) {
                @for card in &cards { (card) }
            }
            p #more .notice hidden[unseen == 0] { (unseen) " more will appear as these are decided." }
            p.empty.unless-pending { "Nothing is waiting. New requests appear here as they come." }
            h2 { "Recently decided" }
            #decided { (show::table("decided", &["When", "Decision", "By", "Outcome", "Tenant", "Why"], &rows, "None yet.")) }
        })
    };
    user.page(&APPROVALS, content).await
}

pub(super) async fn detail(user: ConsoleUser, Path(id): Path<String>) -> PageResult {
    let content = move |app: &App, user: &ConsoleUser| {
        Ok(
            html! { h1 { "Approval" } (card(&app.service.approvals().find(&user.who, &id)?, user)?)
            p { a href="/console/approvals" { "All approvals" } } },
        )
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
    let decided = user.app.clone().blocking(move |app| {
        let found = app.service.approvals().find(&user.who, &id)?;
        let wanted = if approve {
            ApprovalStatus::Approved
        } else {
            ApprovalStatus::Denied
        };
        // A double click sends the same decision twice.
        if found.status == wanted && found.decided_by.as_ref() == Some(&user.who.id) {
            return Ok(found);
        }
        app.decide(&user.who, &id, approve, reason.as_deref())
    });
    // In the list, the next card's buttons would come up under the pointer.
    Ok(Redirect::to(&format!(
        "/console/approvals/{}",
        decided.await?.id
    )))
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
            Ok(approval) => cards.push(card(&without_large_request(approval), user)?),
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

fn row(approval: &Approval, user: &ConsoleUser) -> Result<Markup, Error> {
    Ok(html! {
        td.when { a href={ "/console/approvals/" (approval.id) } { (show::time(approval.decided_at.unwrap_or(approval.expires_at))) } }
        td { (decision::status_badge(approval.status)) }
        td.actor { (decision::decider(approval, user)?) }
        td { (decision::outcome(approval, user)?.0) }
        td { (text(&approval.tenant)) }
        td.wide { @match &approval.note {
            Some(note) => (show::readable(note)),
            None => span.quiet { (show::prose(&approval.question.reason)) },
        } }
    })
}

fn card(approval: &Approval, user: &ConsoleUser) -> Result<Markup, Error> {
    let Question {
        source,
        reason,
        sandbox,
        profile,
        image,
        limits,
        enforcement,
        ..
    } = &approval.question;
    let is_pending = approval.status == ApprovalStatus::Pending;
    Ok(html! { article.card.approval #(approval.id) {
        .heading { h2 { (sentence(reason)) } span.status { (decision::status_badge(approval.status)) } }
        dl {
            dt { "From" }
            dd {
                @if let Some(source) = source { strong { (text(source)) } ", of " } "tenant " strong { (text(&approval.tenant)) }
                ", with the token " (show::short_id(&approval.asked_by))
            }
            @for (command, why) in approval.concerns().filter(|(command, _)| !command.is_empty()).take(MAX_MATCHES_PER_CARD) {
                dt { "Matched" } dd { code { (text(command)) } @if why != reason { " " span.quiet { (show::prose(why)) } } }
            }
            dt { "Runs in" }
            dd {
                @if let Some(sandbox) = sandbox { "the persistent sandbox " code { (sandbox) } } @else { "a fresh sandbox" }
                ", profile " code { (text(profile)) } " " (holds::isolation(enforcement))
            }
            @if let Some(image) = image { dt { "Image" } dd { code { (text(image)) } } }
            (holds::terms(Some(limits), enforcement))
            dt { "Asked" } dd { (show::time(approval.created_at)) @if is_pending { "; expires " (show::time(approval.expires_at)) } }
        }
        @for (name, part) in approval.parts() { h3 { (name) } (show::code(&part, text)) }
        @if is_pending { .decision { (controls(approval, user)) } } @else {
            @let (outcome, is_final) = decision::outcome(approval, user)?;
            .decision.final[is_final] role="status" { p { (decision::summary(approval, user)?) } p { "Outcome: " (outcome) } }
        }
    } })
}

fn controls(approval: &Approval, user: &ConsoleUser) -> Markup {
    let address = format!("/console/approvals/{}", approval.id);
    let is_own = approval.asked_by == user.who.id;
    html! {
        @if approval.request.is_none() {
            p { a href=(address) { "This request is large. Open it to read it and decide." } }
        } @else if !user.who.has_role(Role::Approve) {
            p.quiet { "Your token can read this code, but not decide it, or see any input, variables or files that came with it." }
        } @else {
            form.decide method="post" action=(address) {
                // Enter presses a form's first button, and does nothing if that is disabled.
                button hidden disabled {}
                input type="hidden" name="csrf" value=(user.csrf_secret);
                input name="reason" maxlength="250" placeholder="Reason (optional)" aria-label="Reason" autocomplete="off";
                fieldset {
                    button.danger name="decision" value="deny" { "Deny" }
                    button.primary name="decision" value="approve" disabled[is_own] { "Approve and run" }
                }
                p.hint role="status" {
                    @if is_own { "Your token asked for this, so another must approve it." }
                    @else { "Only the buttons decide. The caller is told the reason for a denial." }
                }
            }
        }
    }
}
