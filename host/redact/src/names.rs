//! Decides from the name of a field, header or variable whether its value is sensitive. Matches whole words.

use bulwark_common::limits::MAX_NAME_CHARS;
use heck::ToSnakeCase;

use self::NameLocation::{Body, Parameter, Variable};
use crate::kinds::SensitiveKind::{self, *};
use crate::values;
use crate::values::{WordSet, has_digit, is_random, is_readable, is_word, words};

/// The most words of a name that one entry in the lists below can span.
const MAX_PHRASE_WORDS: usize = 3;
/// The longest value that counts as personal data. A longer one is prose, whatever its field is called.
const MAX_PERSONAL_CHARS: usize = 200;
const MAX_NAME_WORDS: usize = 6;
/// A cookie of this length counts as a secret. Shorter ones usually hold settings, such as a language.
const MIN_COOKIE_CHARS: usize = 12;
/// The fewest digits that a phone number can have.
const MIN_PHONE_DIGITS: usize = 5;

// List entries are written without word separators: `apikey` also matches `api_key` and `apiKey`.

/// Suffixes that mark a secret even inside one word, as in `PGPASSWORD`.
const SECRET_ENDINGS: [&str; 8] =
    ["secret", "password", "passwd", "passphrase", "apikey", "privatekey", "secretkey", "accesskey"];
static SECRET_NAMES: WordSet = words(
    "pwd apikey privatekey secretkey accesskey authkey signingkey licensekey subscriptionkey encryptionkey \
         masterkey sessionkey accountkey consumerkey sharedkey accesstoken refreshtoken idtoken authtoken apitoken \
         sessiontoken bearertoken securitytoken mnemonic seedphrase recoveryphrase securityanswer codeverifier \
         devicecode passwort kennwort contraseña contrasena senha motdepasse wachtwoord",
);
/// Names whose values are secrets even when they are JSON numbers.
static NUMERIC_SECRET_NAMES: WordSet = words(
    "password passcode cvc cvv otp totp securitycode recoverycode backupcode verificationcode authcode \
         authorizationcode accesscode mfacode otpcode resetcode",
);
/// Names whose values are secrets, unless the value is a plain word such as `none`.
static LIKELY_SECRETS: WordSet =
    words("credential authorization auth cookie jwt bearer sessionid pass pin pat dsn salt");
/// Names that mark a secret only in a header or query. In a body, the agent must send a signature back.
static PARAMETER_SECRETS: WordSet = words("sig signature appid");
/// Words that show, just before `token` or `key`, that the value is not a credential.
static NON_SECRET_PREFIXES: WordSet = words(
    "page next prev previous cursor continuation pagination paging progress sync delta resume marker max eos \
         bos pad idempotency dedup sort partition row range cache public publishable foreign object issue project \
         lookup after before",
);
/// Trailing words that do not change a name's meaning, as in `SecretString` and `password_hash`.
static FILLER_SUFFIXES: WordSet = words(
    "value string str text data binary raw plain plaintext hash hashed encrypted b base hex pem json header \
         old new confirm confirmation prod live test dev staging v c kana kanji last",
);
/// Trailing words that show that the value only describes or locates something.
static DESCRIPTIVE_SUFFIXES: WordSet = words(
    "id sid uuid guid arn ref name type kind url uri endpoint host path file dir folder home at date time expiry \
         expires expiration ttl count length size limit version scope sha commit hash digest checksum md etag match \
         fingerprint model region bucket tag branch prefix hint status pattern format title description cursor nonce \
         traceparent tracestate baggage trace agent",
);
static PEOPLE: WordSet = words(
    "person people customer user guest owner contact recipient sender employee patient passenger traveler \
         traveller cardholder accountholder holder author attendee member payer payee beneficiary buyer applicant \
         candidate student subscriber organizer assignee reporter requester manager signer individual \
         billingdetails billing shipping caller profile emailaddress shippingaddress billingaddress mailingaddress \
         debtor creditor dbtr cdtr",
);
static PERSON_NAMES: WordSet = words(
    "firstname lastname fullname givenname familyname middlename maidenname surname forename legalname \
         realname preferredname fname lname nameoncard myname cardname verifiedname vorname nachname prenom prénom \
         nomdefamille apellido cognome sobrenome voornaam achternaam 氏名 姓名",
);
/// The fields that hold the parts of a person's name, inside a field called `name`.
static NAME_PARTS: WordSet = words("first last middle given family full formatted text");
static BIRTH_DATES: WordSet = words(
    "dob dateofbirth birthdate birthday birthdt geburtsdatum datenaissance datedenaissance fechanacimiento \
         fechadenacimiento datanascimento 生年月日",
);
static EMAILS: WordSet = words("email emailaddress mail");
static PHONES: WordSet = words(
    "phone phonenumber phoneno telephone tel mobile mobilenumber cellphone fax msisdn mobilephone homephone \
         workphone nationalnumber nationalformat waid whatsapp telefon telefonnummer telefono teléfono telefone \
         téléphone celular 電話番号",
);
static CARDS: WordSet = words("cardnumber ccnumber creditcard");
static PERSONAL_DETAILS: WordSet = words(
    "street address addressline postalcode postcode zip zipcode ssn socialsecuritynumber taxid taxnumber \
         nationalid insurancenumber passport passportnumber passportno driverslicense driverlicense licensenumber \
         licenseplate accountnumber accountno iban ip username mrn medicalrecordnumber idnumber forwardedfor skype \
         strtnm straße strasse adresse direccion dirección endereco endereço indirizzo plz codepostal 住所 cpf dni \
         nif curp aadhaar personnummer nino bsn pesel clabe steuerid codicefiscale",
);
static PLACES: WordSet = words("city state country region county location timezone");
/// Names of fields that hold one of a few fixed words.
static CATEGORIES: WordSet = words("type kind status state category period month unit action");
static IDENTIFIERS: WordSet = words("id sku ordernumber trackingnumber invoicenumber");
static PLAIN_NAMES: WordSet = words("name displayname nm nom nombre nome");
static QUANTITIES: WordSet = words("amount price total balance quantity count limit cents");

/// Where a name appears.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum NameLocation {
    #[default]
    Body,
    /// A header, a query, a form or a command line, where `key` is seldom anything but a secret.
    Parameter,
    Variable,
}

/// How strongly a name indicates a secret, from the strongest to the weakest.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
enum Signal {
    Certain,
    UnlessWord,
    UnlessReadable,
    IfRandom,
    #[default]
    None,
}

/// A field's name split into lower-case words, without trailing digits.
pub struct FieldName(Vec<String>);

/// What the enclosing group of fields implies about a field.
#[derive(Clone, Copy, Default)]
pub struct FieldContext {
    pub location: NameLocation,
    /// The strongest indication of a secret among the names of the enclosing groups.
    signal: Signal,
    is_person: bool,
    is_persons_name: bool,
    /// Whether the group has a price or a SKU, in which case its `name` is not a person's.
    is_product: bool,
    is_birth_date: bool,
    /// Whether the group holds log probabilities, whose `token` is a piece of a model's text.
    is_logprob: bool,
    /// Whether the group holds error messages, each keyed by the name of the field that was wrong.
    is_error: bool,
}

/// Whether `list` contains the last word, or the last few words joined, in the singular or plural.
fn ends_in(words: &[String], list: &WordSet) -> bool {
    (1..=MAX_PHRASE_WORDS.min(words.len())).any(|count| {
        let phrase = words[words.len() - count..].concat();
        list.contains(&phrase) || phrase.strip_suffix('s').is_some_and(|one| list.contains(one))
    })
}

/// Whether a header, query parameter, flag or variable with this name holds a secret.
pub fn is_secret_name(name: &str) -> bool {
    // PWD is the working folder.
    name != "PWD" && FieldName::new(name).secret_signal(Parameter) <= Signal::UnlessReadable
}

pub fn is_secret_cookie(name: &str, value: &str) -> bool {
    value.len() >= MIN_COOKIE_CHARS
        || FieldName::new(name).names_a_secret(value, Parameter)
        || name.to_lowercase().ends_with("sid")
}

impl FieldName {
    pub fn new(name: &str) -> Self {
        let snake = if name.len() > MAX_NAME_CHARS { String::new() } else { name.to_snake_case() };
        let snake =
            if ["line1", "line2", "line3"].contains(&&*snake) { "address_line".into() } else { snake };
        let words = snake.split('_').map(|word| word.trim_end_matches(|c: char| c.is_ascii_digit()));
        Self(words.filter(|word| !word.is_empty()).map(String::from).collect())
    }

    pub fn is(&self, word: &str) -> bool {
        self.0 == [word]
    }

    pub fn has(&self, word: &str) -> bool {
        self.0.iter().any(|own| own == word)
    }

    /// Whether the name marks its value as an id, a page token or similar, however random the value looks.
    pub fn is_descriptive(&self) -> bool {
        ends_in(&self.0, &DESCRIPTIVE_SUFFIXES)
            || self.0.iter().any(|word| NON_SECRET_PREFIXES.contains(word))
    }

    pub fn is_category(&self) -> bool {
        ends_in(&self.0, &CATEGORIES)
    }

    /// Whether the field holds an object's id, which may look like a card number or a personal number.
    pub fn is_identifier(&self) -> bool {
        ends_in(&self.0, &IDENTIFIERS) && !self.is_personal() && !self.implies_person() && !self.has("card")
    }

    /// Whether the name ends in an entry of `list`, with or without filler words such as the `c` of `SSN__c`.
    fn matches_list(&self, list: &WordSet) -> bool {
        ends_in(&self.0, list) || ends_in(self.without_fillers(), list)
    }

    fn is_day_or_month_of_birth(&self, context: FieldContext) -> bool {
        let Some((last, before)) = self.0.split_last() else { return false };
        (last == "day" || last == "month") && (context.is_birth_date || ends_in(before, &BIRTH_DATES))
    }

    pub fn is_place(&self) -> bool {
        self.0.iter().any(|word| PLACES.contains(word))
    }

    pub fn is_quantity(&self) -> bool {
        self.0.iter().any(|word| QUANTITIES.contains(word))
    }

    /// Whether a column of this name could hold anything to scrub.
    pub fn may_be_sensitive(&self) -> bool {
        self.secret_signal(Body) != Signal::None || self.implies_person() || self.is_personal()
    }

    fn is_personal(&self) -> bool {
        self.is_person_name()
            || [&PEOPLE, &PERSONAL_DETAILS, &CARDS].iter().any(|list| self.matches_list(list))
    }

    fn implies_person(&self) -> bool {
        [&EMAILS, &PHONES, &BIRTH_DATES, &PERSON_NAMES].iter().any(|list| self.matches_list(list))
    }

    fn is_person_name(&self) -> bool {
        let whose = self.0.split_last().filter(|(last, _)| *last == "name" || *last == "names");
        self.matches_list(&PERSON_NAMES) || whose.is_some_and(|(_, whose)| ends_in(whose, &PEOPLE))
    }

    fn without_fillers(&self) -> &[String] {
        let last = self.0.iter().rposition(|word| !FILLER_SUFFIXES.contains(word));
        &self.0[..last.map_or(0, |last| last + 1)]
    }

    fn secret_signal(&self, location: NameLocation) -> Signal {
        let core = self.without_fillers();
        let Some((last, before)) = core.split_last() else { return Signal::None };
        let one = last.strip_suffix('s').unwrap_or(last);
        let previous = one.strip_suffix("token").filter(|start| !start.is_empty());
        let previous = previous.or(before.last().map(String::as_str));
        let is_harmless = previous.is_some_and(|word| NON_SECRET_PREFIXES.contains(word));
        let is_mentioned =
            |word: &String| SECRET_ENDINGS.contains(&&**word) || word == "token" || word == "key";
        match (one, location) {
            _ if SECRET_ENDINGS.iter().any(|ending| one.ends_with(ending)) => Signal::Certain,
            _ if ends_in(core, &SECRET_NAMES) || ends_in(core, &NUMERIC_SECRET_NAMES) => Signal::Certain,
            // An environment variable never holds a pagination token.
            (_, Variable) if last.ends_with("token") || last == "pass" => Signal::Certain,
            _ if is_harmless && (one == "key" || one.ends_with("token")) => Signal::None,
            _ if last.ends_with("token") || ends_in(core, &LIKELY_SECRETS) => Signal::UnlessWord,
            ("key", Variable) => Signal::Certain,
            ("key", Parameter) => Signal::UnlessReadable,
            (_, Parameter) if ends_in(core, &PARAMETER_SECRETS) => Signal::UnlessReadable,
            // OAuth passes an authorisation grant as `code`.
            ("code", Parameter) | ("key" | "token", _) => Signal::IfRandom,
            _ if self.is_descriptive() || !before.iter().any(is_mentioned) => Signal::None,
            (_, Variable) => Signal::UnlessReadable,
            _ => Signal::IfRandom,
        }
    }

    fn holds_a_secret(&self, value: &str, context: FieldContext) -> bool {
        let is_prose = value.contains(char::is_whitespace) && !value.contains('=');
        let inherits = context.location == Body && !self.is_descriptive() && !value.contains('@');
        let inherited = match if inherits { context.signal } else { Signal::None } {
            Signal::Certain => Signal::UnlessReadable,
            Signal::None => Signal::None,
            _ => Signal::IfRandom,
        };
        match self.secret_signal(context.location).min(inherited) {
            _ if context.is_logprob || (context.is_error && is_prose) => false,
            Signal::Certain => true,
            Signal::UnlessWord => {
                // In a query or header even a word is a credential, unless it is in capitals: `token=USDC`.
                let is_plain =
                    is_word(value) && (context.location == Body || !value.contains(char::is_lowercase));
                value.len() >= 4 && !is_prose && !is_plain && !values::is_url(value)
            }
            Signal::UnlessReadable => value.len() >= 6 && !is_prose && !is_readable(value),
            Signal::IfRandom => is_random(value),
            Signal::None => false,
        }
    }

    fn personal_kind(&self, value: &str, context: FieldContext) -> Option<SensitiveKind> {
        let word_count = value.split_whitespace().count();
        let may_be_a_name = word_count <= MAX_NAME_WORDS && !value.contains(['_', '/', '@']);
        let is_plain_name = PLAIN_NAMES.contains(&self.0.concat());
        let is_person = context.is_person && !context.is_product;
        let digits = value.chars().filter(|c| c.is_numeric()).count();
        let is_full_name = word_count >= 2 && value.split_whitespace().all(values::is_capitalised);
        let is_name_part = || context.is_persons_name && self.0.len() == 1 && ends_in(&self.0, &NAME_PARTS);
        if value.len() > MAX_PERSONAL_CHARS || values::is_url(value) {
            None
        } else if self.is_day_or_month_of_birth(context) && digits > 0 {
            Some(BirthDayOrMonth)
        } else if self.matches_list(&BIRTH_DATES) && has_digit(value) {
            Some(BirthDate)
        } else if self.matches_list(&EMAILS) && word_count == 1 && value.split('@').count() == 2 {
            Some(Email)
        } else if self.matches_list(&PHONES) && digits >= MIN_PHONE_DIGITS {
            Some(Phone)
        } else if self.matches_list(&CARDS) && has_digit(value) && !self.has("last") {
            Some(Card)
        } else if self.is("zip") && values::is_file_name(value) {
            None
        } else if self.matches_list(&PERSONAL_DETAILS) && !(context.is_error && word_count > 1) {
            Some(PersonalDetail)
        } else {
            let is_name = self.is_person_name()
                || (is_plain_name && is_person)
                || is_name_part()
                || (is_full_name && ends_in(&self.0, &PEOPLE));
            (may_be_a_name && !context.is_error && is_name).then_some(Name)
        }
    }

    /// Classifies a string value with this name. Returns `None` if it need not be scrubbed.
    pub fn kind_of(&self, value: &str, context: FieldContext) -> Option<SensitiveKind> {
        let credential = values::without_auth_scheme(value);
        if values::is_placeholder(credential) {
            return None;
        }
        if self.holds_a_secret(credential, context) {
            Some(Secret)
        } else {
            self.personal_kind(value, context)
        }
    }

    pub fn names_a_secret(&self, value: &str, location: NameLocation) -> bool {
        self.kind_of(value, FieldContext::at(location)) == Some(Secret)
    }

    /// Classifies a JSON number with this name. One of under three digits is taken for a count or a flag.
    pub fn kind_of_number(&self, digits: &str, context: FieldContext) -> Option<SensitiveKind> {
        let is_pin = self.0.last().is_some_and(|last| last == "pin");
        if self.is_day_or_month_of_birth(context) {
            Some(BirthDayOrMonth)
        } else if digits.len() < 3 || !values::is_digits(digits) {
            None
        } else if is_pin || ends_in(self.without_fillers(), &NUMERIC_SECRET_NAMES) {
            Some(SecretNumber)
        } else {
            self.personal_kind(digits, context).filter(|kind| *kind != Name).map(|_| Number)
        }
    }
}

impl FieldContext {
    pub fn at(location: NameLocation) -> Self {
        Self { location, ..Self::default() }
    }

    /// Returns the context for a group called `name` that is nested in this one.
    pub fn nested(self, name: &FieldName) -> Self {
        let is_outer = name.is("headers") || name.is("query");
        Self {
            location: if is_outer { Parameter } else { Body },
            signal: self.signal.min(name.secret_signal(Body)),
            is_person: ends_in(&name.0, &PEOPLE) || name.is("from") || name.is("to"),
            is_persons_name: name.is("name") || name.is_person_name(),
            is_product: false,
            is_birth_date: name.matches_list(&BIRTH_DATES) || (self.is_birth_date && name.is("date")),
            is_logprob: self.is_logprob || name.has("logprobs"),
            is_error: self.is_error || name.is("errors"),
        }
    }

    /// Updates the context with what one field reveals about its group.
    pub fn observe_field(&mut self, field: &FieldName, value: &str) {
        // A repository has a `full_name` too.
        self.is_person |= field.implies_person() && (has_digit(value) || !value.contains('/'));
        self.is_product |= field.is("price") || field.is("sku");
        self.is_logprob |= field.is("logprob") || field.0 == ["log", "probability"];
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_is_classified_by_its_field() {
        for (name, value, kind) in [
            ("clientSecret", "abc", Some(Secret)),
            ("password", "changeme", None),
            ("first_name", "Ada", Some(Name)),
            ("name", "Ada", None),
            ("phone", "020 7946 0018", Some(Phone)),
            ("zip", "94107", Some(PersonalDetail)),
            ("zip", "photos.zip", None),
        ] {
            assert_eq!(FieldName::new(name).kind_of(value, FieldContext::default()), kind, "{name}: {value}");
        }
        let number = |name, digits| FieldName::new(name).kind_of_number(digits, FieldContext::default());
        assert_eq!(
            [number("pin", "1234"), number("pin", "12"), number("zip", "94107")],
            [Some(SecretNumber), None, Some(Number)]
        );
    }
}
