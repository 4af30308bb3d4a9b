use std::fmt;
use std::str::FromStr;
use std::time::{Duration, SystemTime};

use serde::{Serialize, Serializer};

use crate::text::quoted;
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

/// Reads a date, a date and a time, or how long ago. It is in UTC unless it gives an offset.
impl FromStr for Time {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let given = text.trim().to_ascii_uppercase();
        let ago = given.strip_suffix(" AGO").unwrap_or(&given);
        // A bare number would be taken for seconds, though it may be meant as a year.
        if ago.ends_with(char::is_alphabetic)
            && let Ok(ago) = ago.to_ascii_lowercase().parse::<HumanDuration>()
        {
            return Ok(Self(Self::now().0 - ago.0.as_millis() as i64));
        }
        parse_date(&given).ok_or_else(|| {
            format!(
                "{} is not a time; write it like 2026-01-31, 2026-01-31T14:00+01:00, or 24h for that long ago",
                quoted(text)
            )
        })
    }
}

fn parse_date(text: &str) -> Option<Time> {
    let (date, clock) = text.split_once(['T', ' ']).unwrap_or((text, "00:00"));
    // In a URL's query, an unescaped `+` arrives as a space.
    let (clock, offset_minutes) = match (clock.split_once(['+', ' ']), clock.split_once('-')) {
        (_, Some((clock, offset))) => (clock.trim_end(), -minutes(offset)?),
        (Some((clock, offset)), _) => (clock, minutes(offset)?),
        _ => (clock.trim_end_matches('Z'), 0),
    };
    let seconds = if clock.len() == "00:00".len() {
        ":00"
    } else {
        ""
    };
    let time = humantime::parse_rfc3339(&format!("{date}T{clock}{seconds}Z")).ok()?;
    let since_1970 = time.duration_since(SystemTime::UNIX_EPOCH).ok()?;
    Some(Time(
        since_1970.as_millis() as i64 - offset_minutes * 60_000,
    ))
}

/// The minutes in an offset such as `01:00` or `0100`.
fn minutes(offset: &str) -> Option<i64> {
    let digits = offset.trim_start_matches('+').replace(':', "");
    let number: u16 = digits.parse().ok().filter(|_| digits.len() == 4)?;
    Some((number / 100 * 60 + number % 100).into())
}

impl Serialize for Time {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn times_are_read_as_people_write_them() {
        for text in [
            "2026-01-31",
            "2026-01-31 00:00",
            "2026-01-31t00:00:00.000z",
            "2026-01-31T01:30+01:30",
            "2026-01-31T01:00:00 01:00",
            "2026-01-30 19:00:00 -0500",
        ] {
            let time: Time = text.parse().unwrap();
            assert_eq!(time.to_string(), "2026-01-31T00:00:00.000Z", "{text}");
        }
        assert!("2h ago".parse::<Time>().unwrap() < "1h".parse().unwrap());
        for text in ["", "2026", "2026-13-01", "soon", "2026-01-31T00:00+1"] {
            assert!(text.parse::<Time>().is_err(), "{text}");
        }
    }
}
