//! `shutfast approvals`: the operator decides through the state folder, and the server notices.

use clap::{Args, Subcommand};
use shutfast_api::text::{quoted, visible};
use shutfast_api::{Code, Error, Guarantee};
use shutfast_policy::ApprovalStatus;
use shutfast_store::{Approval, ApprovalFilter, Store};

use crate::output;
use crate::question::marked;
use crate::state::{StateFlag, report_unreadable_rows};

#[derive(Subcommand)]
pub enum ApprovalsCommand {
    /// Show the pending approvals, oldest first, each with its whole request
    List {
        #[command(flatten)]
        state: StateFlag,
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
    Approve(DecideArguments),
    /// Refuse a run
    Deny(DecideArguments),
}

#[derive(Args)]
pub struct DecideArguments {
    #[command(flatten)]
    state: StateFlag,
    /// An id from the list
    id: String,
    /// For the audit log. The caller is told the note of a denial
    #[arg(long, value_name = "TEXT")]
    note: Option<String>,
}

pub fn approvals(command: ApprovalsCommand) -> Result<u8, Error> {
    match command {
        ApprovalsCommand::List {
            state,
            tenant,
            all,
            json,
        } => list(&state.open()?, tenant.as_deref(), all, json)?,
        ApprovalsCommand::Approve(arguments) => decide(arguments, ApprovalStatus::Approved)?,
        ApprovalsCommand::Deny(arguments) => decide(arguments, ApprovalStatus::Denied)?,
    }
    Ok(0)
}

fn list(store: &Store, tenant: Option<&str>, all: bool, json: bool) -> Result<(), Error> {
    let status = if all {
        None
    } else {
        Some(ApprovalStatus::Pending)
    };
    let listed = store.approvals(ApprovalFilter {
        tenant,
        status,
        with_requests: false,
    })?;
    if listed.is_empty() && !json {
        output::say("no run is waiting for approval");
    }
    // Requests can be large, so they are read one at a time.
    for brief in listed {
        let approval = match store.approval(&brief.id, None) {
            Ok(approval) => approval,
            // Its request cannot be read, which is reported below.
            Err(error) if error.code == Code::Internal => continue,
            Err(error) => return Err(error),
        };
        if json {
            output::print_json(&approval)?;
        } else {
            output::print(describe(&approval).as_bytes())?;
        }
    }
    report_unreadable_rows(store);
    Ok(())
}

fn decide(arguments: DecideArguments, status: ApprovalStatus) -> Result<(), Error> {
    let store = arguments.state.open()?;
    let Approval { id, run, .. } =
        store.decide(arguments.id.trim(), status, None, arguments.note.as_deref())?;
    output::print(format!("{id} is {status}; its run is {run}\n").as_bytes())
}

fn describe(approval: &Approval) -> String {
    let question = &approval.question;
    let enforcement = &question.enforcement;
    let mut text = format!(
        "{}  {}  expires {}\n",
        approval.id, approval.status, approval.expires_at
    );
    let mut row = |label, value: String| text += &format!("  {label:<8} {value}\n");

    let tenant = quoted(&approval.tenant);
    let source = question
        .source
        .as_deref()
        .map_or("not given".into(), quoted);
    row("from", format!("tenant {tenant}, source {source}"));
    row("reason", visible(&question.reason));
    row(
        "policy",
        format!(
            "profile {}, {} back end, isolation {}",
            quoted(&question.profile),
            enforcement.backend,
            enforcement.isolation
        ),
    );
    let sandbox = match &question.sandbox {
        Some(id) => format!("the persistent sandbox {id}"),
        None => "a fresh sandbox".into(),
    };
    let limits = question.limits.as_held_by(enforcement);
    row("runs in", format!("{sandbox}: {limits}"));
    if let Some(image) = &question.image {
        row("image", visible(image));
    }
    if !enforcement.waived.is_empty() {
        let waived: Vec<_> = enforcement.waived.iter().map(|each| each.name()).collect();
        row("waived", waived.join(", "));
    }
    if !enforcement.holds(Guarantee::Network) {
        row("reaches", "any host: the network is not restricted".into());
    }
    for host in &enforcement.grants.hosts {
        row("reaches", quoted(host));
    }
    for path in &enforcement.grants.write {
        row("writes", quoted(path));
    }
    for path in &enforcement.grants.read {
        row("reads", quoted(path));
    }
    for (command, reason) in approval.concerns() {
        row(
            "matched",
            format!("{}: {}", quoted(command), visible(reason)),
        );
    }
    if let Some(time) = approval.decided_at {
        let decider = approval.decided_by.as_deref().unwrap_or_default();
        row("decided", format!("{time} {decider}"));
    }
    if let Some(note) = &approval.note {
        row("note", quoted(note));
    }
    for (name, part) in approval.parts() {
        text += &format!("  {name}\n{}", marked(&part));
    }
    text + "\n"
}
