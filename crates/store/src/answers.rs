//! The answers to runs that have ended. A large one is a file, so that neither writing nor sending it
//! holds the database or much memory.

use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::PathBuf;

use rusqlite::{Connection, OptionalExtension, Row, params};
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::json;
use shutfast_api::{Code, Error, HumanDuration, RunResult, Time};

use crate::rows::{Table, lossy_text};
use crate::{Flush, Store, damaged, unwritable};

/// Of output. As JSON it can be six times as long.
const MAX_INLINE_BYTES: usize = 64 << 10;
const SAVE: &str =
    "UPDATE runs SET ended = ?, outcome = ?, exit_code = ?, bytes = ?, answer = ? WHERE id = ?";

/// A result as JSON.
pub enum StoredAnswer {
    Text(String),
    /// With its length.
    File(File, u64),
}

#[derive(Deserialize)]
struct Failure {
    error: Error,
}

/// What the row of a run that has ended says of its answer.
enum AnswerRow {
    Error(Error),
    Text(String),
    /// With the file's length.
    File(u64),
}

impl AnswerRow {
    fn read(row: &Row) -> rusqlite::Result<Self> {
        let Some(text) = row.get::<_, Option<String>>("answer")? else {
            return Ok(Self::File(
                row.get::<_, i64>("bytes")?.try_into().map_err(damaged)?,
            ));
        };
        if text.starts_with(r#"{"error""#) {
            return Ok(Self::Error(
                serde_json::from_str::<Failure>(&text)
                    .map_err(damaged)?
                    .error,
            ));
        }
        // The text is sent as it is, so nothing later would notice damage.
        serde_json::from_str::<IgnoredAny>(&text).map_err(damaged)?;
        Ok(Self::Text(text))
    }
}

impl StoredAnswer {
    pub fn text_of(result: &RunResult) -> Self {
        Self::Text(serde_json::to_string(result).expect("a result is plain data"))
    }

    pub(crate) fn save(&self, connection: &Connection, result: &RunResult) -> rusqlite::Result<()> {
        let (bytes, text) = match self {
            Self::Text(text) => (text.len() as i64, Some(text)),
            Self::File(_, bytes) => (*bytes as i64, None),
        };
        let values = params![
            Time::now().0,
            result.outcome.name(),
            result.exit_code,
            bytes,
            text,
            result.id
        ];
        connection.prepare_cached(SAVE)?.execute(values).map(drop)
    }

    /// Blocks.
    pub fn into_result(self) -> Result<RunResult, Error> {
        match self {
            Self::Text(text) => serde_json::from_str(&text),
            Self::File(file, _) => serde_json::from_reader(io::BufReader::new(file)),
        }
        .map_err(crate::unreadable)
    }
}

pub(crate) fn save_error(
    connection: &Connection,
    run: &str,
    error: &Error,
) -> rusqlite::Result<()> {
    let text = json!({ "error": error }).to_string();
    let values = params![
        Time::now().0,
        error.code.name(),
        None::<i32>,
        text.len() as i64,
        text,
        run
    ];
    connection.prepare_cached(SAVE)?.execute(values).map(drop)
}

impl Store {
    fn answer_files(&self) -> PathBuf {
        self.path.with_file_name("results")
    }

    pub(crate) fn make_answer(&self, result: &RunResult) -> Result<StoredAnswer, Error> {
        let rich = result
            .results
            .iter()
            .flatten()
            .map(|(form, value)| form.len() + value.len());
        if result.stdout.len() + result.stderr.len() + rich.sum::<usize>() <= MAX_INLINE_BYTES {
            return Ok(StoredAnswer::text_of(result));
        }
        let path = self.answer_files().join(&result.id);
        let write = || {
            fs::DirBuilder::new()
                .recursive(true)
                .mode(0o700)
                .create(self.answer_files())?;
            let file = File::options()
                .write(true)
                .create_new(true)
                .mode(0o600)
                .open(&path)?;
            let mut out = BufWriter::with_capacity(MAX_INLINE_BYTES, &file);
            serde_json::to_writer(&mut out, result)?;
            out.flush()?;
            io::Result::Ok(StoredAnswer::File(
                File::open(&path)?,
                file.metadata()?.len(),
            ))
        };
        // One that cannot be removed now is removed at the next start.
        write()
            .inspect_err(|_| drop(fs::remove_file(&path)))
            .map_err(unwritable)
    }

    /// The error is also how a run that gave no result ended.
    pub fn run_answer(&self, id: &str, tenant: &str) -> Result<Option<StoredAnswer>, Error> {
        let query = "SELECT id, answer, bytes, rowid AS row FROM runs WHERE id = ? AND tenant = ? AND ended IS NOT NULL";
        let read = |row: &Row| self.decode(Table::Runs, row, AnswerRow::read);
        match self.read(|reader| {
            reader
                .prepare_cached(query)?
                .query_row([id, tenant], read)
                .optional()
        })? {
            None => Ok(None),
            Some(AnswerRow::Error(refusal)) => Err(refusal),
            Some(AnswerRow::Text(text)) => Ok(Some(StoredAnswer::Text(text))),
            Some(AnswerRow::File(bytes)) => match File::open(self.answer_files().join(id)) {
                Ok(file) if file.metadata().is_ok_and(|found| found.len() == bytes) => {
                    Ok(Some(StoredAnswer::File(file, bytes)))
                }
                _ => Err(Error::new(
                    Code::NotFound,
                    "the run's result is no longer kept",
                    "run it again",
                )),
            },
        }
    }

    /// Drops answers that are older than `retention`, and each tenant's oldest beyond `most_bytes`.
    pub fn expire_runs(&self, retention: HumanDuration, most_bytes: u64) -> Result<(), Error> {
        let oldest = Time::now().0 - retention.0.as_millis() as i64;
        // Found by reading, so that runs are not held up while the index is walked.
        let query = "SELECT rowid, id, answer IS NULL FROM runs WHERE rowid IN \
                     (SELECT row FROM (SELECT rowid AS row, ended, total(bytes) OVER \
                     (PARTITION BY tenant ORDER BY ended DESC ROWS UNBOUNDED PRECEDING) AS newer \
                     FROM runs WHERE ended IS NOT NULL) WHERE ended < ? OR newer > ?)";
        let expired: Vec<(i64, String, bool)> = self.read(|reader| {
            reader
                .prepare_cached(query)?
                .query_map([oldest, most_bytes as i64], |row| {
                    Ok((
                        row.get(0)?,
                        lossy_text(row, 1)?.unwrap_or_default(),
                        row.get(2)?,
                    ))
                })?
                .collect()
        })?;
        // First, since on a full disk not even a row can be deleted.
        for (_, id, _) in expired.iter().filter(|(.., is_file)| *is_file) {
            // One that cannot be removed now is removed at the next start.
            drop(fs::remove_file(self.answer_files().join(id)));
        }
        for rows in expired.chunks(256) {
            self.write(Flush::AtCheckpoint, |transaction| {
                let mut delete = transaction.prepare_cached("DELETE FROM runs WHERE rowid = ?")?;
                rows.iter()
                    .try_for_each(|(row, ..)| delete.execute([row]).map(drop))?;
                transaction.pragma_query(None, "incremental_vacuum", |_| Ok(()))
            })?;
        }
        self.forget_approvals(oldest)
    }

    /// Removes the files that a crash left without a run.
    pub(crate) fn remove_stray_answers(&self) -> Result<(), Error> {
        let query = "SELECT 1 FROM runs WHERE id = ? AND ended IS NOT NULL AND answer IS NULL";
        for file in fs::read_dir(self.answer_files())
            .into_iter()
            .flatten()
            .flatten()
        {
            let id = file.file_name().to_string_lossy().into_owned();
            if id.starts_with("run_")
                && !self.read(|reader| reader.prepare_cached(query)?.exists([&id]))?
            {
                fs::remove_file(file.path()).map_err(unwritable)?;
            }
        }
        Ok(())
    }
}
