//! What became of an approval: who decided, when, and how its run ended.

use maud::{Markup, html};
use shutfast_api::{Code, Error};
use shutfast_policy::{ApprovalStatus, Role};
use shutfast_store::Approval;

use super::show;
use super::user::ConsoleUser;

pub(super) fn status_badge(status: ApprovalStatus) -> Markup {
    let tone = match status {
        ApprovalStatus::Approved => "good",
        ApprovalStatus::Denied => "bad",
        ApprovalStatus::Pending => "busy",
        _ => "plain",
    };
    show::badge(tone, status)
}

pub(super) fn decider(approval: &Approval, user: &ConsoleUser) -> Result<Markup, Error> {
    Ok(match (&approval.decided_by, approval.status) {
        (Some(token), _) => user.name_token(token)?,
        (None, ApprovalStatus::Approved | ApprovalStatus::Denied) => {
            html! { "the operator’s command line" }
        }
        (None, _) => html! { "the server" },
    })
}

/// The status, and for one that is no longer pending, by whom, when and why.
pub(super) fn summary(approval: &Approval, user: &ConsoleUser) -> Result<Markup, Error> {
    // A note on an approval is for the audit log. Any other is told to the caller.
    let may_read_note =
        approval.status != ApprovalStatus::Approved || user.who.may_read(Role::Approve);
    Ok(html! {
        (status_badge(approval.status))
        @if approval.status != ApprovalStatus::Pending {
            " by " (decider(approval, user)?) ", " (show::time(approval.decided_at.unwrap_or(approval.expires_at)))
            @if let Some(note) = approval.note.as_ref().filter(|_| may_read_note) { ": " span.note { (show::readable(note)) } }
        }
    })
}

/// How its run ended, and whether that is final.
pub(super) fn outcome(approval: &Approval, user: &ConsoleUser) -> Result<(Markup, bool), Error> {
    if approval.status != ApprovalStatus::Approved {
        return Ok((html! { span.quiet { "nothing ran" } }, true));
    }
    Ok(match user.oversight().stored_run(&approval.run) {
        Ok(Some(run)) if user.who.may_read(Role::Run) => (
            html! { a href={ "/console/runs/" (run.id) } { (show::outcome(&run)) } },
            run.ended.is_some(),
        ),
        Ok(Some(run)) => (show::outcome(&run), run.ended.is_some()),
        Ok(None) if !approval.settled => (show::badge("busy", "starting"), false),
        Err(error) if error.code != Code::Internal => return Err(error),
        // A record that cannot be read has been logged.
        _ => (html! { span.quiet { "no longer kept" } }, true),
    })
}
