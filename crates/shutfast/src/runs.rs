//! `shutfast runs`: an operator finds, reads and cancels any tenant's runs on a running server.

use clap::{Args, Subcommand};
use serde_json::Value;
use shutfast_api::text::visible;
use shutfast_api::{Count, Error, Time};
use shutfast_http::Method;
use shutfast_store::OutcomeFilter;

use crate::admin_client::{ServerFlags, cell, listed};
use crate::output::{self, print_json, print_line};
use crate::question::marked;
use crate::table::print_table;

const MAX_PAGE_SIZE: usize = 1000;

#[derive(Subcommand)]
pub enum RunsCommand {
    /// List the runs that are in progress or kept, newest first
    List(RunSearchArguments),
    /// Show a run's code, output and approval
    Show {
        #[command(flatten)]
        server: ServerFlags,
        id: String,
        /// Print all that is kept of it, with its charts, as JSON
        #[arg(long)]
        json: bool,
    },
    /// End a run, or withdraw its approval
    Cancel {
        #[command(flatten)]
        server: ServerFlags,
        id: String,
    },
}

#[derive(Args)]
pub struct RunSearchArguments {
    #[command(flatten)]
    server: ServerFlags,
    #[arg(long, value_name = "NAME")]
    tenant: Option<String>,
    #[arg(long, value_name = "ID")]
    sandbox: Option<String>,
    /// running, succeeded, failed, limit, timeout, out_of_memory, out_of_disk, cancelled, denied or error
    #[arg(long)]
    outcome: Option<OutcomeFilter>,
    /// A date or time in UTC, such as 2026-01-31T14:00, or how long ago, such as 24h
    #[arg(long, value_name = "TIME")]
    since: Option<Time>,
    /// Only runs that started before this, which is written as --since is
    #[arg(long, value_name = "TIME")]
    until: Option<Time>,
    /// The most runs to list
    #[arg(long, value_name = "N", default_value = "50")]
    limit: Count,
    /// Print one JSON object a line
    #[arg(long)]
    json: bool,
}

pub fn runs(command: RunsCommand) -> Result<u8, Error> {
    match command {
        RunsCommand::List(arguments) => list(&arguments)?,
        RunsCommand::Show { server, id, json } => {
            let run = server.connect()?.call(Method::GET, &["runs", &id], &[])?;
            if json {
                print_json(&run)?;
            } else {
                output::print(describe(&run).as_bytes())?;
            }
        }
        RunsCommand::Cancel { server, id } => {
            let path = ["runs", &id, "cancel"];
            let run = server.connect()?.call(Method::POST, &path, &[])?;
            print_line(&format!("{}: {}", cell(&run["id"]), outcome(&run)))?;
        }
    }
    Ok(0)
}

fn list(arguments: &RunSearchArguments) -> Result<(), Error> {
    let client = arguments.server.connect()?;
    let limit = arguments.limit.0 as usize;
    let mut runs = Vec::new();
    let mut before = None;
    loop {
        let page_size = MAX_PAGE_SIZE.min(limit - runs.len());
        let query = [
            ("tenant", arguments.tenant.clone()),
            ("sandbox", arguments.sandbox.clone()),
            (
                "outcome",
                arguments.outcome.map(|outcome| outcome.to_string()),
            ),
            ("since", arguments.since.map(|time| time.to_string())),
            ("until", arguments.until.map(|time| time.to_string())),
            ("limit", Some(page_size.to_string())),
            ("before", before),
        ];
        let page = client.call(Method::GET, &["runs"], &query)?;
        runs.extend(listed(&page["runs"]).cloned());
        before = page["next"].as_str().map(String::from);
        if before.is_none() {
            break;
        }
        if runs.len() >= limit {
            let total = &page["total"];
            output::say(&format!(
                "these are the newest {limit} of {total}; --limit lists more"
            ));
            break;
        }
    }
    if arguments.json {
        return runs.iter().try_for_each(print_json);
    }
    let row = |run: &Value| {
        [
            cell(&run["id"]),
            cell(&run["started_at"]),
            cell(&run["tenant"]),
            outcome(run),
            cell(&run["preview"]),
        ]
    };
    let rows: Vec<_> = runs.iter().map(row).collect();
    print_table(["ID", "STARTED", "TENANT", "OUTCOME", "CODE"], &rows)
}

fn outcome(run: &Value) -> String {
    match run["outcome"].as_str() {
        None if run["approval"]["status"] == "pending" => "waiting for approval".into(),
        None if run["queued"] == true => "queued".into(),
        None => "running".into(),
        Some("exited") => format!("exit {}", run["exit_code"]),
        Some(other) => other.into(),
    }
}

fn describe(run: &Value) -> String {
    let mut text = format!("{}  {}\n", cell(&run["id"]), outcome(run));
    let approval = &run["approval"];
    let mut rows = vec![
        ("tenant", &run["tenant"]),
        ("token", &run["token"]),
        ("source", &run["source"]),
        ("profile", &run["profile"]),
        ("sandbox", &run["sandbox"]),
        ("started", &run["started_at"]),
        ("ended", &run["ended_at"]),
        ("approval", &approval["id"]),
        ("  asked", &approval["reason"]),
        ("  status", &approval["status"]),
        ("  by", &approval["decided_by"]),
        ("  at", &approval["decided_at"]),
        ("  note", &approval["note"]),
        ("error", &run["error"]["message"]),
    ];
    rows.extend(listed(&run["result"]["notes"]).map(|note| ("note", note)));
    for (label, value) in rows.into_iter().filter(|(_, value)| !value.is_null()) {
        text += &format!("  {label:<9} {}\n", visible(&cell(value)));
    }

    let code = &run["code"];
    if let Some(source) = code["text"].as_str() {
        let cut = if code["truncated"] == true {
            ", cut short"
        } else {
            ""
        };
        let source = marked(&source.replace("\r\n", "\n"));
        text += &format!("  {}{cut}\n{source}", visible(&cell(&code["kind"])));
    }
    if let Some(arguments) = code["arguments"].as_str() {
        text += &format!("  arguments\n{}", marked(arguments));
    }
    let state = if run["result"].is_null() {
        "pending"
    } else {
        "result"
    };
    for stream in ["stdout", "stderr"] {
        if let Some(output) = run[state][stream].as_str().filter(|text| !text.is_empty()) {
            text += &format!(
                "  {stream}\n{}",
                marked(&shutfast_server::plain_output(output))
            );
        }
    }
    let displayed = listed(&run["result"]["results"]).count();
    if displayed > 0 {
        text += &format!("  it displayed {displayed} chart(s) or value(s), which --json has\n");
    }
    text
}
