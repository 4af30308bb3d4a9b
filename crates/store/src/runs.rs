//! Runs, which are recorded before they start and again when they end.

use rusqlite::{Connection, Row, params};
use serde_json::{Value, json};
use shutfast_api::{Code, Error, RunResult, Time};

use crate::answers::{StoredAnswer, save_error};
use crate::audit::{Actor, append};
use crate::database::{Flush, Store};
use crate::errors::QueryResult;
use crate::rows::{Table, optional_time_column};

/// A run that is in progress, or whose answer is still kept.
pub struct RunRecord {
    pub id: String,
    pub tenant: String,
    pub sandbox: Option<String>,
    pub source: Option<String>,
    pub started: Time,
    pub ended: Option<Time>,
    /// The outcome of its result, or the code of its error.
    pub outcome: Option<String>,
    pub exit_code: Option<i32>,
}

impl RunRecord {
    fn read(row: &Row) -> rusqlite::Result<Self> {
        Ok(Self {
            id: row.get("id")?,
            tenant: row.get("tenant")?,
            sandbox: row.get("sandbox")?,
            source: row.get("source")?,
            started: Time(row.get("started")?),
            ended: optional_time_column(row, "ended")?,
            outcome: row.get("outcome")?,
            exit_code: row.get("exit_code")?,
        })
    }
}

pub(crate) fn insert(
    connection: &Connection,
    id: &str,
    tenant: Option<&str>,
    sandbox: Option<&str>,
    source: Option<&str>,
) -> QueryResult<()> {
    let sql = "INSERT INTO runs (id, tenant, sandbox, source, started) VALUES (?, ?, ?, ?, ?)";
    let values = params![id, tenant, sandbox, source, Time::now().0];
    connection.prepare_cached(sql)?.execute(values)?;
    Ok(())
}

fn fail(connection: &Connection, id: &str, error: &Error, actor: Actor) -> QueryResult<()> {
    save_error(connection, id, error)?;
    let message = match error.code {
        Code::IsolationUnavailable | Code::SandboxLost => &error.message,
        // Other messages may quote a file's name, which the audit log must not hold.
        code => code.name(),
    };
    let details = json!({ "run": id, "code": error.code, "message": message });
    append(connection, "run_failed", actor, &details)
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
        let flush = if flush {
            Flush::Now
        } else {
            Flush::AtCheckpoint
        };
        let source = details["source"].as_str();
        self.write(flush, |transaction| {
            insert(transaction, id, actor.tenant, sandbox, source)?;
            append(transaction, "run_started", actor, details)
        })
    }

    /// Keeps the result. If its file cannot be written, the run's end is still audited.
    pub fn finish_run(&self, result: &RunResult, actor: Actor) -> Result<StoredAnswer, Error> {
        let details = json!({
            "run": result.id,
            "outcome": result.outcome,
            "exit_code": result.exit_code,
            "duration_ms": result.duration_ms,
            "usage": result.usage,
            "enforcement": result.enforcement,
        });
        let answer = self.make_answer(result);
        self.write(Flush::AtCheckpoint, |transaction| {
            match &answer {
                Ok(answer) => answer.save(transaction, result)?,
                Err(error) => save_error(transaction, &result.id, error)?,
            }
            append(transaction, "run_finished", actor, &details)
        })?;
        answer
    }

    /// Ends a run that gave no result.
    pub fn fail_run(&self, id: &str, error: &Error, actor: Actor) -> Result<(), Error> {
        self.write(Flush::AtCheckpoint, |transaction| {
            fail(transaction, id, error, actor)
        })
    }

    /// Up to `limit` runs, newest first. `tenant` and `id` each narrow the list.
    pub fn recent_runs(
        &self,
        tenant: Option<&str>,
        id: Option<&str>,
        limit: u32,
    ) -> Result<Vec<RunRecord>, Error> {
        // SQLite would not use the index for one condition that covers both cases.
        let id_condition = if id.is_some() {
            "id = ?2"
        } else {
            "?2 IS NULL"
        };
        let sql = format!(
            "SELECT id, tenant, sandbox, source, started, ended, outcome, exit_code, rowid AS row \
             FROM runs WHERE (?1 IS NULL OR tenant = ?1) AND {id_condition} \
             ORDER BY rowid DESC LIMIT ?3"
        );
        self.read(|reader| {
            let mut query = reader.prepare_cached(&sql)?;
            let rows = query.query(params![tenant, id, limit])?;
            self.decoder.all(Table::Runs, rows, RunRecord::read)
        })
    }

    /// Ends the runs that a crash cut short, each with `error`.
    pub fn end_unfinished_runs(&self, error: &Error) -> Result<(), Error> {
        let sql = "SELECT id, tenant, rowid AS row FROM runs WHERE ended IS NULL";
        self.write(Flush::Now, |transaction| {
            let mut query = transaction.prepare(sql)?;
            let unfinished: Vec<(String, String)> =
                self.decoder
                    .all(Table::Runs, query.query([])?, |row| row.try_into())?;
            for (id, tenant) in &unfinished {
                fail(transaction, id, error, Actor::server_for(tenant))?;
            }
            Ok(())
        })?;
        self.remove_stray_answers()
    }
}
