//! `shutfast sandboxes`: an operator watches, stops and deletes any tenant's sandboxes on a running server.

use clap::Subcommand;
use serde_json::Value;
use shutfast_api::Error;
use shutfast_api::text::rounded_bytes;
use shutfast_http::Method;

use crate::admin_client::{ServerFlags, cell, listed};
use crate::output::{print_json, print_line};
use crate::table::print_table;

const COLUMNS: [&str; 7] = [
    "ID",
    "TENANT",
    "STATUS",
    "CPU",
    "MEMORY",
    "DISK",
    "PROCESSES",
];

#[derive(Subcommand)]
pub enum SandboxesCommand {
    /// List the persistent sandboxes and the runs in fresh ones, with what each is using
    List {
        #[command(flatten)]
        server: ServerFlags,
        #[arg(long, value_name = "NAME")]
        tenant: Option<String>,
        /// Print one JSON object a line
        #[arg(long)]
        json: bool,
    },
    /// Show a sandbox's runs and processes
    Show {
        #[command(flatten)]
        server: ServerFlags,
        id: String,
        /// Print it as JSON
        #[arg(long)]
        json: bool,
    },
    /// End a sandbox's runs and processes, and keep its files
    Stop {
        #[command(flatten)]
        server: ServerFlags,
        id: String,
    },
    /// End a sandbox and remove its files
    Delete {
        #[command(flatten)]
        server: ServerFlags,
        id: String,
    },
}

pub fn sandboxes(command: SandboxesCommand) -> Result<u8, Error> {
    match command {
        SandboxesCommand::List {
            server,
            tenant,
            json,
        } => {
            let query = [("tenant", tenant)];
            let activity = server
                .connect()?
                .call(Method::GET, &["sandboxes"], &query)?;
            let mut all = listed(&activity["fresh_runs"]).chain(listed(&activity["sandboxes"]));
            if json {
                all.try_for_each(print_json)?;
            } else {
                print_table(COLUMNS, &all.map(row).collect::<Vec<_>>())?;
            }
        }
        SandboxesCommand::Show { server, id, json } => {
            let sandbox = server
                .connect()?
                .call(Method::GET, &["sandboxes", &id], &[])?;
            if json {
                print_json(&sandbox)?;
            } else {
                show(&sandbox)?;
            }
        }
        SandboxesCommand::Stop { server, id } => {
            server
                .connect()?
                .call(Method::POST, &["sandboxes", &id, "stop"], &[])?;
            print_line(&format!("{id} is stopped until its next use"))?;
        }
        SandboxesCommand::Delete { server, id } => {
            server
                .connect()?
                .call(Method::DELETE, &["sandboxes", &id], &[])?;
            print_line(&format!("{id} is deleted"))?;
        }
    }
    Ok(0)
}

fn size(bytes: &Value) -> String {
    bytes.as_u64().map_or("-".into(), rounded_bytes)
}

fn row(sandbox: &Value) -> [String; 7] {
    let usage = &sandbox["usage"];
    let run_status = if sandbox["queued"] == true {
        "queued"
    } else {
        "running"
    };
    let cpu = usage["cpu_percent"].as_u64();
    [
        cell(&sandbox["id"]),
        cell(&sandbox["tenant"]),
        sandbox["status"].as_str().unwrap_or(run_status).into(),
        cpu.map_or("-".into(), |percent| format!("{percent}%")),
        size(&usage["memory_bytes"]),
        size(&usage["disk_bytes"]),
        cell(&usage["process_count"]),
    ]
}

fn show(sandbox: &Value) -> Result<(), Error> {
    print_table(COLUMNS, &[row(sandbox)])?;
    let runs: Vec<_> = listed(&sandbox["runs"])
        .map(|run| [cell(&run["id"]), cell(&run["started_at"])])
        .collect();
    print_line("")?;
    print_table(["RUN", "STARTED"], &runs)?;
    let process_row = |process: &Value| {
        [
            cell(&process["pid"]),
            format!("{} ms", process["cpu_ms"]),
            size(&process["memory_bytes"]),
            cell(&process["name"]),
        ]
    };
    let processes: Vec<_> = listed(&sandbox["usage"]["processes"])
        .map(process_row)
        .collect();
    print_line("")?;
    print_table(["PID", "CPU TIME", "MEMORY", "NAME"], &processes)
}
