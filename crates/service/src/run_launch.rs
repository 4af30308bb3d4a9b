//! What a run was started with, as the list of runs shows it.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use shutfast_api::Error;
use shutfast_protocol::TerminalSize;
use utoipa::ToSchema;

/// A terminal's size, in characters.
#[derive(Clone, Copy, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields, default)]
pub struct Terminal {
    pub rows: u16,
    pub columns: u16,
}

impl Default for Terminal {
    fn default() -> Self {
        Self {
            rows: 24,
            columns: 80,
        }
    }
}

impl Terminal {
    pub(crate) fn checked_size(self) -> Result<TerminalSize, Error> {
        let Self { rows, columns } = self;
        if rows == 0 || columns == 0 {
            return Err(Error::invalid(
                "a terminal cannot have 0 `rows` or `columns`",
                "give a size such as 24 by 80",
            ));
        }
        Ok(TerminalSize { rows, columns })
    }
}

/// What a run was started with, which only its own tenant is shown.
#[derive(Clone, Default)]
pub struct RunLaunch {
    pub name: Option<String>,
    /// Null for `code` and a `message`.
    pub command: Option<Vec<String>>,
    pub cwd: Option<String>,
    /// Its present size, if it has one.
    pub terminal: Option<Terminal>,
    /// The request's own variables. `/v1` does not list them, since they may be secrets.
    pub env: BTreeMap<String, String>,
}
