//! Numbers and identifiers, each its own type so that swapping two does not compile.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use sha2::{Digest as _, Sha256};

macro_rules! counter {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[derive(Serialize, Deserialize, schemars::JsonSchema)]
        #[serde(transparent)]
        pub struct $name(pub u64);

        impl $name {
            #[doc(hidden)]
            pub fn next(self) -> Self {
                Self(self.0.saturating_add(1))
            }
        }

        #[doc(hidden)]
        impl From<u64> for $name {
            fn from(number: u64) -> Self {
                Self(number)
            }
        }

        #[doc(hidden)]
        impl From<$name> for u64 {
            fn from(number: $name) -> Self {
                number.0
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.0.fmt(f)
            }
        }
    };
}

counter!(
    /// A record's position in the ledger: the only clock that orders events.
    Epoch
);
counter!(
    /// Counts the store's writes, whether to the ledger, the roster or a verdict.
    Revision
);
counter!(
    /// An entry's number on the roster, shown to operators. Never given to another worker.
    Serial
);

counter!(
    /// Counts a budget's windows and resets. No clock decides their order.
    Window
);

impl Epoch {
    pub(crate) fn previous(self) -> Self {
        Self(self.0.saturating_sub(1))
    }
}

/// The epoch of the record that created a token. A name can be used again; this cannot.
#[derive(
    Clone,
    Copy,
    Debug,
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
pub struct TokenId(pub Epoch);

impl TokenId {
    /// For the one entry that no token made: it stands for the workers of a retired ledger.
    pub const NONE: Self = Self(Epoch(0));
}

/// Every frame holds several of these, so neither direction allocates.
pub(crate) mod as_hex {
    use std::fmt;

    use serde::de::{Error, Visitor};
    use serde::{Deserializer, Serializer};

    pub fn serialize<S: Serializer, const N: usize>(
        bytes: &[u8; N],
        to: S,
    ) -> Result<S::Ok, S::Error> {
        to.serialize_str(hex::Buffer::<N>::new().format(bytes))
    }

    pub fn deserialize<'de, D: Deserializer<'de>, const N: usize>(
        from: D,
    ) -> Result<[u8; N], D::Error> {
        from.deserialize_str(Digits)
    }

    struct Digits<const N: usize>;

    impl<const N: usize> Visitor<'_> for Digits<N> {
        type Value = [u8; N];

        fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
            write!(f, "{} hexadecimal digits", 2 * N)
        }

        fn visit_str<E: Error>(self, text: &str) -> Result<[u8; N], E> {
            hex::decode_to_array(text).map_err(E::custom)
        }
    }
}

macro_rules! bytes {
    ($(#[$doc:meta])* $name:ident, $length:literal) => {
        $(#[$doc])*
        #[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        #[derive(schemars::JsonSchema)]
        pub struct $name(#[serde(with = "as_hex")] #[schemars(with = "String")] pub [u8; $length]);

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str(&hex::encode(self.0))
            }
        }

        impl fmt::Debug for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str(&hex::encode(&self.0[..4]))
            }
        }

        impl FromStr for $name {
            type Err = hex::FromHexError;

            fn from_str(text: &str) -> Result<Self, Self::Err> {
                hex::decode_to_array(text).map(Self)
            }
        }
    };
}

bytes!(
    /// The random id of one ledger. Epochs of different ledgers cannot be compared.
    LedgerId, 16
);
bytes!(
    /// The random id of a roster entry. It lets its holder speak for the worker, so the API never
    /// shows it.
    WorkerId, 16
);
bytes!(
    /// Stands for one count of a budget, in the store.
    AccountKey,
    16
);
bytes!(
    /// A SHA-256 hash.
    Digest, 32
);
bytes!(
    /// An Ed25519 public key.
    PublicKey, 32
);
bytes!(
    /// An Ed25519 signature.
    Signature, 64
);

impl Digest {
    pub const ZERO: Self = Self([0; 32]);

    pub fn of(bytes: impl AsRef<[u8]>) -> Self {
        Self(Sha256::digest(bytes).into())
    }
}
