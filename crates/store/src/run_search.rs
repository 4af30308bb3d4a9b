//! Finds runs by tenant, outcome and time.

use std::fmt;
use std::str::FromStr;

use rusqlite::{Row, named_params};
use serde::Serialize;
use shutfast_api::{Error, Time, named_enum};
use utoipa::ToSchema;

use crate::database::Store;
use crate::rows::{Table, optional_time_column};

const SELECT: &str = "SELECT id, tenant, sandbox, source, token, profile, started, ended, outcome, \
                      exit_code, substr(code, 1, 400) AS code_start, rowid AS row FROM runs";
const MAX_PREVIEW_CHARS: usize = 120;

named_enum! {
    /// The runs that ended in one way, or in one of several that are alike.
    OutcomeFilter, "outcome" {
        Running = "running" | "pending",
        /// It exited with 0.
        Succeeded = "succeeded",
        /// It exited with another status, or a signal ended it.
        Failed = "failed",
        /// It ran out of time, memory or disk.
        Limit = "limit",
        Timeout = "timeout",
        OutOfMemory = "out_of_memory",
        OutOfDisk = "out_of_disk",
        Cancelled = "cancelled",
        /// It was not approved, or a file could not be given to it.
        Denied = "denied",
        /// It gave no result for any other reason.
        Error = "error",
        Exited = "exited",
        Signaled = "signaled",
    }
}

impl OutcomeFilter {
    pub(crate) fn condition(self) -> String {
        let condition = match self {
            Self::Running => "ended IS NULL",
            Self::Succeeded => "outcome = 'exited' AND exit_code = 0",
            Self::Failed => "outcome IN ('exited', 'signaled') AND exit_code != 0",
            Self::Limit => "outcome IN ('timeout', 'out_of_memory', 'out_of_disk')",
            Self::Error => "exit_code IS NULL AND outcome != 'denied'",
            one => return format!("outcome = '{one}'"),
        };
        condition.into()
    }
}

/// A run that is in progress, or whose answer is still kept.
#[derive(Clone, Debug, Serialize, ToSchema)]
pub struct RunRecord {
    pub id: String,
    pub tenant: String,
    pub sandbox: Option<String>,
    pub source: Option<String>,
    /// The id of the token that asked.
    pub token: Option<String>,
    pub profile: Option<String>,
    #[serde(rename = "started_at")]
    pub started: Time,
    #[serde(rename = "ended_at")]
    pub ended: Option<Time>,
    /// The outcome of its result, or the code of its error. Null until it ends.
    pub outcome: Option<String>,
    pub exit_code: Option<i32>,
    /// It is waiting for memory or a CPU.
    pub queued: bool,
    /// The start of its code on one line, if that is kept.
    pub preview: Option<String>,
}

/// A place in the list of runs, which stays the same as runs come and go.
#[derive(Clone, Copy, Debug)]
pub struct RunCursor {
    started: i64,
    rowid: i64,
}

#[derive(Clone, Debug, Default)]
pub struct RunFilter {
    pub tenant: Option<String>,
    pub sandbox: Option<String>,
    pub outcome: Option<OutcomeFilter>,
    /// Runs that started at this time or later.
    pub since: Option<Time>,
    /// Runs that started before this time.
    pub until: Option<Time>,
    /// The `next` of the previous page.
    pub before: Option<RunCursor>,
}

#[derive(Serialize, ToSchema)]
pub struct RunPage {
    pub runs: Vec<RunRecord>,
    /// How many runs match, on all pages.
    pub total: u32,
    /// Pass this as `before` for the next page. Null on the last one.
    #[schema(value_type = Option<String>)]
    pub next: Option<RunCursor>,
}

impl RunRecord {
    fn read(row: &Row) -> rusqlite::Result<Self> {
        let code_start: Option<String> = row.get("code_start")?;
        Ok(Self {
            id: row.get("id")?,
            tenant: row.get("tenant")?,
            sandbox: row.get("sandbox")?,
            source: row.get("source")?,
            token: row.get("token")?,
            profile: row.get("profile")?,
            started: Time(row.get("started")?),
            ended: optional_time_column(row, "ended")?,
            outcome: row.get("outcome")?,
            exit_code: row.get("exit_code")?,
            // The queue is not stored, so the service fills this in.
            queued: false,
            preview: code_start.as_deref().map(preview),
        })
    }
}

fn preview(code: &str) -> String {
    let one_line = code.split_whitespace().collect::<Vec<_>>().join(" ");
    one_line.chars().take(MAX_PREVIEW_CHARS).collect()
}

impl fmt::Display for RunCursor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}_{}", self.started, self.rowid)
    }
}

impl Serialize for RunCursor {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl FromStr for RunCursor {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        const EXPECTED: &str = "give the `next` of the previous page";
        let (started, rowid) = text.split_once('_').ok_or(EXPECTED)?;
        Ok(Self {
            started: started.parse().map_err(|_| EXPECTED)?,
            rowid: rowid.parse().map_err(|_| EXPECTED)?,
        })
    }
}

impl Store {
    /// With `tenant`, another tenant's run is not found.
    pub fn run(&self, id: &str, tenant: Option<&str>) -> Result<Option<RunRecord>, Error> {
        let sql = format!("{SELECT} WHERE id = ?1 AND (?2 IS NULL OR tenant = ?2)");
        self.read(|reader| {
            let mut query = reader.prepare_cached(&sql)?;
            self.decoder
                .first(Table::Runs, query.query((id, tenant))?, RunRecord::read)
        })
    }

    /// Up to `limit` of the runs that match, newest first.
    pub fn runs(&self, filter: &RunFilter, limit: u32) -> Result<RunPage, Error> {
        let outcome = filter.outcome.map_or("1".into(), OutcomeFilter::condition);
        let matching = format!(
            "FROM runs INDEXED BY runs_by_start WHERE started >= :since AND started < :until \
             AND (:tenant IS NULL OR tenant = :tenant) AND (:sandbox IS NULL OR sandbox = :sandbox) \
             AND {outcome}"
        );
        let count = format!("SELECT count(*) {matching}");
        let list = format!(
            "{SELECT} WHERE rowid IN (SELECT rowid {matching} AND (started, rowid) < (:started, :rowid) \
             ORDER BY started DESC, rowid DESC LIMIT :limit + 1) ORDER BY started DESC, rowid DESC"
        );
        let since = filter.since.map_or(i64::MIN, |time| time.0);
        let until = filter.until.map_or(i64::MAX, |time| time.0);
        let before = filter.before.unwrap_or(RunCursor {
            started: i64::MAX,
            rowid: i64::MAX,
        });
        let shared = named_params! {
            ":since": since, ":until": until, ":tenant": filter.tenant, ":sandbox": filter.sandbox,
        };
        let paging =
            named_params! { ":started": before.started, ":rowid": before.rowid, ":limit": limit };
        self.search(|reader| {
            let total = reader
                .prepare_cached(&count)?
                .query_row(shared, |row| row.get(0))?;
            let mut query = reader.prepare_cached(&list)?;
            let mut rows = query.query(&*[shared, paging].concat())?;
            let mut page = RunPage {
                runs: Vec::new(),
                total,
                next: None,
            };
            // An unreadable row keeps its place in the page, or it would pass for the end of the list.
            let mut last = before;
            for _ in 0..limit {
                let Some(row) = rows.next()? else {
                    return Ok(page);
                };
                last = RunCursor {
                    started: row.get("started")?,
                    rowid: row.get("row")?,
                };
                match RunRecord::read(row) {
                    Ok(run) => page.runs.push(run),
                    Err(cause) => drop(self.decoder.report(Table::Runs, row, cause)?),
                }
            }
            page.next = rows.next()?.map(|_| last);
            Ok(page)
        })
    }
}
