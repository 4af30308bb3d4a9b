//! The code that is kept with a run. Its input, variables and files are never kept, since they often hold secrets.

use rusqlite::{Connection, Row};
use serde::{Deserialize, Serialize};
use shutfast_api::text::command_line;
use shutfast_api::{Error, Language};
use utoipa::ToSchema;

use crate::database::{Flush, Store};
use crate::errors::QueryResult;
use crate::rows::Table;

/// A run's row is written again when it ends, so longer code is cut.
const MAX_CODE_BYTES: usize = 256 << 10;
const MAX_ARGUMENT_BYTES: usize = 16 << 10;
/// Code is removed in batches, so that new runs can be recorded in between.
const MAX_FORGOTTEN_AT_ONCE: usize = 256;

#[derive(Clone, Debug, PartialEq, Serialize, ToSchema)]
pub struct KeptCode {
    /// A language, `command` or `message`.
    pub kind: String,
    /// The code or the message, or the command as it would be typed.
    pub text: String,
    /// The arguments of code, as they would be typed.
    pub arguments: Option<String>,
    /// Only the start was kept.
    pub truncated: bool,
}

/// The fields of a stored request that hold its code.
#[derive(Deserialize)]
struct RequestedCode {
    command: Option<Vec<String>>,
    code: Option<String>,
    message: Option<String>,
    language: Option<Language>,
    args: Option<Vec<String>>,
}

impl KeptCode {
    /// Takes the request's fields of these names.
    pub fn new(
        command: Option<&[String]>,
        code: Option<&str>,
        message: Option<&str>,
        language: Option<Language>,
        args: Option<&[String]>,
    ) -> Self {
        let command = command.map(command_line).unwrap_or_default();
        let (kind, text) = match (code, message) {
            (Some(code), _) => (language.unwrap_or(Language::Python).name(), code),
            (_, Some(message)) => ("message", message),
            _ => ("command", command.as_str()),
        };
        let arguments = args.map(command_line).unwrap_or_default();
        Self {
            kind: kind.into(),
            text: start_of(text, MAX_CODE_BYTES),
            arguments: (!arguments.is_empty()).then(|| start_of(&arguments, MAX_ARGUMENT_BYTES)),
            truncated: text.len() > MAX_CODE_BYTES || arguments.len() > MAX_ARGUMENT_BYTES,
        }
    }

    /// `None` if the approval's request cannot be read, which must not keep it from being settled.
    pub(crate) fn of_approval(connection: &Connection, id: &str) -> QueryResult<Option<Self>> {
        let parse = |row: &Row| {
            let text = row.get_ref(0)?.as_str().unwrap_or_default();
            Ok(serde_json::from_str::<RequestedCode>(text).ok())
        };
        let request =
            connection.query_row("SELECT request FROM approvals WHERE id = ?", [id], parse)?;
        Ok(request.map(|request| {
            Self::new(
                request.command.as_deref(),
                request.code.as_deref(),
                request.message.as_deref(),
                request.language,
                request.args.as_deref(),
            )
        }))
    }

    /// What it takes of its tenant's storage.
    pub(crate) fn bytes(&self) -> usize {
        self.text.len() + self.arguments.as_ref().map_or(0, String::len)
    }

    fn read(row: &Row) -> rusqlite::Result<Self> {
        Ok(Self {
            kind: row.get("code_kind")?,
            text: row.get("code")?,
            arguments: row.get("code_arguments")?,
            truncated: row.get("code_is_cut")?,
        })
    }
}

fn start_of(text: &str, max_bytes: usize) -> String {
    let mut end = text.len().min(max_bytes);
    while !text.is_char_boundary(end) {
        end -= 1;
    }
    text[..end].to_owned()
}

impl Store {
    /// The code of one of the tenant's runs, if it was kept.
    pub fn run_code(&self, id: &str, tenant: &str) -> Result<Option<KeptCode>, Error> {
        let sql = "SELECT id, code_kind, code, code_arguments, code_is_cut, rowid AS row FROM runs \
                   WHERE id = ? AND tenant = ? AND code_kind IS NOT NULL";
        self.read(|reader| {
            let mut query = reader.prepare_cached(sql)?;
            self.decoder
                .first(Table::Runs, query.query([id, tenant])?, KeptCode::read)
        })
    }

    /// Removes the code of every run, and the request of every settled approval.
    pub fn forget_code(&self) -> Result<(), Error> {
        self.update_each(
            "SELECT rowid FROM runs WHERE code_bytes > 0",
            "UPDATE runs SET code_kind = NULL, code_is_cut = NULL, code_arguments = NULL, \
             code = NULL, code_bytes = 0 WHERE rowid = ?",
        )?;
        // The findings quote commands, and a request that was too large to keep still has them.
        self.update_each(
            "SELECT rowid FROM approvals WHERE settled = 1 AND (octet_length(request) > 0 OR \
             iif(json_valid(question), json_array_length(question, '$.findings'), 0))",
            "UPDATE approvals SET request = NULL, question = iif(json_valid(question), \
             json_set(question, '$.findings', json('[]')), question) WHERE rowid = ? AND settled = 1",
        )
    }

    /// Runs `update` for each rowid that `select` gives.
    fn update_each(&self, select: &str, update: &str) -> Result<(), Error> {
        let rowids: Vec<i64> = self.read(|reader| {
            let mut query = reader.prepare_cached(select)?;
            let rowids = query.query_map([], |row| row.get(0))?;
            Ok(rowids.collect::<Result<_, _>>()?)
        })?;
        for batch in rowids.chunks(MAX_FORGOTTEN_AT_ONCE) {
            self.write(Flush::AtCheckpoint, |transaction| {
                let mut update = transaction.prepare_cached(update)?;
                for rowid in batch {
                    update.execute([rowid])?;
                }
                Ok(())
            })?;
        }
        Ok(())
    }
}
