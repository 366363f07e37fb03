//! How much of a budget's unit.

use std::fmt;
use std::ops::{Add, AddAssign, Div, Mul, Sub, SubAssign};
use std::str::FromStr;

use serde::{Deserialize, Serialize};

/// In millionths, so that sums of money are exact. Its arithmetic saturates.
#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Hash,
    Serialize,
    Deserialize,
    schemars::JsonSchema,
)]
#[serde(transparent)]
pub struct Amount(u64);

const MILLION: u64 = 1_000_000;
const MOST: f64 = 1e12;

impl Amount {
    pub const ZERO: Self = Self(0);
    pub const LEAST: Self = Self(1);
    pub const ONE: Self = Self(MILLION);

    pub const fn whole(units: u64) -> Self {
        Self(units.saturating_mul(MILLION))
    }

    /// What is above zero stays so, however small it is.
    pub fn new(units: f64) -> Result<Self, String> {
        if !(0.0..=MOST).contains(&units) {
            return Err(format!("an amount is a number from 0 to {MOST}, not {units}"));
        }
        let fraction = Self((units.fract() * MILLION as f64).round() as u64);
        Ok((Self::whole(units as u64) + fraction).max(Self(u64::from(units > 0.0))))
    }

    pub fn units(self) -> f64 {
        self.0 as f64 / MILLION as f64
    }

    pub fn is_zero(self) -> bool {
        self == Self::ZERO
    }

    pub fn rounded_down(self) -> Self {
        Self::whole(self.0 / MILLION)
    }
}

impl Add for Amount {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self(self.0.saturating_add(other.0))
    }
}

impl Sub for Amount {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        Self(self.0.saturating_sub(other.0))
    }
}

impl AddAssign for Amount {
    fn add_assign(&mut self, other: Self) {
        *self = *self + other;
    }
}

impl SubAssign for Amount {
    fn sub_assign(&mut self, other: Self) {
        *self = *self - other;
    }
}

impl Mul<u64> for Amount {
    type Output = Self;

    fn mul(self, times: u64) -> Self {
        Self(self.0.saturating_mul(times))
    }
}

impl Div<u64> for Amount {
    type Output = Self;

    fn div(self, parts: u64) -> Self {
        Self(self.0 / parts)
    }
}

impl fmt::Display for Amount {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let digits = format!("{}.{:06}", self.0 / MILLION, self.0 % MILLION);
        f.pad(digits.trim_end_matches('0').trim_end_matches('.'))
    }
}

impl FromStr for Amount {
    type Err = String;

    /// A comma is refused, since half the world would mean a decimal point by it.
    fn from_str(typed: &str) -> Result<Self, String> {
        let number = typed.trim().replace('_', "").parse();
        Self::new(number.map_err(|_| {
            format!("{typed:?} is not a number such as 200 or 12.5; write no comma, and no unit")
        })?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn amounts_read_as_people_type_them() {
        for (typed, shown) in [
            (" 200\r\n", "200"),
            ("0.10", "0.1"),
            ("1_000", "1000"),
            ("1e12", "1000000000000"),
            ("1e-9", "0.000001"),
            ("0", "0"),
        ] {
            assert_eq!(typed.parse::<Amount>().unwrap().to_string(), shown);
        }
        for typed in ["", "-1", "1,5", "$5", "nan", "inf", "1e13"] {
            assert!(typed.parse::<Amount>().is_err(), "{typed}");
        }
    }
}
