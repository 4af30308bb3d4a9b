//! Runs: recorded before they start, and again when they end.

use rusqlite::{Connection, params};
use serde_json::{Value, json};
use shutfast_api::{Code, Error, RunResult, Time};

use crate::answers::save_error;
use crate::audit::{Actor, append};
use crate::rows::Table;
use crate::{Flush, Store, StoredAnswer};

/// A run that is in progress, or whose answer is still kept.
pub struct RunRecord {
    pub id: String,
    pub tenant: String,
    pub sandbox: Option<String>,
    pub source: Option<String>,
    pub started: Time,
    pub ended: Option<Time>,
    /// Or the code of its error.
    pub outcome: Option<String>,
    pub exit_code: Option<i32>,
}

pub(crate) fn insert(
    connection: &Connection,
    id: &str,
    tenant: Option<&str>,
    sandbox: Option<&str>,
    source: Option<&str>,
) -> rusqlite::Result<()> {
    let mut insert = connection.prepare_cached(
        "INSERT INTO runs (id, tenant, sandbox, source, started) VALUES (?, ?, ?, ?, ?)",
    )?;
    insert
        .execute(params![id, tenant, sandbox, source, Time::now().0])
        .map(drop)
}

fn fail(connection: &Connection, id: &str, error: &Error, actor: Actor) -> rusqlite::Result<()> {
    save_error(connection, id, error)?;
    // Other messages may quote a file's name.
    let is_ours = matches!(error.code, Code::IsolationUnavailable | Code::SandboxLost);
    let message = if is_ours {
        &error.message
    } else {
        error.code.name()
    };
    append(
        connection,
        "run_failed",
        actor,
        &json!({ "run": id, "code": error.code, "message": message }),
    )
}

impl Store {
    /// With `flush`, the entry is on the disk when this returns.
    pub fn start_run(
        &self,
        id: &str,
        sandbox: Option<&str>,
        actor: Actor,
        details: &Value,
        flush: bool,
    ) -> Result<(), Error> {
        self.write(
            if flush {
                Flush::Now
            } else {
                Flush::AtCheckpoint
            },
            |transaction| {
                insert(
                    transaction,
                    id,
                    actor.tenant,
                    sandbox,
                    details["source"].as_str(),
                )?;
                append(transaction, "run_started", actor, details)
            },
        )
    }

    pub fn finish_run(&self, result: &RunResult, actor: Actor) -> Result<StoredAnswer, Error> {
        let RunResult {
            id,
            outcome,
            exit_code,
            duration_ms,
            usage,
            enforcement,
            ..
        } = result;
        let details = json!({
            "run": id, "outcome": outcome, "exit_code": exit_code, "duration_ms": duration_ms,
            "usage": usage, "enforcement": enforcement,
        });
        let answer = self.make_answer(result);
        self.write(Flush::AtCheckpoint, |transaction| {
            match &answer {
                Ok(answer) => answer.save(transaction, result),
                Err(error) => save_error(transaction, id, error),
            }?;
            append(transaction, "run_finished", actor, &details)
        })?;
        answer
    }

    pub fn fail_run(&self, id: &str, error: &Error, actor: Actor) -> Result<(), Error> {
        self.write(Flush::AtCheckpoint, |transaction| {
            fail(transaction, id, error, actor)
        })
    }

    /// Newest first; one tenant's or everyone's; all, or the one with this id.
    pub fn recent_runs(
        &self,
        tenant: Option<&str>,
        id: Option<&str>,
        most: u32,
    ) -> Result<Vec<RunRecord>, Error> {
        let record = |row: &rusqlite::Row| {
            let (id, tenant, sandbox, source, started, ended, outcome, exit_code) =
                row.try_into()?;
            let (started, ended) = (Time(started), Option::map(ended, Time));
            Ok(RunRecord {
                id,
                tenant,
                sandbox,
                source,
                started,
                ended,
                outcome,
                exit_code,
            })
        };
        let query = format!(
            "SELECT id, tenant, sandbox, source, started, ended, outcome, exit_code, rowid AS row FROM runs \
             WHERE (?1 IS NULL OR tenant = ?1) AND {} ORDER BY rowid DESC LIMIT ?3",
            if id.is_some() {
                "id = ?2"
            } else {
                "?2 IS NULL"
            }
        );
        self.read(|reader| {
            self.decode_all(
                Table::Runs,
                reader
                    .prepare_cached(&query)?
                    .query(params![tenant, id, most])?,
                record,
            )
        })
    }

    /// Closes the record of runs that a crash cut short.
    pub fn end_unfinished_runs(&self, error: &Error) -> Result<(), Error> {
        self.write(Flush::Now, |transaction| {
            let mut query = transaction
                .prepare("SELECT id, tenant, rowid AS row FROM runs WHERE ended IS NULL")?;
            let unfinished: Vec<(String, String)> =
                self.decode_all(Table::Runs, query.query([])?, |row| row.try_into())?;
            unfinished.iter().try_for_each(|(id, tenant)| {
                fail(
                    transaction,
                    id,
                    error,
                    Actor {
                        tenant: Some(tenant),
                        token: None,
                    },
                )
            })
        })?;
        self.remove_stray_answers()
    }
}
