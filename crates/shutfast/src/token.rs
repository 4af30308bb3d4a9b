//! `shutfast token`.

use clap::Subcommand;
use shutfast_api::{Error, HumanDuration};
use shutfast_policy::Role;
use shutfast_store::{Store, Token};

use crate::output::{self, print_line};
use crate::state::State;

#[derive(Subcommand)]
pub enum TokenCommand {
    /// Print a new token. It cannot be shown again
    Create {
        #[command(flatten)]
        state: State,
        #[arg(long, value_name = "NAME")]
        tenant: String,
        /// run, approve, or admin (which also decides every tenant's approvals, and reads the audit log)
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
        state: State,
        /// Print one JSON object a line
        #[arg(long)]
        json: bool,
    },
    /// Make a token invalid at once
    Revoke {
        #[command(flatten)]
        state: State,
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
            print_line(&Store::create(&state.folder()?)?.create_token(
                &tenant,
                role,
                expires,
                sources.as_deref(),
            )?)?;
        }
        TokenCommand::List { state, json: true } => readable_tokens(&state)?
            .iter()
            .try_for_each(output::print_json)?,
        TokenCommand::List { state, json: false } => {
            let tokens = readable_tokens(&state)?;
            let width = tokens
                .iter()
                .map(|token| token.tenant.chars().count())
                .fold(6, usize::max);
            print_line(&format!(
                "{:<28}  {:<width$}  {:<7}  {:<24}  STATUS",
                "ID", "TENANT", "ROLE", "CREATED"
            ))?;
            for token @ Token {
                id,
                tenant,
                role,
                created_at,
                ..
            } in &tokens
            {
                print_line(&format!(
                    "{id:<28}  {tenant:<width$}  {role:<7}  {created_at}  {}",
                    status(token)
                ))?;
            }
        }
        TokenCommand::Revoke { state, id } => print_line(&format!(
            "{} is revoked",
            state.open()?.revoke_token(id.trim())?.id
        ))?,
    }
    Ok(0)
}

/// Names the others on standard error.
fn readable_tokens(state: &State) -> Result<Vec<Token>, Error> {
    let store = state.open()?;
    let tokens = store.tokens()?;
    for message in store.unreadable_rows() {
        output::say(&message);
    }
    Ok(tokens)
}

fn status(token: &Token) -> String {
    match (token.revoked_at, token.expires_at) {
        (Some(time), _) => format!("revoked {time}"),
        (None, Some(time)) => format!(
            "{} {time}",
            if token.is_valid() {
                "valid until"
            } else {
                "expired"
            }
        ),
        (None, None) => "valid".into(),
    }
}
