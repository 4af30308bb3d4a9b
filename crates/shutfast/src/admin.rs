//! `shutfast serve`, and the commands that work on its state folder.

use std::net::SocketAddr;
use std::path::PathBuf;

use clap::{Args, Subcommand, ValueHint};
use shutfast_policy::text::visible;
use shutfast_policy::{Refusal, Role, Span, parse_address};
use shutfast_store::{AuditEntry, AuditFilter, Head, Store, Token, Verified};

use crate::output;
use crate::policy_flags::PolicyFlags;

#[derive(Args)]
pub struct State {
    /// The server's folder [default: ~/.local/state/shutfast]
    #[arg(long, value_name = "DIR", value_hint = ValueHint::DirPath)]
    state: Option<PathBuf>,
}

#[derive(Args)]
pub struct ServeArguments {
    #[command(flatten)]
    state: State,
    /// [default: 127.0.0.1:7878]
    #[arg(long, value_name = "ADDRESS", value_parser = parse_address)]
    listen: Option<SocketAddr>,
    /// Profiles, tenants and the server's settings, in TOML
    #[arg(long, value_name = "FILE", value_hint = ValueHint::FilePath)]
    config: Option<PathBuf>,
    /// Allow profiles on the `host` back end, which confines nothing
    #[arg(long)]
    unsafe_host: bool,
    /// Serve only the program that started it: print a Unix socket and tokens as JSON, keep nothing, and
    /// stop when standard input ends
    #[arg(long, conflicts_with_all = ["state", "listen"])]
    pub private: bool,
}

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
        expires: Option<Span>,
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

impl State {
    fn folder(&self) -> Result<PathBuf, Refusal> {
        let chosen =
            std::env::var_os("XDG_STATE_HOME").map(PathBuf::from).filter(|folder| folder.is_absolute());
        let usual =
            || Some(chosen.or(std::env::home_dir().map(|home| home.join(".local/state")))?.join("shutfast"));
        self.state
            .clone()
            .or_else(usual)
            .ok_or_else(|| Refusal::invalid("there is no home folder", "give --state DIR"))
    }

    pub fn open(&self) -> Result<Store, Refusal> {
        Store::open(&self.folder()?)
    }
}

pub fn serve(arguments: ServeArguments) -> Result<u8, Refusal> {
    let ServeArguments { state, listen, config, unsafe_host, private } = arguments;
    if private {
        return shutfast_server::serve_privately(config, unsafe_host, output::print_json).map(|()| 0);
    }
    shutfast_server::serve(&shutfast_server::Options { state: state.folder()?, listen, config, unsafe_host })
        .map(|()| 0)
}

pub fn mcp(flags: PolicyFlags) -> Result<u8, Refusal> {
    let (config, unsafe_host) = (flags.config.clone(), flags.unsafe_host);
    shutfast_server::serve_mcp(flags.resolve()?.0, config, unsafe_host).map(|()| 0)
}

fn print_line(text: &str) -> Result<(), Refusal> {
    output::print((visible(text) + "\n").as_bytes())
}

pub fn token(command: TokenCommand) -> Result<u8, Refusal> {
    match command {
        TokenCommand::Create { state, tenant, role, expires, sources } => {
            print_line(&Store::create(&state.folder()?)?.create_token(
                &tenant,
                role,
                expires,
                sources.as_deref(),
            )?)?;
        }
        TokenCommand::List { state, json: true } => {
            state.open()?.tokens()?.iter().try_for_each(output::print_json)?
        }
        TokenCommand::List { state, json: false } => {
            let tokens = state.open()?.tokens()?;
            let width = tokens.iter().map(|token| token.tenant.chars().count()).fold(6, usize::max);
            print_line(&format!(
                "{:<28}  {:<width$}  {:<7}  {:<24}  STATUS",
                "ID", "TENANT", "ROLE", "CREATED"
            ))?;
            for token @ Token { id, tenant, role, created_at, .. } in &tokens {
                print_line(&format!(
                    "{id:<28}  {tenant:<width$}  {role:<7}  {created_at}  {}",
                    status(token)
                ))?;
            }
        }
        TokenCommand::Revoke { state, id } => {
            print_line(&format!("{} is revoked", state.open()?.revoke_token(id.trim())?.id))?
        }
    }
    Ok(0)
}

fn status(token: &Token) -> String {
    match (token.revoked_at, token.expires_at) {
        (Some(time), _) => format!("revoked {time}"),
        (None, Some(time)) => format!("{} {time}", if token.is_valid() { "valid until" } else { "expired" }),
        (None, None) => "valid".into(),
    }
}

pub fn audit(command: AuditCommand) -> Result<u8, Refusal> {
    match command {
        AuditCommand::List { state, tenant, event, after, json } => {
            let (store, mut filter) = (state.open()?, AuditFilter { after, most: 1000, tenant, event });
            while let page @ [.., last] = &store.audit(&filter)?[..] {
                page.iter().try_for_each(|entry| {
                    if json { output::print_json(entry) } else { print_line(&row(entry)) }
                })?;
                filter.after = last.seq;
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
    let AuditEntry { seq, time, event, tenant, details, .. } = entry;
    let mut details = details.clone();
    // The whole report is in --json.
    if let Some(enforcement) = details.get_mut("enforcement") {
        *enforcement = enforcement["isolation"].take();
    }
    format!("{seq:>6}  {time}  {event:<16}  {:<12}  {details}", tenant.as_deref().unwrap_or("-"))
}
