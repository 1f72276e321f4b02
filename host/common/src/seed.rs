//! Seeds and digests. Seeds derive from one another by hashing, so none depends on the order of work.

use serde::{Deserialize, Serialize};

/// The largest seed. Seeds fit in 53 bits, so that any JSON reader holds them exactly.
pub const MAX_SEED: u64 = (1 << 53) - 1;

/// Hashes a list of fields. Each has its length in front, so that different lists cannot run together.
pub struct Hasher(Vec<u8>);

impl Default for Hasher {
    fn default() -> Self {
        Self(Vec::with_capacity(128))
    }
}

impl Hasher {
    /// The longest field that is buffered rather than hashed by itself. BLAKE3 is slow on small pieces.
    const MAX_BUFFERED_BYTES: usize = 4_096;

    pub fn number(&mut self, number: u64) -> &mut Self {
        self.0.extend(number.to_le_bytes());
        self
    }

    pub fn bytes(&mut self, bytes: impl AsRef<[u8]>) -> &mut Self {
        let bytes = bytes.as_ref();
        self.number(bytes.len() as u64);
        match bytes.len() {
            ..=Self::MAX_BUFFERED_BYTES => self.0.extend(bytes),
            _ => self.0.extend(blake3::hash(bytes).as_bytes()),
        }
        self
    }

    pub fn finish(&self) -> [u8; 32] {
        blake3::hash(&self.0).into()
    }

    pub fn digest(&self) -> Digest {
        Digest(u128::from_le_bytes(*self.finish().first_chunk().expect("32 bytes hold 16")))
    }
}

/// Derives the seed for one purpose, and for one numbered use of it.
pub fn derive(seed: u64, purpose: &str, number: u64) -> u64 {
    Hasher::default().number(seed).bytes(purpose).number(number).digest().short()
}

/// A hash of one thing, or the sum of many, which does not depend on their order.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Digest(u128);

impl Digest {
    pub fn of(bytes: impl AsRef<[u8]>) -> Self {
        Hasher::default().bytes(bytes).digest()
    }

    /// Returns the first hex digits, at most 32, for a name or an id.
    pub fn prefix(self, digits: usize) -> String {
        self.to_string()[..digits].into()
    }

    /// Truncates the digest to as many bits as a seed has.
    pub fn short(self) -> u64 {
        self.0 as u64 & MAX_SEED
    }
}

impl std::ops::AddAssign for Digest {
    fn add_assign(&mut self, other: Self) {
        self.0 = self.0.wrapping_add(other.0);
    }
}

impl std::fmt::Display for Digest {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{:032x}", self.0)
    }
}

impl From<Digest> for String {
    fn from(digest: Digest) -> Self {
        digest.to_string()
    }
}

impl TryFrom<String> for Digest {
    type Error = std::num::ParseIntError;

    fn try_from(hex: String) -> Result<Self, Self::Error> {
        u128::from_str_radix(&hex, 16).map(Self)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fields_do_not_run_together() {
        let digest = |first, second| Hasher::default().bytes(first).bytes(second).digest();
        assert_ne!(digest("ab", "c"), digest("a", "bc"));
    }

    #[test]
    fn a_digest_is_written_as_hex() {
        let digest = Digest(0xab << 112);
        assert_eq!(digest.prefix(6), "00ab00");
        assert_eq!(Digest::try_from(digest.to_string()), Ok(digest));
    }
}
