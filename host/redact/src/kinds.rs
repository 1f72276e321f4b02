//! The kinds of sensitive value, and which of them a scrubber removes.

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum SensitiveKind {
    Secret,
    /// A PIN or similar secret that is a JSON number.
    SecretNumber,
    Email,
    Phone,
    Card,
    Name,
    BirthDate,
    /// The day or month of a birth date given in parts. The year is kept, so that an age is still right.
    BirthDayOrMonth,
    /// An address, or a number that identifies a person.
    PersonalDetail,
    /// Personal data that is a JSON number.
    Number,
}

impl SensitiveKind {
    pub fn is_secret(self) -> bool {
        matches!(self, Self::Secret | Self::SecretNumber)
    }
}

/// How much is scrubbed, from the narrowest scope to the widest.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum ScrubScope {
    /// Only the secrets that are known by value. This cannot garble text that Bulwark wrote.
    KnownSecrets,
    /// Known secrets, and those recognised by their field name or pattern.
    Secrets,
    /// Secrets and personal data that are known by value or match a pattern. Field names are ignored.
    ValuesAndPatterns,
    Everything,
}

impl ScrubScope {
    pub fn scrubs_by_name(self, kind: SensitiveKind) -> bool {
        self == Self::Everything || (self == Self::Secrets && kind.is_secret())
    }
}
