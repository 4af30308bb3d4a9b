//! Sizes, times and counts, as people write them. None of them can be zero.

use std::fmt;
use std::marker::PhantomData;
use std::str::FromStr;
use std::time::Duration;

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use crate::text::quoted;

/// A number of bytes. Every unit is a power of 1024, however it is spelled.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Size(pub u64);

/// A length of time, in whole milliseconds. A bare number is seconds, and `none` is [`HumanDuration::MAX`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct HumanDuration(pub Duration);

/// A whole number of things.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Count(pub u32);

/// A share of the processors, in thousandths of one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Cpus(pub u32);

const SIZE_UNITS: [(char, u32); 4] = [('T', 40), ('G', 30), ('M', 20), ('K', 10)];
const TIME_UNITS: [(&str, u64); 4] = [
    ("d", 86_400_000),
    ("h", 3_600_000),
    ("m", 60_000),
    ("s", 1000),
];

/// The ways in which people and languages write that there is no limit.
const NO_LIMIT: [&str; 6] = ["none", "unlimited", "never", "off", "inf", "infinity"];

fn means_no_limit(text: &str) -> bool {
    NO_LIMIT.contains(&text.trim().to_ascii_lowercase().as_str())
}

/// Splits a leading decimal number from what follows it.
fn leading_number(text: &str) -> Option<(f64, &str)> {
    let end = text
        .find(|c: char| !c.is_ascii_digit() && c != '.' && c != '_')
        .unwrap_or(text.len());
    let number = text[..end].replace('_', "").parse().ok()?;
    Some((number, text[end..].trim_start()))
}

/// Describes one unit's values, to check them and to explain a mistake.
struct UnitRange {
    noun: &'static str,
    example: &'static str,
    max: u64,
    max_text: &'static str,
}

impl UnitRange {
    /// Rounds the amount that was parsed from `text`, and checks that it lies between 1 and the maximum.
    fn check(&self, text: &str, parsed: Option<f64>) -> Result<u64, String> {
        let Self {
            noun,
            example,
            max,
            max_text,
        } = self;
        let wants_no_limit = means_no_limit(text);
        let text = quoted(text);
        match parsed.map(f64::round) {
            None if wants_no_limit => Err(format!(
                "{text} is not {noun}; write it like {example}, or waive `memory`, `pids`, `disk` or `cpu` to lift that limit"
            )),
            None => Err(format!("{text} is not {noun}; write it like {example}")),
            Some(value) if value < 1.0 => Err(format!(
                "{text} is zero, which allows nothing; write a larger value, like {example}"
            )),
            Some(value) if value > *max as f64 => {
                Err(format!("{text} is too large; the most is {max_text}"))
            }
            Some(value) => Ok(value as u64),
        }
    }
}

impl FromStr for Size {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let upper = text.trim().to_ascii_uppercase();
        let bytes = leading_number(&upper).and_then(|(number, unit)| {
            if matches!(unit, "" | "B" | "BYTES") {
                return Some(number);
            }
            let (letter, shift) = SIZE_UNITS
                .into_iter()
                .find(|(letter, _)| unit.starts_with(*letter))?;
            matches!(&unit[letter.len_utf8()..], "" | "B" | "I" | "IB")
                .then(|| number * (1u64 << shift) as f64)
        });
        let range = UnitRange {
            noun: "a size",
            example: "512M or 1.5G",
            max: 1 << 50,
            max_text: "1024T",
        };
        range.check(text, bytes).map(Size)
    }
}

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match SIZE_UNITS
            .into_iter()
            .find(|(_, shift)| self.0 > 0 && self.0.is_multiple_of(1 << shift))
        {
            Some((letter, shift)) => write!(f, "{}{letter}", self.0 >> shift),
            None => write!(f, "{}B", self.0),
        }
    }
}

fn milliseconds(text: &str) -> Option<f64> {
    let (mut number, mut rest) = leading_number(text)?;
    if rest.is_empty() {
        return Some(number * 1000.0);
    }
    let mut total = 0.0;
    loop {
        let end = rest
            .find(|c: char| !c.is_ascii_alphabetic())
            .unwrap_or(rest.len());
        let unit_ms = match &rest[..end] {
            "ms" | "msec" | "millisecond" | "milliseconds" => 1.0,
            "s" | "sec" | "secs" | "second" | "seconds" => 1e3,
            "m" | "min" | "mins" | "minute" | "minutes" => 60e3,
            "h" | "hr" | "hrs" | "hour" | "hours" => 3600e3,
            "d" | "day" | "days" => 86400e3,
            "w" | "week" | "weeks" => 7.0 * 86400e3,
            "y" | "yr" | "yrs" | "year" | "years" => 365.0 * 86400e3,
            _ => return None,
        };
        total += number * unit_ms;
        if end == rest.len() {
            return Some(total);
        }
        (number, rest) = leading_number(rest[end..].trim_start())?;
    }
}

impl HumanDuration {
    /// The longest that can be read, and so the longest that may be stored. It also stands for "no limit".
    pub const MAX: Self = Self(Duration::from_secs(36_500 * 86_400));
}

impl FromStr for HumanDuration {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if means_no_limit(text) {
            return Ok(Self::MAX);
        }
        let parsed = milliseconds(&text.trim().to_ascii_lowercase());
        let range = UnitRange {
            noun: "a length of time",
            example: "30s, 5m or 1h30m, or `none` for no limit",
            max: Self::MAX.0.as_millis() as u64,
            max_text: "36500d",
        };
        let ms = range.check(text, parsed)?;
        Ok(Self(Duration::from_millis(ms)))
    }
}

impl fmt::Display for HumanDuration {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ms = self.0.as_millis() as u64;
        // Up to two minutes, seconds read better: the default is known as 60s.
        let fits =
            |(unit, size): &(&str, u64)| ms.is_multiple_of(*size) && (*unit == "s" || ms > 120_000);
        match TIME_UNITS.into_iter().find(fits) {
            Some((unit, size)) => write!(f, "{}{unit}", ms / size),
            None => write!(f, "{ms}ms"),
        }
    }
}

fn bare_number(text: &str) -> Option<f64> {
    leading_number(text.trim())
        .filter(|(_, rest)| rest.is_empty())
        .map(|(number, _)| number)
}

impl FromStr for Count {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let whole = bare_number(text).filter(|number| number.fract() == 0.0);
        let range = UnitRange {
            noun: "a whole number",
            example: "256",
            max: 4_000_000,
            max_text: "4000000",
        };
        Ok(Self(range.check(text, whole)? as u32))
    }
}

impl fmt::Display for Count {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl FromStr for Cpus {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let thousandths = bare_number(text).map(|number| number * 1000.0);
        let range = UnitRange {
            noun: "a number of CPUs",
            example: "2 or 0.5",
            max: 4_096_000,
            max_text: "4096",
        };
        Ok(Self(range.check(text, thousandths)? as u32))
    }
}

impl fmt::Display for Cpus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (f64::from(self.0) / 1000.0).fmt(f)
    }
}

/// Reads a number or a string through the type's own parser, so both get the same checks.
struct NumberOrText<T>(PhantomData<T>);

impl<T: FromStr<Err = String>> de::Visitor<'_> for NumberOrText<T> {
    type Value = T;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a number, or a string such as \"512M\" or \"30s\"")
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<T, E> {
        text.parse().map_err(E::custom)
    }

    fn visit_i64<E: de::Error>(self, number: i64) -> Result<T, E> {
        self.visit_str(&number.to_string())
    }

    fn visit_u64<E: de::Error>(self, number: u64) -> Result<T, E> {
        self.visit_str(&number.to_string())
    }

    fn visit_f64<E: de::Error>(self, number: f64) -> Result<T, E> {
        self.visit_str(&number.to_string())
    }
}

macro_rules! serde_as {
    ($($unit:ty as $name:literal, $help:literal => $written:expr,)+) => {$(
        impl<'de> Deserialize<'de> for $unit {
            fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                deserializer.deserialize_any(NumberOrText(PhantomData))
            }
        }

        impl utoipa::PartialSchema for $unit {
            fn schema() -> utoipa::openapi::RefOr<utoipa::openapi::Schema> {
                use utoipa::openapi::Type::{Number, String};
                let either = utoipa::openapi::schema::SchemaType::from_iter([Number, String]);
                utoipa::openapi::ObjectBuilder::new().schema_type(either).description(Some($help)).into()
            }
        }

        impl utoipa::ToSchema for $unit {
            fn name() -> std::borrow::Cow<'static, str> {
                $name.into()
            }
        }

        impl Serialize for $unit {
            fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                $written(self).serialize(serializer)
            }
        }
    )+};
}

serde_as! {
    Size as "Size", "Bytes, or text such as `512M`" => Size::to_string,
    HumanDuration as "Duration", "Seconds, or text such as `500ms` or `10m`" => HumanDuration::to_string,
    Count as "Count", "A whole number" => |count: &Count| count.0,
    Cpus as "Cpus", "CPUs' worth of time, such as 0.5" => |cpus: &Cpus| f64::from(cpus.0) / 1000.0,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_parse_in_every_usual_spelling() {
        for text in [
            "512M",
            "512mb",
            "512 MiB",
            " 512Mi ",
            "0.5G",
            "536_870_912",
            "524288 kB",
            "512\u{a0}MB",
        ] {
            assert_eq!(text.parse(), Ok(Size(512 << 20)), "{text}");
        }
    }

    #[test]
    fn bad_sizes_are_named() {
        for text in [
            "",
            "M",
            "1,5G",
            "-1G",
            "1e9",
            "12 parsecs",
            "1GG",
            "1.2.3M",
            "0",
            "0.0G",
            "9999999T",
        ] {
            assert!(
                text.parse::<Size>()
                    .unwrap_err()
                    .contains(&format!("`{text}`")),
                "{text}"
            );
        }
    }

    #[test]
    fn times_parse_in_every_usual_spelling() {
        for text in ["90", "90s", "1.5m", "1m30s", "1 MIN 30 sec", "90000ms"] {
            assert_eq!(
                text.parse(),
                Ok(HumanDuration(Duration::from_secs(90))),
                "{text}"
            );
        }
        for (text, same) in [("2w", "14d"), ("1 year", "365d")] {
            assert_eq!(text.parse(), Ok(same.parse::<HumanDuration>().unwrap()));
        }
        for text in ["", "0s", "1m30", "soon", "1:30", "1s!", "99999d"] {
            assert!(text.parse::<HumanDuration>().is_err(), "{text}");
        }
    }

    #[test]
    fn only_a_time_can_be_none() {
        for text in ["none", " None ", "unlimited", "inf"] {
            assert_eq!(text.parse(), Ok(HumanDuration::MAX), "{text}");
            assert!(text.parse::<Size>().unwrap_err().contains("waive"));
        }
    }

    #[test]
    fn printed_values_parse_back() {
        for text in ["1G", "1536M", "1000B"] {
            assert_eq!(text.parse::<Size>().unwrap().to_string(), text);
        }
        for text in ["60s", "5m", "2h", "1500ms", "7d"] {
            assert_eq!(text.parse::<HumanDuration>().unwrap().to_string(), text);
        }
        assert_eq!(
            HumanDuration::MAX.to_string().parse(),
            Ok(HumanDuration::MAX)
        );
        assert_eq!("0.5".parse::<Cpus>().unwrap().to_string(), "0.5");
    }

    #[test]
    fn counts_are_whole_and_positive() {
        assert_eq!("256".parse(), Ok(Count(256)));
        assert!(
            ["0", "1.5", "-3", "many"]
                .iter()
                .all(|text| text.parse::<Count>().is_err())
        );
    }
}
