use std::fmt;
use std::time::{Duration, SystemTime};

use serde::{Serialize, Serializer};

use crate::units::HumanDuration;

/// A moment, in milliseconds since 1970. It is written as RFC 3339, in UTC.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, utoipa::ToSchema)]
#[schema(value_type = String, format = DateTime)]
pub struct Time(pub i64);

/// The end of the year 9999, past which RFC 3339 cannot go.
const LATEST: i64 = 253_402_300_799_999;

impl Time {
    pub fn now() -> Self {
        Self(
            SystemTime::UNIX_EPOCH
                .elapsed()
                .unwrap_or_default()
                .as_millis() as i64,
        )
    }

    pub fn plus(self, duration: HumanDuration) -> Self {
        Self(self.0.saturating_add(duration.0.as_millis() as i64))
    }
}

impl fmt::Display for Time {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let time = SystemTime::UNIX_EPOCH + Duration::from_millis(self.0.clamp(0, LATEST) as u64);
        f.pad(&humantime::format_rfc3339_millis(time).to_string())
    }
}

impl Serialize for Time {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}
