//! The answers to runs that have ended. A large one is a file, so that neither writing nor sending it
//! holds the database or much memory.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use rusqlite::types::ToSqlOutput;
use rusqlite::{Connection, Row, params};
use serde::Deserialize;
use serde_json::json;
use shutfast_api::{Code, Error, HumanDuration, RunResult, Time};

use crate::database::{Flush, Store};
use crate::errors::{QueryResult, unreadable, unwritable};
use crate::rows::{Table, bad_value, lossy_text, unsigned_column};

/// The most output that is kept in a row. As JSON it can be six times as long.
const MAX_INLINE_BYTES: usize = 64 << 10;
/// Expired runs are deleted in batches, so that new runs can be recorded in between.
const MAX_DELETED_AT_ONCE: usize = 256;
const SAVE: &str =
    "UPDATE runs SET ended = ?, outcome = ?, exit_code = ?, bytes = ?, answer = ? WHERE id = ?";

/// A result as JSON.
pub enum StoredAnswer {
    Text(String),
    /// An open file, and its length.
    File(File, u64),
}

/// The one field that tells a stored error from a stored result, which does not have it.
#[derive(Deserialize)]
struct ErrorField {
    error: Option<Error>,
}

/// What the row of a run that has ended says of its answer.
enum AnswerRow {
    Error(Error),
    Text(String),
    File { length: u64 },
}

struct ExpiredRun {
    rowid: i64,
    id: String,
    has_file: bool,
}

impl AnswerRow {
    fn read(row: &Row) -> rusqlite::Result<Self> {
        let Some(text) = row.get::<_, Option<String>>("answer")? else {
            let length = unsigned_column(row, "bytes")?;
            return Ok(Self::File { length });
        };
        // This also checks the syntax of a result, which is sent as it is.
        let ErrorField { error } = serde_json::from_str(&text).map_err(bad_value)?;
        Ok(match error {
            Some(error) => Self::Error(error),
            None => Self::Text(text),
        })
    }
}

impl StoredAnswer {
    pub fn text_of(result: &RunResult) -> Self {
        Self::Text(serde_json::to_string(result).expect("a result is plain data"))
    }

    pub(crate) fn save(&self, connection: &Connection, result: &RunResult) -> QueryResult<()> {
        let (bytes, text) = match self {
            Self::Text(text) => (text.len() as i64, Some(text)),
            Self::File(_, length) => (*length as i64, None),
        };
        let values = params![
            Time::now().0,
            result.outcome.name(),
            result.exit_code,
            bytes,
            text,
            result.id
        ];
        connection.prepare_cached(SAVE)?.execute(values)?;
        Ok(())
    }

    /// Parses the answer. This blocks if it is a file.
    pub fn into_result(self) -> Result<RunResult, Error> {
        let parsed = match self {
            Self::Text(text) => serde_json::from_str(&text),
            Self::File(file, _) => serde_json::from_reader(io::BufReader::new(file)),
        };
        parsed.map_err(unreadable)
    }
}

pub(crate) fn save_error(connection: &Connection, run: &str, error: &Error) -> QueryResult<()> {
    let text = json!({ "error": error }).to_string();
    let values = params![
        Time::now().0,
        error.code.name(),
        None::<i32>,
        text.len() as i64,
        text,
        run
    ];
    connection.prepare_cached(SAVE)?.execute(values)?;
    Ok(())
}

pub(crate) fn set_unread(connection: &Connection, run: &str, is_unread: bool) -> QueryResult<()> {
    let sql = "UPDATE runs SET unread = ? WHERE id = ?";
    connection
        .prepare_cached(sql)?
        .execute(params![is_unread, run])?;
    Ok(())
}

impl Store {
    fn answer_folder(&self) -> PathBuf {
        self.folder().join("results")
    }

    pub(crate) fn make_answer(&self, result: &RunResult) -> Result<StoredAnswer, Error> {
        if output_bytes(result) <= MAX_INLINE_BYTES {
            return Ok(StoredAnswer::text_of(result));
        }
        let folder = self.answer_folder();
        write_answer_file(&folder, result).map_err(|error| {
            discard_file(&folder.join(&result.id));
            unwritable(error)
        })
    }

    /// The answer to one of the tenant's runs, or `None` if no such run has ended.
    /// For a run that gave no result, the error is the one that it ended with.
    pub fn run_answer(&self, id: &str, tenant: &str) -> Result<Option<StoredAnswer>, Error> {
        let sql = "SELECT id, answer, bytes, rowid AS row FROM runs \
                   WHERE id = ? AND tenant = ? AND ended IS NOT NULL";
        let row = self.read(|reader| {
            let mut query = reader.prepare_cached(sql)?;
            self.decoder
                .first(Table::Runs, query.query([id, tenant])?, AnswerRow::read)
        })?;
        match row {
            None => Ok(None),
            Some(AnswerRow::Error(error)) => Err(error),
            Some(AnswerRow::Text(text)) => Ok(Some(StoredAnswer::Text(text))),
            Some(AnswerRow::File { length }) => self.open_answer_file(id, length).map(Some),
        }
    }

    /// Says that the run's caller will come back for its answer.
    pub fn mark_unread(&self, run: &str) -> Result<(), Error> {
        self.write(Flush::AtCheckpoint, |transaction| {
            set_unread(transaction, run, true)
        })
    }

    /// Says that the run's caller has its answer.
    pub fn mark_read(&self, run: &str) -> Result<(), Error> {
        let sql = "SELECT 1 FROM runs WHERE id = ? AND unread";
        let is_unread = self.read(|reader| Ok(reader.prepare_cached(sql)?.exists([run])?))?;
        if !is_unread {
            return Ok(());
        }
        self.write(Flush::AtCheckpoint, |transaction| {
            set_unread(transaction, run, false)
        })
    }

    /// The file may have just expired, or have been cut short by a power cut.
    fn open_answer_file(&self, id: &str, length: u64) -> Result<StoredAnswer, Error> {
        match File::open(self.answer_folder().join(id)) {
            Ok(file) if file.metadata().is_ok_and(|found| found.len() == length) => {
                Ok(StoredAnswer::File(file, length))
            }
            _ => Err(Error::new(
                Code::NotFound,
                "the run's result is no longer kept",
                "run it again",
            )),
        }
    }

    /// Drops answers that are older than `retention`, and each tenant's oldest beyond `max_bytes`, unread ones last.
    /// Settled approvals that are older than `retention` go too.
    pub fn expire_runs(&self, retention: HumanDuration, max_bytes: u64) -> Result<(), Error> {
        let oldest = Time(Time::now().0 - retention.0.as_millis() as i64);
        let expired = self.expired_runs(oldest, max_bytes)?;
        // The files go first, since on a full disk not even a row can be deleted.
        for run in expired.iter().filter(|run| run.has_file) {
            discard_file(&self.answer_folder().join(&run.id));
        }
        for batch in expired.chunks(MAX_DELETED_AT_ONCE) {
            self.write(Flush::AtCheckpoint, |transaction| {
                let mut delete = transaction.prepare_cached("DELETE FROM runs WHERE rowid = ?")?;
                for run in batch {
                    delete.execute([run.rowid])?;
                }
                transaction.pragma_query(None, "incremental_vacuum", |_| Ok(()))?;
                Ok(())
            })?;
        }
        self.expire_approvals(oldest)
    }

    /// This is a read, so that runs are not held up while the index is walked.
    fn expired_runs(&self, oldest: Time, max_bytes: u64) -> Result<Vec<ExpiredRun>, Error> {
        // A tenant's unread runs come first, because its read ones get the room that those leave.
        let groups = "SELECT tenant, unread, total(bytes + code_bytes) FROM runs WHERE ended IS NOT NULL \
                      GROUP BY tenant, unread ORDER BY tenant DESC, unread DESC";
        let oldest_first = "SELECT rowid, id, answer IS NULL, ended, ifnull(bytes + code_bytes, 0) FROM runs \
                            WHERE tenant = ? AND unread = ? AND ended IS NOT NULL ORDER BY ended";
        self.read(|reader| {
            let mut expired = Vec::new();
            let mut room_by_tenant = HashMap::new();
            let mut groups = reader.prepare_cached(groups)?;
            let mut oldest_first = reader.prepare_cached(oldest_first)?;
            let mut groups = groups.query([])?;
            while let Some(group) = groups.next()? {
                let room = room_by_tenant
                    .entry(lossy_text(group, 0)?)
                    .or_insert(max_bytes as f64);
                let mut kept_bytes: f64 = group.get(2)?;
                let key = [group.get_ref(0)?, group.get_ref(1)?].map(ToSqlOutput::Borrowed);
                let mut runs = oldest_first.query(key)?;
                while let Some(run) = runs.next()? {
                    if kept_bytes <= *room && Time(run.get(3)?) >= oldest {
                        break;
                    }
                    kept_bytes -= run.get::<_, f64>(4)?;
                    expired.push(ExpiredRun {
                        rowid: run.get(0)?,
                        id: lossy_text(run, 1)?.unwrap_or_default(),
                        has_file: run.get(2)?,
                    });
                }
                *room -= kept_bytes;
            }
            Ok(expired)
        })
    }

    /// Removes the files that a crash left without a run.
    pub(crate) fn remove_stray_answers(&self) -> Result<(), Error> {
        let sql = "SELECT 1 FROM runs WHERE id = ? AND ended IS NOT NULL AND answer IS NULL";
        let entries = match fs::read_dir(self.answer_folder()) {
            Ok(entries) => entries,
            // The folder is made for the first large answer.
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
            Err(error) => {
                tracing::warn!("could not look for stray result files: {error}");
                return Ok(());
            }
        };
        for entry in entries {
            let entry = entry.map_err(unreadable)?;
            let id = entry.file_name().to_string_lossy().into_owned();
            if !id.starts_with("run_") {
                continue;
            }
            let has_run = self.read(|reader| Ok(reader.prepare_cached(sql)?.exists([&id])?))?;
            if !has_run {
                fs::remove_file(entry.path()).map_err(unwritable)?;
            }
        }
        Ok(())
    }
}

fn output_bytes(result: &RunResult) -> usize {
    let rich_bytes: usize = result
        .results
        .iter()
        .flatten()
        .map(|(media_type, value)| media_type.len() + value.len())
        .sum();
    result.stdout.len() + result.stderr.len() + rich_bytes
}

fn write_answer_file(folder: &Path, result: &RunResult) -> io::Result<StoredAnswer> {
    fs::DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(folder)?;
    let path = folder.join(&result.id);
    let file = File::options()
        .write(true)
        .create_new(true)
        .mode(0o600)
        .open(&path)?;
    let mut writer = BufWriter::with_capacity(MAX_INLINE_BYTES, &file);
    serde_json::to_writer(&mut writer, result)?;
    writer.flush()?;
    Ok(StoredAnswer::File(
        File::open(&path)?,
        file.metadata()?.len(),
    ))
}

/// A file that cannot be removed now is removed at the server's next start.
fn discard_file(path: &Path) {
    if let Err(error) = fs::remove_file(path)
        && error.kind() != io::ErrorKind::NotFound
    {
        tracing::warn!("could not remove {}: {error}", path.display());
    }
}
