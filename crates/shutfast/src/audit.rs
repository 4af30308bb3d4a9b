//! `shutfast audit`.

use clap::Subcommand;
use shutfast_api::Error;
use shutfast_store::{AuditEntry, AuditFilter, Head, Verified};

use crate::output::{self, print_line};
use crate::state::State;

#[derive(Subcommand)]
pub enum AuditCommand {
    /// Print entries, oldest first
    List {
        #[command(flatten)]
        state: State,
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
        state: State,
    },
    /// Check that no entry was changed or removed; exits with 1 if one was
    Verify {
        #[command(flatten)]
        state: State,
        /// A head that was saved earlier, to also find a log that was cut or rewritten
        #[arg(long, value_name = "NUMBER:HASH")]
        head: Option<Head>,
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
            let (store, mut filter) = (
                state.open()?,
                AuditFilter {
                    after,
                    most: 1000,
                    tenant,
                    event,
                },
            );
            while let page @ [.., last] = &store.audit(&filter)?[..] {
                page.iter().try_for_each(|entry| {
                    if json {
                        output::print_json(entry)
                    } else {
                        print_line(&row(entry))
                    }
                })?;
                filter.after = last.seq;
            }
            for message in store.unreadable_rows() {
                crate::output::say(&message);
            }
        }
        AuditCommand::Head { state } => print_line(&state.open()?.audit_head()?.to_string())?,
        AuditCommand::Verify { state, head } => match state.open()?.verify_audit(head.as_ref())? {
            Verified::Intact(head) => {
                print_line(&format!("intact: {} entries, head {head}", head.entries()))?
            }
            Verified::Broken(fault) => return print_line(&format!("broken: {fault}")).map(|()| 1),
        },
    }
    Ok(0)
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
