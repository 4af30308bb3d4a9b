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

use super::page::{Shown, sentence};
use super::session::Visitor;
use super::show::{self, text};
use crate::App;
use crate::query::Query;

const LONGEST_WAIT: Duration = Duration::from_secs(25);
/// For each tenant, so that none can crowd out another.
const MAX_CARDS: usize = 20;
/// Lines and marks. In a list, a request with more gets a link to its own page.
const MAX_LISTED_PIECES: usize = 300;
const MAX_DECIDED: usize = 20;

fn fingerprint(pending: &[Approval]) -> String {
    digest(
        pending
            .iter()
            .map(|approval| &*approval.id)
            .collect::<String>(),
    )
}

/// With `seen`, answers once the pending approvals are no longer those.
pub(super) async fn list(visitor: Visitor, query: Query) -> Shown {
    visitor.require(Role::Approve)?;
    if let Some(seen) = query.value::<String>("seen")? {
        let who = visitor.who.clone();
        let look = move |app: &App| {
            Ok(fingerprint(
                &app.service
                    .approvals_in_brief(&who, Some(ApprovalStatus::Pending))?,
            ))
        };
        visitor
            .app
            .watch_approvals(Instant::now() + LONGEST_WAIT, look, |now| *now != seen)
            .await?;
    }
    let content = |app: &App, visitor: &Visitor| {
        let pending = app
            .service
            .approvals_in_brief(&visitor.who, Some(ApprovalStatus::Pending))?;
        let all = app.service.approvals_in_brief(&visitor.who, None)?;
        let mut decided: Vec<_> = all
            .iter()
            .filter(|each| each.status != ApprovalStatus::Pending)
            .collect();
        decided.sort_by_key(|each| std::cmp::Reverse(each.decided_at));
        let rows: Vec<_> = decided.into_iter().take(MAX_DECIDED).map(row).collect();
        let (mut shown, mut cards) = (HashMap::new(), Vec::new());
        for brief in &pending {
            if *shown
                .entry(&brief.tenant)
                .and_modify(|count| *count += 1)
                .or_insert(1)
                <= MAX_CARDS
            {
                match app.service.approval(&visitor.who, &brief.id) {
                    Ok(approval) => cards.push(card(&abridged(approval), visitor)),
                    // Its request cannot be read. That has been logged, and it is about to be voided.
                    Err(refusal) if refusal.code == Code::Internal => {}
                    Err(refusal) => return Err(refusal),
                }
            }
        }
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
    visitor.page("Approvals", content).await
}

pub(super) async fn one(visitor: Visitor, Path(id): Path<String>) -> Shown {
    let content = move |app: &App, visitor: &Visitor| {
        Ok(html! { h1 { "Approval" } (card(&app.service.approval(&visitor.who, &id)?, visitor)) })
    };
    visitor.page("Approvals", content).await
}

pub(super) async fn decide(
    visitor: Visitor,
    Path(id): Path<String>,
    body: Body,
) -> Shown<Redirect> {
    visitor.require(Role::Approve)?;
    let form = visitor.form(body).await?;
    let approve = match form.value::<String>("decision")?.as_deref() {
        Some("approve") => true,
        Some("deny") => false,
        _ => {
            return Err(Error::invalid("the form has no decision", "press Approve or Deny").into());
        }
    };
    let reason = form.value::<String>("reason")?;
    visitor
        .app
        .blocking(move |app| app.decide(&visitor.who, &id, approve, reason.as_deref()))
        .await?;
    Ok(Redirect::to("/console/approvals"))
}

fn abridged(mut approval: Approval) -> Approval {
    let pieces =
        |text: &str| text.len() / 200 + text.matches(|c| c == '\n' || is_hidden(c)).count() + 1;
    if approval
        .parts()
        .iter()
        .map(|(_, part)| pieces(part))
        .sum::<usize>()
        > MAX_LISTED_PIECES
    {
        approval.request = None;
    }
    approval
}

fn status(status: ApprovalStatus) -> Markup {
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
        td { (status(approval.status)) }
        td { (text(&approval.tenant)) }
        td { (show::optional(approval.question.source.as_deref())) }
        td { (show::prose(&approval.question.reason)) }
    }
}

fn card(approval: &Approval, visitor: &Visitor) -> Markup {
    let Question {
        source,
        reason,
        sandbox,
        profile,
        limits,
        enforcement,
        ..
    } = &approval.question;
    let (address, is_pending) = (
        format!("/console/approvals/{}", approval.id),
        approval.status == ApprovalStatus::Pending,
    );
    html! { article.card.approval #(approval.id) {
        .heading { h2 { (sentence(reason)) } (status(approval.status)) }
        dl {
            dt { "From" }
            dd {
                @if let Some(source) = source { strong { (text(source)) } ", of " } "tenant " strong { (text(&approval.tenant)) }
            }
            @for (command, why) in approval.concerns().filter(|(command, _)| !command.is_empty()).take(MAX_CARDS) {
                dt { "Matched" } dd { code { (text(command)) } @if why != reason { " " span.quiet { (show::prose(why)) } } }
            }
            dt { "Held by" } dd { (show::isolation(enforcement)) ", profile " code { (text(profile)) } }
            dt { "Runs in" }
            dd { @if let Some(sandbox) = sandbox { "the lasting sandbox " code { (sandbox) } } @else { "a fresh sandbox" } ": " (limits) }
            (show::grants(enforcement))
            dt { "Asked" } dd { (show::time(approval.created_at)) @if is_pending { "; expires " (show::time(approval.expires_at)) } }
            @if let Some(note) = &approval.note { dt { "Note" } dd { (text(note)) } }
            @if approval.settled && visitor.who.has_role(Role::Run) {
                dt { "Run" } dd { a href={ "/console/runs/" (approval.run) } { (approval.run) } }
            }
        }
        @for (name, part) in approval.parts() { h3 { (name) } (show::code(&part)) }
        @if approval.request.is_none() && is_pending {
            p { a href=(address) { "This request is large. Open it to read it and decide." } }
        } @else if is_pending {
            @let is_own = approval.asked_by == visitor.who.id;
            // Deny comes first, so that it is what Enter does.
            form.decide method="post" action=(address) {
                input type="hidden" name="csrf" value=(visitor.form_secret);
                input name="reason" maxlength="250" placeholder="Reason (optional)" aria-label="Reason" autocomplete="off";
                button.danger name="decision" value="deny" { "Deny" }
                button.primary name="decision" value="approve" disabled[is_own] { "Approve and run" }
            }
            @if is_own { p.quiet { "Your token asked for this, so another must approve it." } }
        }
    } }
}
