//! `shutfast changes`, and the question that follows a run under review.

use std::fs::File;
use std::io::{self, BufRead, BufReader, IsTerminal, Write};

use clap::Subcommand;
use rustix::termios::{QueueSelector, tcflush, tcgetpgrp};
use serde_json::json;
use shutfast_api::text::quoted;
use shutfast_api::{Changes, Code, Error, SetAside};
use shutfast_changes::{ChangeSet, DiffStyle, SetStatus, counts};
use shutfast_store::{Actor, Store};

use crate::output::{self, cannot_write};
use crate::table::print_table;

#[derive(Subcommand)]
pub enum ChangesCommand {
    /// List the sets of changes that wait for review
    List {
        /// Print each set as a line of JSON, with its paths
        #[arg(long)]
        json: bool,
    },
    /// Show a set of changes; when piped, as a patch for `git apply`
    Diff {
        id: String,
        /// On a terminal, also show the files that tools made, such as git's objects and node_modules
        #[arg(long)]
        all: bool,
    },
    /// Make the changes in their folder, or finish an apply that was cut short
    Apply { id: String },
    /// Remove a set of changes without applying it
    Discard { id: String },
}

pub fn changes(command: ChangesCommand) -> Result<u8, Error> {
    match command {
        ChangesCommand::List { json } => list(json)?,
        ChangesCommand::Diff { id, all } => {
            let style = match io::stdout().is_terminal() {
                true => terminal_style(all),
                false => DiffStyle::Patch,
            };
            let (text, _) = show(&id, style)?;
            output::print(text.as_bytes())?;
        }
        ChangesCommand::Apply { id } => {
            let set = open(&id)?;
            let shown = set.shown()?;
            apply(set, shown.as_deref())?;
        }
        ChangesCommand::Discard { id } => discard(&id)?,
    }
    Ok(0)
}

fn open(id: &str) -> Result<ChangeSet, Error> {
    ChangeSet::open(&id.trim().to_ascii_lowercase())?.ok_or_else(|| {
        Error::new(
            Code::NotFound,
            format!("there is no set of changes called {}", quoted(id)),
            "take an id from `shutfast changes list`, as the user who made the run",
        )
    })
}

fn terminal_style(shows_all: bool) -> DiffStyle {
    let is_plain = std::env::var_os("NO_COLOR").is_some_and(|value| !value.is_empty())
        || std::env::var_os("TERM").is_some_and(|name| name == "dumb");
    DiffStyle::Terminal {
        has_colour: !is_plain,
        shows_all,
    }
}

fn show(id: &str, style: DiffStyle) -> Result<(String, Changes), Error> {
    let set = open(id)?;
    let (text, changes) = set.diff(style)?;
    set.note_shown(&changes)?;
    Ok((text, changes))
}

/// The audit log of the server whose tenant made a set.
struct ServerLog {
    store: Store,
    tenant: String,
}

impl ServerLog {
    /// `None` if no shared server made the set, or if its state folder has since been removed.
    fn of(set: &ChangeSet) -> Result<Option<Self>, Error> {
        let state = set.server_state().filter(|folder| folder.exists());
        let Some((state, tenant)) = state.zip(set.tenant()) else {
            return Ok(None);
        };
        Ok(Some(Self {
            store: Store::open(state)?,
            tenant: tenant.into(),
        }))
    }

    fn record(&self, event: &str, details: &serde_json::Value) -> Result<(), Error> {
        self.store
            .record(event, Actor::server_for(&self.tenant), details)
    }
}

fn apply(set: ChangeSet, reviewed: Option<&str>) -> Result<(), Error> {
    let folder = quoted(&set.workspace().to_string_lossy());
    let log = ServerLog::of(&set)?;
    let applied = set.apply(reviewed, |changes| {
        let details = json!({ "changes": changes.id, "digest": changes.digest });
        log.map_or(Ok(()), |log| log.record("changes_applied", &details))
    })?;
    output::say(&format!("applied to {folder}: {}", counts(&applied)));
    for SetAside { path, moved_to } in &applied.set_aside {
        let place = moved_to
            .as_deref()
            .map(|place| format!(", and set aside as {}", quoted(place)));
        output::say(&format!(
            "a program on the host would have run {} unasked, so that change was undone{}",
            quoted(path),
            place.unwrap_or_default()
        ));
    }
    Ok(())
}

fn discard(id: &str) -> Result<(), Error> {
    let set = open(id)?;
    let status = set.status()?;
    let log = ServerLog::of(&set)?;
    set.discard()?;
    if let Some(log) = log {
        log.record("changes_discarded", &json!({ "changes": id }))?;
    }
    output::say(match status {
        SetStatus::PartlyApplied => "the rest was discarded; what had been applied stays",
        _ => "the changes were discarded",
    });
    Ok(())
}

/// A set that cannot be read is listed with the reason, and hides no other.
fn list(json: bool) -> Result<(), Error> {
    let mut found = Vec::new();
    for id in ChangeSet::ids()? {
        let set = match ChangeSet::open(&id) {
            Ok(Some(set)) => set,
            Ok(None) => continue,
            Err(error) => {
                output::say(&format!("{id}: {}", error.message));
                continue;
            }
        };
        let status = match set.status()? {
            SetStatus::InUse => "in use",
            SetStatus::Waiting => "waiting",
            SetStatus::PartlyApplied => "partly applied",
        };
        let workspace = set.workspace().to_string_lossy().into_owned();
        let (created, tenant) = (set.created(), set.tenant().map(String::from));
        let (mut line, summary) = match set.changes() {
            Ok(Changes { id: None, .. }) => continue,
            Ok(changes) => (json!(changes), counts(&changes)),
            Err(error) => (json!({ "id": id, "error": error }), error.message),
        };
        line["created_at"] = json!(created);
        line["status"] = status.into();
        line["workspace"] = workspace.clone().into();
        line["tenant"] = json!(tenant);
        let tenant = tenant.unwrap_or_else(|| "-".into());
        let workspace = workspace.replace('\n', "\\n");
        found.push((
            line,
            [
                id,
                created.to_string(),
                status.into(),
                tenant,
                summary,
                workspace,
            ],
        ));
    }
    found.sort_by(|a, b| a.1[1].cmp(&b.1[1]));
    let (lines, rows): (Vec<_>, Vec<_>) = found.into_iter().unzip();
    if json {
        return lines.iter().try_for_each(output::print_json);
    }
    print_table(
        ["ID", "CREATED", "STATUS", "TENANT", "CHANGES", "FOLDER"],
        &rows,
    )
}

/// The controlling terminal, if a person is watching this process on it.
pub fn watched_terminal() -> Option<File> {
    let terminal = File::options()
        .read(true)
        .write(true)
        .open("/dev/tty")
        .ok()?;
    let is_in_front = tcgetpgrp(&terminal).ok()? == rustix::process::getpgrp();
    (is_in_front && io::stderr().is_terminal()).then_some(terminal)
}

/// Shows the changes of a run that has ended, and does what the person says. No process of the run is left to
/// write to the terminal, and the answer never comes from standard input.
pub fn ask(mut terminal: File, id: &str) -> Result<(), Error> {
    let (text, changes) = show(id, terminal_style(false))?;
    // The run's output may have left a line unfinished, or text invisible.
    write!(terminal, "\x1b[0m\n{text}").map_err(cannot_write)?;
    let kept = format!(
        "the changes are kept; `shutfast changes diff {id}` shows them, and `apply` or `discard` decides"
    );
    if !changes.conflicts.is_empty() {
        output::say(&kept);
        return Ok(());
    }
    loop {
        match prompt(&mut terminal, id, &changes)
            .map_err(cannot_write)?
            .as_deref()
        {
            Some("y" | "yes") => return apply(open(id)?, Some(&changes.digest)),
            Some("d" | "discard") => return discard(id),
            None | Some("" | "n" | "no") => {
                output::say(&kept);
                return Ok(());
            }
            Some(_) => {}
        }
    }
}

/// `None` at the end of input.
fn prompt(terminal: &mut File, id: &str, changes: &Changes) -> io::Result<Option<String>> {
    // What was typed before the question, or what the terminal sent in reply to the run, is no answer to it.
    rustix::termios::tcdrain(&*terminal)?;
    tcflush(&*terminal, QueueSelector::IFlush)?;
    let counts = counts(changes);
    write!(
        terminal,
        "shutfast: {id}: {counts}\nApply these changes? [y]es, [N]ot now, [d]iscard: "
    )?;
    let mut answer = Vec::new();
    BufReader::new(terminal).read_until(b'\n', &mut answer)?;
    let text = String::from_utf8_lossy(&answer).trim().to_lowercase();
    Ok((!answer.is_empty()).then_some(text))
}
