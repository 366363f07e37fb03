//! The two kinds of time. Only [`BootTime`] decides anything.

use std::fmt;
use std::ops::Add;
use std::time::{Duration, UNIX_EPOCH};

use serde::{Deserialize, Deserializer, Serialize, Serializer};

const YEAR: Duration = Duration::from_secs(365 * 24 * 3600);

/// A reading of one machine's boot clock, which keeps counting while that machine is suspended.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub struct BootTime(u64);

impl BootTime {
    /// For a timer: due whatever the clock reads.
    pub const AT_ONCE: Self = Self(0);
    pub const NEVER: Self = Self(u64::MAX);

    #[inline]
    pub const fn from_nanos(nanos: u64) -> Self {
        Self(nanos)
    }

    #[inline]
    pub const fn nanos(self) -> u64 {
        self.0
    }

    /// Zero if `earlier` is in fact later.
    pub fn since(self, earlier: Self) -> Duration {
        Duration::from_nanos(self.0.saturating_sub(earlier.0))
    }

    pub fn before(self, span: Duration) -> Self {
        if self == Self::NEVER { self } else { Self(self.0.saturating_sub(nanos(span))) }
    }
}

impl Add<Duration> for BootTime {
    type Output = Self;

    fn add(self, span: Duration) -> Self {
        Self(self.0.saturating_add(nanos(span)))
    }
}

fn nanos(span: Duration) -> u64 {
    u64::try_from(span.as_nanos()).unwrap_or(u64::MAX)
}

pub fn micros(span: Duration) -> u64 {
    nanos(span) / 1000
}

pub fn millis(span: Duration) -> u64 {
    u64::try_from(span.as_millis()).unwrap_or(u64::MAX)
}

/// How long to wait to be sure that `span` has passed on another machine. Time daemons slew each
/// clock by up to 10% either way, and 1.1 / 0.9 rounds up to 1.25.
pub fn wait_out(span: Duration) -> Duration {
    span + span / 4
}

/// Milliseconds since 1970, written as RFC 3339. For the audit log, and to state when
/// something ends.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, schemars::JsonSchema,
)]
pub struct WallTime(#[schemars(with = "String")] u64);

impl WallTime {
    pub fn from_unix(since_1970: Duration) -> Self {
        const END_OF_YEAR_9999: u64 = 253_402_300_799_999;
        Self(millis(since_1970).min(END_OF_YEAR_9999))
    }

    pub fn since(self, earlier: Self) -> Duration {
        Duration::from_millis(self.0.saturating_sub(earlier.0))
    }

    pub fn before(self, span: Duration) -> Self {
        Self(self.0.saturating_sub(millis(span)))
    }

    pub fn after(self, span: Duration) -> Self {
        Self::from_unix(Duration::from_millis(self.0).saturating_add(span))
    }
}

impl fmt::Display for WallTime {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        humantime::format_rfc3339_millis(UNIX_EPOCH + Duration::from_millis(self.0)).fmt(f)
    }
}

impl Serialize for WallTime {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for WallTime {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let text = String::deserialize(deserializer)?;
        let time = humantime::parse_rfc3339(&text).map_err(serde::de::Error::custom)?;
        Ok(Self::from_unix(time.duration_since(UNIX_EPOCH).unwrap_or_default()))
    }
}

/// Both of a controller's clocks, read together.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Now {
    pub boot: BootTime,
    pub wall: WallTime,
}

/// Reads a duration as people type it: `500ms`, `5s`, `1h30m`, in either letter case.
pub fn parse_duration(text: &str) -> Result<Duration, String> {
    // Lower case also keeps `5M` from meaning five months.
    match humantime::parse_duration(&text.trim().to_ascii_lowercase()) {
        Ok(span) if span <= 100 * YEAR => Ok(span),
        Ok(_) => Err(format!("{text:?} is longer than 100 years")),
        Err(error) => {
            Err(format!("{text:?} is not a duration such as 500ms, 5s or 1h30m: {error}"))
        }
    }
}

/// Reads how long a pause or a token is to last.
pub fn lifetime(span: Duration) -> Result<Duration, String> {
    if span < Duration::from_secs(1) || span > 100 * YEAR {
        return Err("it must last from a second to 100 years".into());
    }
    Ok(span)
}

/// Writes a duration to the precision that a person reads.
pub fn format_duration(span: Duration) -> String {
    match span.as_secs() {
        0 if span.as_millis() < 100 => format!("{:.1}ms", span.as_secs_f64() * 1e3),
        0 => format!("{}ms", span.as_millis()),
        1..60 if span.subsec_millis() > 0 => format!("{:.1}s", span.as_secs_f64()),
        seconds => humantime::format_duration(Duration::from_secs(seconds)).to_string(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn durations_read_as_people_type_them() {
        for (text, ms) in [("500ms", 500), (" 5S\r\n", 5000), ("5M", 300_000), ("1.5s", 1500)] {
            assert_eq!(parse_duration(text), Ok(Duration::from_millis(ms)), "{text}");
        }
        assert_eq!(parse_duration("1h30m"), Ok(Duration::from_secs(5400)));
        for text in ["5", "", "-1s", "soon", "500000000years"] {
            assert!(parse_duration(text).is_err(), "{text}");
        }
    }
}
