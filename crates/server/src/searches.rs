//! The query parameters with which the API and the console search for runs.

use std::fmt::Display;
use std::str::FromStr;

use shutfast_api::{Error, named_enum};
use shutfast_policy::check_tenant;
use shutfast_store::RunFilter;

use crate::query::Query;

const MINUTE_MS: i64 = 60_000;

named_enum! {
    /// How far back statistics go.
    StatisticsRange, "range" {
        Hour = "1h",
        Day = "24h" | "1d",
        Week = "7d",
    }
}

impl StatisticsRange {
    /// The length of its intervals in milliseconds, and their number.
    pub fn intervals(self) -> (i64, i64) {
        match self {
            Self::Hour => (MINUTE_MS, 60),
            Self::Day => (30 * MINUTE_MS, 48),
            Self::Week => (180 * MINUTE_MS, 56),
        }
    }
}

impl Query {
    /// A blank value counts as absent, since a form sends the fields that were left empty.
    pub fn filled<T: FromStr<Err: Display>>(&self, name: &str) -> Result<Option<T>, Error> {
        match self.value::<String>(name)? {
            Some(text) if !text.trim().is_empty() => self.value(name),
            _ => Ok(None),
        }
    }

    /// Without the spaces that come with a pasted name.
    pub fn trimmed(&self, name: &str) -> Result<Option<String>, Error> {
        Ok(self.filled::<String>(name)?.map(|text| text.trim().into()))
    }

    pub fn tenant(&self) -> Result<Option<String>, Error> {
        let tenant = self.trimmed("tenant")?;
        if let Some(name) = &tenant {
            check_tenant(name)?;
        }
        Ok(tenant)
    }

    pub fn range(&self) -> Result<StatisticsRange, Error> {
        Ok(self.filled("range")?.unwrap_or(StatisticsRange::Day))
    }

    pub fn run_filter(&self) -> Result<RunFilter, Error> {
        Ok(RunFilter {
            tenant: self.tenant()?,
            sandbox: self.trimmed("sandbox")?,
            outcome: self.filled("outcome")?,
            since: self.filled("since")?,
            until: self.filled("until")?,
            before: self.filled("before")?,
        })
    }
}
