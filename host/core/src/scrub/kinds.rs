//! What counts as a secret or as personal data, by its field's name or its shape, and what stands in for it.

use std::ops::Range;
use std::sync::LazyLock;

use regex::Regex;

use crate::seed::Hasher;

/// Stands in for every secret. It tells nothing of any, and any key in a trial then matches the recorded one.
pub const SECRET: &str = "scrubbed-secret";

const EMAIL_DOMAIN: &str = ".scrubbed.example";
const PHONE_PREFIX: &str = "+1555010";
const NAME_PREFIX: &str = "Anon";
const DETAIL_PREFIX: &str = "scrubbed-";

const SECRET_ENDINGS: &str = "token secret password passwd passphrase apikey apikeys accesskey secretkey privatekey \
    authkey signingkey licensekey subscriptionkey credential credentials authorization cookie sessionid sessionkey jwt";
const SECRET_NAMES: &str = "pwd pass pin cvc cvv otp auth sid secrets passwords";
/// In a header, a query or a variable, these endings name secrets too.
const OUTER_SECRET_ENDINGS: &str = "key signature sig auth dsn appid";
/// `next_page_token` and its like are no secrets.
const NOT_SECRET_PARTS: &str = "page next cursor continuation progress idempotency sync sort";
const PERSON_NAMES: &str =
    "firstname lastname fullname givenname familyname middlename surname legalname realname";
const PEOPLE: &str = "customer user guest owner contact person recipient sender employee patient passenger \
    cardholder accountholder author billingdetails shipping billing attendee member";
const DETAILS: &str = "line1 line2 street streetaddress address address1 address2 addressline1 addressline2 postalcode \
    postcode zip zipcode ssn taxid passport passportnumber accountnumber cardnumber iban ipaddress username";

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Kind {
    Secret,
    Email,
    Phone,
    Card,
    Name,
    BirthDate,
    /// An address, or a number that identifies a person.
    Detail,
}

fn plain(name: &str) -> String {
    let last = name.trim_end_matches("[]").rsplit('[').next().unwrap_or(name);
    last.chars().filter(char::is_ascii_alphanumeric).collect::<String>().to_ascii_lowercase()
}

fn is_among(list: &str, name: &str) -> bool {
    list.split_whitespace().any(|known| known == name)
}

fn is_secret(name: &str, more_endings: &str) -> bool {
    let mut endings = SECRET_ENDINGS.split_whitespace().chain(more_endings.split_whitespace());
    (endings.any(|ending| name.ends_with(ending)) || is_among(SECRET_NAMES, name))
        && !NOT_SECRET_PARTS.split_whitespace().any(|part| name.contains(part))
}

/// For the name of a header, a query's field or an environment variable.
pub fn names_a_secret(name: &str) -> bool {
    // PWD is the working folder.
    name != "PWD" && is_secret(&plain(name), OUTER_SECRET_ENDINGS)
}

/// For a field of a body.
pub fn holds_a_secret(name: &str, value: &str) -> bool {
    let name = plain(name);
    is_secret(&name, "") || (name == "key" && is_random(value))
}

pub fn names_a_person(name: &str) -> bool {
    let name = plain(name);
    is_among(PEOPLE, name.strip_suffix('s').filter(|one| is_among(PEOPLE, one)).unwrap_or(&name))
}

pub fn is_random(value: &str) -> bool {
    value.len() >= 16 && !value.contains([' ', '/']) && value.contains(|c: char| c.is_ascii_digit())
}

/// For a field of a body. `of_a_person` says that its table describes one.
pub fn of_field(name: &str, value: &str, of_a_person: bool) -> Option<Kind> {
    let name = plain(name);
    let is_someones_name =
        name.strip_suffix("name").is_some_and(|whose| is_among(PEOPLE, whose) && whose != "user");
    Some(match name.as_str() {
        _ if value.is_empty() => return None,
        _ if holds_a_secret(&name, value) => Kind::Secret,
        "name" | "displayname" if of_a_person => Kind::Name,
        _ if is_someones_name || is_among(PERSON_NAMES, &name) => Kind::Name,
        "dob" | "dateofbirth" | "birthdate" | "birthday" => Kind::BirthDate,
        // Its shape gives it the same stand-in that it has in free text.
        _ if shapes(value).iter().any(|(span, _)| span.len() == value.len()) => return None,
        _ if name.ends_with("phone") || name.ends_with("phonenumber") || name == "mobile" => Kind::Phone,
        _ if is_among(DETAILS, &name) => Kind::Detail,
        _ => return None,
    })
}

/// A few digits of a hash: enough to keep people apart, and too few to work a value out from.
fn digits(value: &str, count: u32) -> String {
    let hash = u64::from_le_bytes(*Hasher::default().bytes(value).finish().first_chunk().expect("32 bytes"));
    format!("{:01$}", hash % 10u64.pow(count), count as usize)
}

impl Kind {
    /// The same for the same value, and a stand-in stands for itself.
    pub fn stand_in(self, value: &str) -> String {
        let word = |word: &str| match word
            .to_uppercase()
            .strip_prefix(&NAME_PREFIX.to_uppercase())
            .is_some_and(|rest| rest.parse::<u32>().is_ok())
        {
            true => word.to_owned(),
            false => format!("{NAME_PREFIX}{}", digits(word, 4)),
        };
        match self {
            Self::Secret => SECRET.into(),
            Self::Card => "4242424242424242".into(),
            Self::BirthDate => "1970-01-01".into(),
            Self::Name => value.split_whitespace().map(word).collect::<Vec<_>>().join(" "),
            _ if value.ends_with(EMAIL_DOMAIN)
                || value.starts_with(PHONE_PREFIX)
                || value.starts_with(DETAIL_PREFIX) =>
            {
                value.into()
            }
            Self::Email => {
                let address = value.to_lowercase();
                let domain = address.rsplit('@').next().unwrap_or_default();
                format!("user{}@d{}{EMAIL_DOMAIN}", digits(&address, 6), digits(domain, 3))
            }
            Self::Phone => {
                format!("{PHONE_PREFIX}{}", digits(&value.replace(|c: char| !c.is_ascii_digit(), ""), 4))
            }
            Self::Detail => format!("{DETAIL_PREFIX}{}", digits(value, 4)),
        }
    }
}

/// A match's last group is the value. With two groups, the first must name a secret.
static SHAPES: LazyLock<Vec<(Kind, Regex)>> = LazyLock::new(|| {
    // Any other name would swallow a secret that follows it, as in `Error: PASSWORD=…`.
    let endings = [SECRET_ENDINGS, SECRET_NAMES, OUTER_SECRET_ENDINGS, "session_id session-id"]
        .join(" ")
        .replace(' ', "|");
    let named = format!(r#"([\w-]*(?i-u:{endings}))\\?['"]?(?:=|: ?)\\?['"]?([\w.~+/=%!@#$*-]{{7,}}[\w=])"#);
    let shapes = [
        (
            Kind::Secret,
            r"(?:\b|\\[nt])((?:sk|rk)[-_][\w-]{8,}|whsec_\w{8,}|gh[pousr]_\w{20,}|github_pat_\w{20,}|glpat-[\w-]{16,})",
        ),
        (
            Kind::Secret,
            r"\b(xox[abprs]-[\w-]{10,}|A[KS]IA[0-9A-Z]{16}|AIza[\w-]{30,}|hf_\w{30,}|SG\.[\w-]{16,}\.[\w-]{16,})",
        ),
        (Kind::Secret, r"(eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]*|\b\w+_secret_\w{16,}|\d{8,10}:[\w-]{35})"),
        (
            Kind::Secret,
            r"(-----BEGIN [A-Z ]*PRIVATE KEY-----[\w\s+/=\\:,-]*?-----END [A-Z ]*PRIVATE KEY-----)",
        ),
        (Kind::Secret, r"\bBearer ([\w.~+/=-]{12,})"),
        (Kind::Secret, r"://[\w.%-]*:([\w.%!$&*+=~-]+)@"),
        (Kind::Secret, r"/services/T[0-9A-Z]+/B[0-9A-Z]+/(\w{16,})"),
        (Kind::Secret, &named),
        (Kind::Email, r"(?:\\[nrt])?([\w\p{Latin}.%+-]+@[A-Za-z0-9-]+(?:\.[A-Za-z0-9-]+)*\.[A-Za-z]{2,})"),
        (Kind::Phone, r"\B(\+[1-9](?:[ .()-]{0,2}\d){9,14})\b"),
        (Kind::Phone, r"((?:\(\d{3}\) ?|\b\d{3}[.-])\d{3}[.-]\d{4})\b"),
        (Kind::Card, r"(?:^|[^\w.-])([3-6](?:[ -]?\d){14,15})\b"),
        (Kind::Detail, r"(?:^|[^\w-])(\d{3}-\d{2}-\d{4})\b"),
        (Kind::Detail, r"\b([A-Z]{2}\d{2}(?: ?[A-Z0-9]{4}){3,7}(?: ?[A-Z0-9]{1,3})?)\b"),
    ];
    // Unicode classes would take longer to compile than a trial takes to run.
    let ascii = |shape: &str| {
        let classes = [(r"\w", "[0-9A-Za-z_]"), (r"\d", "[0-9]"), (r"\b", r"(?-u:\b)"), (r"\B", r"(?-u:\B)")];
        classes.iter().fold(shape.to_owned(), |shape, (class, narrow)| shape.replace(class, narrow))
    };
    shapes.map(|(kind, shape)| (kind, Regex::new(&ascii(shape)).expect("a valid shape"))).into()
});

/// A name, perhaps with a type, and the string that code gives it or compares it with.
static ASSIGNMENT: LazyLock<Regex> = LazyLock::new(|| {
    let shape = r#"(?-u:([\w-]+)["'\]]*(?: *: *&?\w+)? *(?::=|={1,3}|:) *["'])([^"' \t\n\\]{4,})["']"#;
    Regex::new(shape).expect("a valid shape")
});

/// The strings that code assigns to the name of a secret.
pub fn assigned_secrets(code: &str) -> impl Iterator<Item = Range<usize>> {
    let is_secret = |name, value| holds_a_secret(name, value) || (names_a_secret(name) && is_random(value));
    ASSIGNMENT.captures_iter(code).filter_map(move |groups| {
        let (name, value) = (groups.get(1)?, groups.get(2)?);
        is_secret(name.as_str(), value.as_str()).then(|| value.range())
    })
}

fn passes_luhn(number: &str) -> bool {
    let digits = number.chars().rev().filter_map(|digit| digit.to_digit(10)).enumerate();
    digits.map(|(place, digit)| digit << (place % 2)).map(|term| term / 10 + term % 10).sum::<u32>() % 10 == 0
}

fn is_iban(text: &str) -> bool {
    let values = text[4..].chars().chain(text[..4].chars()).filter_map(|symbol| symbol.to_digit(36));
    values.fold(0, |rest, value| (rest * if value > 9 { 100 } else { 10 } + value) % 97) == 1
}

/// Whatever in the text has the shape of a secret or of personal data. The spans may overlap.
pub fn shapes(text: &str) -> Vec<(Range<usize>, Kind)> {
    let mut found = Vec::new();
    for (kind, shape) in SHAPES.iter() {
        for groups in shape.captures_iter(text) {
            let value = groups.get(groups.len() - 1).expect("no group is optional");
            let is_real = match kind {
                Kind::Card => passes_luhn(value.as_str()),
                Kind::Detail => value.as_str().contains('-') || is_iban(value.as_str()),
                // Prose such as "password: required" has no digit.
                _ if groups.len() == 3 => {
                    names_a_secret(&groups[1]) && value.as_str().contains(|c: char| c.is_ascii_digit())
                }
                _ => true,
            };
            found.extend(is_real.then(|| (value.range(), *kind)));
        }
    }
    found
}
