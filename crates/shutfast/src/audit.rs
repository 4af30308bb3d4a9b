//! `shutfast audit`: reading and verifying a server's audit log.

use clap::Subcommand;
use shutfast_api::Error;
use shutfast_store::{AuditEntry, AuditFilter, AuditHead, AuditVerdict, Store};

use crate::output::{self, print_line};
use crate::state::{StateFlag, report_unreadable_rows};

const PAGE_SIZE: u32 = 1000;
/// The exit status of `verify` for a log that was changed.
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
    /// Check that no entry was changed or removed; exits with 1 if one was
    Verify {
        #[command(flatten)]
        state: StateFlag,
        /// A head that was saved earlier, to also find a log that was cut or rewritten
        #[arg(long, value_name = "NUMBER:HASH")]
        head: Option<AuditHead>,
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
        AuditCommand::Verify { state, head } => verify(&state.open()?, head.as_ref()),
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

fn verify(store: &Store, saved_head: Option<&AuditHead>) -> Result<u8, Error> {
    match store.verify_audit(saved_head)? {
        AuditVerdict::Intact(head) => {
            print_line(&format!("intact: {} entries, head {head}", head.entries()))?;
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
