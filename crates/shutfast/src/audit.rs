//! `shutfast audit`: reading, exporting and verifying a server's audit log.

use std::io::{BufWriter, Write};
use std::path::PathBuf;

use clap::{Subcommand, ValueHint};
use shutfast_api::Error;
use shutfast_store::{
    AuditEntry, AuditFilter, AuditHead, AuditVerdict, Store, verify_audit_exports,
};

use crate::output::{self, BlockingWriter, cannot_write, print_line};
use crate::state::{StateFlag, report_unreadable_rows};

const PAGE_SIZE: u32 = 1000;
/// The exit status of `verify` and `export` for a log that was changed.
const BROKEN: u8 = 1;

#[derive(Subcommand)]
pub enum AuditCommand {
    /// Print entries, oldest first
    List {
        #[command(flatten)]
        state: StateFlag,
        #[arg(long, value_name = "NAME")]
        tenant: Option<String>,
        /// Such as run_started or refused
        #[arg(long, value_name = "NAME")]
        event: Option<String>,
        /// Start after the entry with this number
        #[arg(long, value_name = "N", default_value = "0")]
        after: i64,
        /// Print one JSON object a line
        #[arg(long)]
        json: bool,
    },
    /// Print the last entry's number and hash, to be kept somewhere else
    Head {
        #[command(flatten)]
        state: StateFlag,
    },
    /// Print entries in a form that `verify --file` checks; exits with 1 if the log is broken
    Export {
        #[command(flatten)]
        state: StateFlag,
        /// Start after this head, at which the last export ended
        #[arg(long, value_name = "NUMBER:HASH")]
        after: Option<AuditHead>,
    },
    /// Check that no entry was changed or removed; exits with 1 if one was
    Verify {
        #[command(flatten)]
        state: StateFlag,
        /// A head that was saved earlier, to also find a log that was cut or rewritten
        #[arg(long, value_name = "NUMBER:HASH")]
        head: Option<AuditHead>,
        /// Check exports, oldest first, in place of the server's log
        #[arg(long, value_name = "FILE", num_args = 1.., conflicts_with = "state", value_hint = ValueHint::FilePath)]
        file: Vec<PathBuf>,
    },
}

pub fn audit(command: AuditCommand) -> Result<u8, Error> {
    match command {
        AuditCommand::List {
            state,
            tenant,
            event,
            after,
            json,
        } => {
            let filter = AuditFilter {
                after,
                limit: PAGE_SIZE,
                tenant,
                event,
            };
            list(&state.open()?, filter, json)?;
            Ok(0)
        }
        AuditCommand::Head { state } => {
            let head = state.open()?.audit_head()?;
            print_line(&head.to_string())?;
            Ok(0)
        }
        AuditCommand::Export { state, after } => export(&state.open()?, after.as_ref()),
        AuditCommand::Verify { state, head, file } => {
            if file.is_empty() {
                let verdict = state.open()?.verify_audit(head.as_ref())?;
                print_verdict(
                    verdict,
                    "were trimmed, as its `audit_trimmed` entries record",
                )
            } else {
                let verdict = verify_audit_exports(&file, head.as_ref())?;
                print_verdict(verdict, "are not in the export")
            }
        }
    }
}

fn list(store: &Store, mut filter: AuditFilter, json: bool) -> Result<(), Error> {
    loop {
        let page = store.audit(&filter)?;
        let Some(last) = page.last() else { break };
        filter.after = last.seq;
        for entry in &page {
            if json {
                output::print_json(entry)?;
            } else {
                print_line(&row(entry))?;
            }
        }
    }
    report_unreadable_rows(store);
    Ok(())
}

fn export(store: &Store, after: Option<&AuditHead>) -> Result<u8, Error> {
    let mut out = BufWriter::new(BlockingWriter(rustix::stdio::stdout()));
    let verdict = store.export_audit(after, |line| {
        writeln!(out, "{}", output::escape_remaining_controls(line)).map_err(cannot_write)
    });
    out.flush().map_err(cannot_write)?;
    match verdict? {
        AuditVerdict::Intact(span) => {
            let count = span.entries();
            output::say(&format!(
                "exported {count} entries; continue with --after {}",
                span.head
            ));
            Ok(0)
        }
        AuditVerdict::Broken(fault) => {
            output::say(&format!("the log is broken: {fault}"));
            Ok(BROKEN)
        }
    }
}

/// `fate_of_earlier` says what became of the entries before the first, if there were any.
fn print_verdict(verdict: AuditVerdict, fate_of_earlier: &str) -> Result<u8, Error> {
    match verdict {
        AuditVerdict::Intact(span) => {
            print_line(&format!(
                "intact: {} entries, head {}",
                span.entries(),
                span.head
            ))?;
            if span.after.entries() > 0 {
                print_line(&format!(
                    "the entries up to {} {fate_of_earlier}",
                    span.after
                ))?;
            }
            Ok(0)
        }
        AuditVerdict::Broken(fault) => {
            print_line(&format!("broken: {fault}"))?;
            Ok(BROKEN)
        }
    }
}

fn row(entry: &AuditEntry) -> String {
    let AuditEntry {
        seq,
        time,
        event,
        tenant,
        details,
        ..
    } = entry;
    let mut details = details.clone();
    // The whole report is in --json.
    if let Some(enforcement) = details.get_mut("enforcement") {
        *enforcement = enforcement["isolation"].take();
    }
    format!(
        "{seq:>6}  {time}  {event:<16}  {:<12}  {details}",
        tenant.as_deref().unwrap_or("-")
    )
}
