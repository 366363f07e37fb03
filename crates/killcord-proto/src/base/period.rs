//! The length of a budget's windows, and their places in the UTC calendar.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use time::UtcDateTime;

use crate::base::time::{WallTime, parse_duration};

const DAY: u64 = 24 * 3600;
/// 1970 began on a Thursday.
const SINCE_MONDAY: u64 = 3 * DAY;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub enum Period {
    /// They divide a day.
    Seconds(u64),
    Week,
    Month,
}

impl Period {
    pub fn longest(self) -> Duration {
        Duration::from_secs(match self {
            Self::Seconds(seconds) => seconds,
            Self::Week => 7 * DAY,
            Self::Month => 31 * DAY,
        })
    }

    /// The start of the window that `time` is in.
    pub fn start(self, time: WallTime) -> WallTime {
        let seconds = time.since(WallTime::default()).as_secs();
        let into_window = match self {
            Self::Seconds(length) => seconds % length,
            Self::Week => (seconds + SINCE_MONDAY) % (7 * DAY),
            Self::Month => {
                let date = UtcDateTime::from_unix_timestamp(seconds.cast_signed());
                u64::from(date.map_or(0, |date| date.day() - 1)) * DAY + seconds % DAY
            }
        };
        WallTime::from_unix(Duration::from_secs(seconds.saturating_sub(into_window)))
    }

    /// The end of the window that has this start.
    pub fn end(self, start: WallTime) -> WallTime {
        self.start(start.after(self.longest()))
    }
}

impl FromStr for Period {
    type Err = String;

    fn from_str(typed: &str) -> Result<Self, String> {
        let word = typed.to_ascii_lowercase().replace(char::is_whitespace, "");
        let counted = if word.starts_with(char::is_alphabetic) { format!("1{word}") } else { word };
        if ["1mo", "1month"].contains(&counted.as_str()) {
            return Ok(Self::Month);
        }
        match parse_duration(&counted)
            .ok()
            .filter(|it| it.subsec_nanos() == 0)
            .map(|it| it.as_secs())
        {
            Some(seconds) if seconds == 7 * DAY => Ok(Self::Week),
            Some(seconds) if DAY.is_multiple_of(seconds) => Ok(Self::Seconds(seconds)),
            _ => Err(format!(
                "{typed:?} is not a window of the calendar; give 1mo, 1w, or whole seconds that divide a day, such as 1d, 1h or 15m"
            )),
        }
    }
}

impl fmt::Display for Period {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Month => f.write_str("1mo"),
            Self::Week => f.write_str("1w"),
            Self::Seconds(DAY) => f.write_str("1d"),
            Self::Seconds(seconds) if seconds % 3600 == 0 => write!(f, "{}h", seconds / 3600),
            Self::Seconds(seconds) if seconds % 60 == 0 => write!(f, "{}m", seconds / 60),
            Self::Seconds(seconds) => write!(f, "{seconds}s"),
        }
    }
}

impl TryFrom<String> for Period {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl From<Period> for String {
    fn from(period: Period) -> Self {
        period.to_string()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn windows_follow_the_calendar() {
        let time: WallTime = serde_json::from_str("\"2028-02-17T13:50:07.250Z\"").unwrap();
        for (typed, start, end) in [
            ("15M", "02-17T13:45", "02-17T14:00"),
            (" hour\n", "02-17T13:00", "02-17T14:00"),
            ("24h", "02-17T00:00", "02-18T00:00"),
            ("1 week", "02-14T00:00", "02-21T00:00"),
            ("1mo", "02-01T00:00", "03-01T00:00"),
        ] {
            let period: Period = typed.parse().unwrap();
            let found = [period.start(time), period.end(period.start(time))];
            assert_eq!(
                found.map(|it| it.to_string()),
                [start, end].map(|it| format!("2028-{it}:00.000Z"))
            );
            assert_eq!(period.to_string().parse(), Ok(period));
        }
        for typed in ["", "0s", "500ms", "7m", "2d", "5", "2mo"] {
            assert!(typed.parse::<Period>().is_err(), "{typed}");
        }
    }
}
