//! `shutfast approvals`: the operator decides through the state folder, and the server notices.

use clap::{Args, Subcommand};
use shutfast_api::text::{quoted, visible};
use shutfast_api::{Code, Error};
use shutfast_policy::ApprovalStatus;
use shutfast_store::{Approval, ApprovalFilter, Question};

use crate::output;
use crate::question::marked;
use crate::state::State;

#[derive(Subcommand)]
pub enum ApprovalsCommand {
    /// Show the pending approvals, oldest first, each with its whole request
    List {
        #[command(flatten)]
        state: State,
        #[arg(long, value_name = "NAME")]
        tenant: Option<String>,
        /// Show recent ones that are no longer pending too
        #[arg(long)]
        all: bool,
        /// Print one JSON object a line
        #[arg(long)]
        json: bool,
    },
    /// Let a run start, once
    Approve(Ruling),
    /// Refuse a run
    Deny(Ruling),
}

#[derive(Args)]
pub struct Ruling {
    #[command(flatten)]
    state: State,
    /// An id from the list
    id: String,
    /// For the audit log. The caller is told the note of a denial
    #[arg(long, value_name = "TEXT")]
    note: Option<String>,
}

pub fn approvals(command: ApprovalsCommand) -> Result<u8, Error> {
    let decide = |Ruling { state, id, note }, status| {
        let Approval { id, run, .. } =
            state
                .open()?
                .decide(id.trim(), status, None, note.as_deref())?;
        output::print(format!("{id} is {status}; its run is {run}\n").as_bytes())
    };
    match command {
        ApprovalsCommand::List {
            state,
            tenant,
            all,
            json,
        } => {
            let (store, status) = (state.open()?, (!all).then_some(ApprovalStatus::Pending));
            let listed = store.approvals(ApprovalFilter {
                tenant: tenant.as_deref(),
                status,
                with_requests: false,
            })?;
            if listed.is_empty() && !json {
                output::say("no run is waiting for approval");
            }
            for approval in listed {
                let whole = match store.approval(&approval.id, None) {
                    // Its request cannot be read, which is said below.
                    Err(refusal) if refusal.code == Code::Internal => continue,
                    whole => whole?,
                };
                if json {
                    output::print_json(&whole)
                } else {
                    output::print(describe(&whole).as_bytes())
                }?;
            }
            for message in store.unreadable_rows() {
                output::say(&message);
            }
        }
        ApprovalsCommand::Approve(ruling) => decide(ruling, ApprovalStatus::Approved)?,
        ApprovalsCommand::Deny(ruling) => decide(ruling, ApprovalStatus::Denied)?,
    }
    Ok(0)
}

fn describe(approval: &Approval) -> String {
    let Approval {
        id,
        status,
        tenant,
        expires_at,
        ..
    } = approval;
    let Question {
        source,
        reason,
        profile,
        enforcement,
        sandbox,
        limits,
        ..
    } = &approval.question;
    let mut text = format!(
        "{id}  {status}  expires {expires_at}\n  from     tenant {}, source {}\n  reason   {}\n  \
         policy   profile {}, {} back end, isolation {}\n",
        quoted(tenant),
        source.as_deref().map_or("not given".into(), quoted),
        visible(reason),
        quoted(profile),
        enforcement.backend,
        enforcement.isolation,
    );
    let mut row = |label, value: String| text += &format!("  {label:<8} {value}\n");
    row(
        "runs in",
        format!(
            "{}: {limits}",
            sandbox
                .as_ref()
                .map_or("a fresh sandbox".into(), |id| format!(
                    "the lasting sandbox {id}"
                ))
        ),
    );
    enforcement
        .grants
        .write
        .iter()
        .for_each(|path| row("writes", quoted(path)));
    enforcement
        .grants
        .read
        .iter()
        .for_each(|path| row("reads", quoted(path)));
    approval.concerns().for_each(|(command, why)| {
        row("matched", format!("{}: {}", quoted(command), visible(why)))
    });
    approval.decided_at.iter().for_each(|time| {
        row(
            "decided",
            format!(
                "{time} {}",
                approval.decided_by.as_deref().unwrap_or_default()
            ),
        )
    });
    approval
        .note
        .iter()
        .for_each(|note| row("note", quoted(note)));
    text.extend(
        approval
            .parts()
            .iter()
            .map(|(name, part)| format!("  {name}\n{}", marked(part))),
    );
    text + "\n"
}
