//! `shutfast token`: creating, listing and revoking a server's tokens.

use clap::Subcommand;
use shutfast_api::{Error, HumanDuration};
use shutfast_policy::Role;
use shutfast_store::{Store, Token};

use crate::output::{self, print_line};
use crate::state::{StateFlag, report_unreadable_rows};
use crate::table::print_table;

#[derive(Subcommand)]
pub enum TokenCommand {
    /// Print a new token. It cannot be shown again
    Create {
        #[command(flatten)]
        state: StateFlag,
        #[arg(long, value_name = "NAME")]
        tenant: String,
        /// run or approve, for its tenant; audit, to read every tenant's runs and the log; or admin, for everything
        #[arg(long, default_value = "run")]
        role: Role,
        /// How long it is valid, such as 30d [default: until revoked]
        #[arg(long, value_name = "TIME")]
        expires: Option<HumanDuration>,
        /// A source that it may claim; repeat for more [default: any]
        #[arg(long = "source", value_name = "NAME")]
        sources: Option<Vec<String>>,
    },
    /// List the tokens, without their secrets
    List {
        #[command(flatten)]
        state: StateFlag,
        /// Print one JSON object a line
        #[arg(long)]
        json: bool,
    },
    /// Make a token invalid at once
    Revoke {
        #[command(flatten)]
        state: StateFlag,
        /// An id from the list, or the token itself
        id: String,
    },
}

pub fn token(command: TokenCommand) -> Result<u8, Error> {
    match command {
        TokenCommand::Create {
            state,
            tenant,
            role,
            expires,
            sources,
        } => {
            let folder = state.folder()?;
            let is_new = !folder.exists();
            let store = Store::create(&folder)?;
            if is_new {
                // A mistyped path would otherwise give a token that no server knows.
                let name = shutfast_api::text::quoted(&folder.to_string_lossy());
                crate::output::say(&format!("made the new state folder {name}"));
            }
            let secret = store.create_token(&tenant, role, expires, sources.as_deref())?;
            print_line(&secret)?;
        }
        TokenCommand::List { state, json } => {
            let store = state.open()?;
            let tokens = store.tokens()?;
            report_unreadable_rows(&store);
            // The database is closed first, since a pager may keep this waiting.
            drop(store);
            if json {
                for token in &tokens {
                    output::print_json(token)?;
                }
            } else {
                let rows: Vec<_> = tokens.iter().map(row).collect();
                print_table(["ID", "TENANT", "ROLE", "CREATED", "STATUS"], &rows)?;
            }
        }
        TokenCommand::Revoke { state, id } => {
            let token = state.open()?.revoke_token(id.trim())?;
            print_line(&format!("{} is revoked", token.id))?;
        }
    }
    Ok(0)
}

fn row(token: &Token) -> [String; 5] {
    [
        token.id.clone(),
        token.tenant.clone(),
        token.role.to_string(),
        token.created_at.to_string(),
        status(token),
    ]
}

fn status(token: &Token) -> String {
    match (token.revoked_at, token.expires_at) {
        (Some(time), _) => format!("revoked {time}"),
        (None, Some(time)) if token.is_valid() => format!("valid until {time}"),
        (None, Some(time)) => format!("expired {time}"),
        (None, None) => "valid".into(),
    }
}
