//! Runs, which are recorded before they start and again when they end.

use rusqlite::{Connection, params};
use serde_json::{Value, json};
use shutfast_api::{Code, Error, RunResult, Time};

use crate::answers::{StoredAnswer, save_error};
use crate::audit::{Actor, append};
use crate::database::{Flush, Store};
use crate::errors::QueryResult;
use crate::rows::Table;
use crate::run_code::KeptCode;

/// What is known of a run when it starts.
#[derive(Default)]
pub(crate) struct NewRun<'a> {
    pub id: &'a str,
    pub asked_by: Actor<'a>,
    pub sandbox: Option<&'a str>,
    pub source: Option<&'a str>,
    pub profile: Option<&'a str>,
    pub code: Option<&'a KeptCode>,
}

pub(crate) fn insert(connection: &Connection, run: &NewRun) -> QueryResult<()> {
    let sql = "INSERT INTO runs (id, tenant, token, sandbox, source, profile, started, code_kind, \
               code_is_cut, code_arguments, code, code_bytes) VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)";
    let values = params![
        run.id,
        run.asked_by.tenant,
        run.asked_by.token,
        run.sandbox,
        run.source,
        run.profile,
        Time::now().0,
        run.code.map(|code| &code.kind),
        run.code.map(|code| code.truncated),
        run.code.map(|code| &code.arguments),
        run.code.map(|code| &code.text),
        run.code.map_or(0, KeptCode::bytes) as i64,
    ];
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
        code: Option<&KeptCode>,
        flush: bool,
    ) -> Result<(), Error> {
        let flush = if flush {
            Flush::Now
        } else {
            Flush::AtCheckpoint
        };
        let run = NewRun {
            id,
            asked_by: actor,
            sandbox,
            source: details["source"].as_str(),
            profile: details["profile"].as_str(),
            code,
        };
        self.write(flush, |transaction| {
            insert(transaction, &run)?;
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
