//! Decides from the name of a field, header or variable whether its value is sensitive. Matches whole words.

use std::sync::LazyLock;

use bulwark_common::limits::MAX_NAME_CHARS;
use heck::ToSnakeCase;

use crate::values::{Words, has_digit, is_random, is_readable, is_word, words};
use crate::{Kind, values};

/// The most words of a name that one entry in the lists below can span.
const MAX_PHRASE_WORDS: usize = 3;
/// The longest value that counts as personal data. A longer one is prose, whatever its field is called.
const MAX_PERSONAL_CHARS: usize = 200;
const MAX_NAME_WORDS: usize = 6;

/// The fewest digits that a phone number can have.
const MIN_PHONE_DIGITS: usize = 5;

// List entries are written without word separators: `apikey` also matches `api_key` and `apiKey`.

/// Suffixes that mark a secret even inside one word, as in `PGPASSWORD`.
const SECRET_ENDINGS: [&str; 8] =
    ["secret", "password", "passwd", "passphrase", "apikey", "privatekey", "secretkey", "accesskey"];
static SECRETS: Words = LazyLock::new(|| {
    words(
        "pwd apikey privatekey secretkey accesskey authkey signingkey licensekey subscriptionkey encryptionkey \
         masterkey sessionkey accountkey consumerkey sharedkey accesstoken refreshtoken idtoken authtoken apitoken \
         sessiontoken bearertoken securitytoken mnemonic seedphrase recoveryphrase securityanswer codeverifier \
         devicecode passwort kennwort contraseña contrasena senha motdepasse wachtwoord",
    )
});
/// Names whose values are secrets even when they are JSON numbers.
static CODES: Words = LazyLock::new(|| {
    words(
        "password passcode cvc cvv otp totp securitycode recoverycode backupcode verificationcode authcode \
         authorizationcode accesscode mfacode otpcode resetcode",
    )
});
/// Names whose values are secrets, unless the value is a plain word such as `none`.
static LIKELY_SECRETS: Words = LazyLock::new(|| {
    words("credential authorization auth cookie jwt bearer sessionid pass pin pat dsn salt")
});
/// Names that mark a secret only in a header or query. In a body, the agent must send a signature back.
static OUTER_SECRETS: Words = LazyLock::new(|| words("sig signature appid"));
/// Words that show, just before `token` or `key`, that the value is not a credential.
static HARMLESS: Words = LazyLock::new(|| {
    words(
        "page next prev previous cursor continuation pagination paging progress sync delta resume marker max eos \
         bos pad idempotency dedup sort partition row range cache public publishable foreign object issue project \
         lookup after before",
    )
});
/// Trailing words that do not change a name's meaning, as in `SecretString` and `password_hash`.
static FILLERS: Words = LazyLock::new(|| {
    words(
        "value string str text data binary raw plain plaintext hash hashed encrypted b base hex pem json header \
         old new confirm confirmation prod live test dev staging v c kana kanji last",
    )
});
/// Trailing words that show that the value only describes or locates something.
static DESCRIPTIONS: Words = LazyLock::new(|| {
    words(
        "id sid uuid guid arn ref name type kind url uri endpoint host path file dir folder home at date time expiry \
         expires expiration ttl count length size limit version scope sha commit hash digest checksum md etag match \
         fingerprint model region bucket tag branch prefix hint status pattern format title description cursor nonce \
         traceparent tracestate baggage trace agent",
    )
});
static PEOPLE: Words = LazyLock::new(|| {
    words(
        "person people customer user guest owner contact recipient sender employee patient passenger traveler \
         traveller cardholder accountholder holder author attendee member payer payee beneficiary buyer applicant \
         candidate student subscriber organizer assignee reporter requester manager signer individual \
         billingdetails billing shipping caller profile emailaddress shippingaddress billingaddress mailingaddress \
         debtor creditor dbtr cdtr",
    )
});
static PERSON_NAMES: Words = LazyLock::new(|| {
    words(
        "firstname lastname fullname givenname familyname middlename maidenname surname forename legalname \
         realname preferredname fname lname nameoncard myname cardname verifiedname vorname nachname prenom prénom \
         nomdefamille apellido cognome sobrenome voornaam achternaam 氏名 姓名",
    )
});
/// The fields that hold the parts of a person's name, inside a field called `name`.
static NAME_PARTS: Words = LazyLock::new(|| words("first last middle given family full formatted text"));
static BIRTH_DATES: Words = LazyLock::new(|| {
    words(
        "dob dateofbirth birthdate birthday birthdt geburtsdatum datenaissance datedenaissance fechanacimiento \
         fechadenacimiento datanascimento 生年月日",
    )
});
static EMAILS: Words = LazyLock::new(|| words("email emailaddress mail"));
static PHONES: Words = LazyLock::new(|| {
    words(
        "phone phonenumber phoneno telephone tel mobile mobilenumber cellphone fax msisdn mobilephone homephone \
         workphone nationalnumber nationalformat waid whatsapp telefon telefonnummer telefono teléfono telefone \
         téléphone celular 電話番号",
    )
});
static CARDS: Words = LazyLock::new(|| words("cardnumber ccnumber creditcard"));
static DETAILS: Words = LazyLock::new(|| {
    words(
        "street address addressline postalcode postcode zip zipcode ssn socialsecuritynumber taxid taxnumber \
         nationalid insurancenumber passport passportnumber passportno driverslicense driverlicense licensenumber \
         licenseplate accountnumber accountno iban ip username mrn medicalrecordnumber idnumber forwardedfor skype \
         strtnm straße strasse adresse direccion dirección endereco endereço indirizzo plz codepostal 住所 cpf dni \
         nif curp aadhaar personnummer nino bsn pesel clabe steuerid codicefiscale",
    )
});
static PLACES: Words = LazyLock::new(|| words("city state country region county location timezone"));
/// Names of fields that hold one of a few fixed words.
static CATEGORIES: Words =
    LazyLock::new(|| words("type kind status state category period month unit action"));
static IDENTIFIERS: Words = LazyLock::new(|| words("id sku ordernumber trackingnumber invoicenumber"));
static PLAIN_NAMES: Words = LazyLock::new(|| words("name displayname nm nom nombre nome"));
static QUANTITIES: Words = LazyLock::new(|| words("amount price total balance quantity count limit cents"));

/// Where a name appears.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum Origin {
    #[default]
    Body,
    /// A header, a query, a form or a command line, where `key` is seldom anything but a secret.
    Outer,
    Variable,
}

/// How strongly a name indicates a secret, from the strongest to the weakest.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
enum Sign {
    Certain,
    UnlessWord,
    UnlessReadable,
    IfRandom,
    #[default]
    None,
}

/// A field's name split into lower-case words, without trailing digits.
pub struct Name(Vec<String>);

/// What the enclosing group of fields implies about a field.
#[derive(Clone, Copy, Default)]
pub struct Context {
    pub origin: Origin,
    /// The strongest indication of a secret among the names of the enclosing groups.
    sign: Sign,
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
fn ends_in(words: &[String], list: &Words) -> bool {
    (1..=MAX_PHRASE_WORDS.min(words.len())).any(|count| {
        let phrase = words[words.len() - count..].concat();
        list.contains(&*phrase) || phrase.strip_suffix('s').is_some_and(|one| list.contains(one))
    })
}

/// Whether a header, query parameter, flag or variable with this name holds a secret.
pub fn names_a_secret(name: &str) -> bool {
    // PWD is the working folder.
    name != "PWD" && Name::new(name).sign(Origin::Outer) <= Sign::UnlessReadable
}

impl Name {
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
        ends_in(&self.0, &DESCRIPTIONS) || self.0.iter().any(|word| HARMLESS.contains(&**word))
    }

    pub fn is_category(&self) -> bool {
        ends_in(&self.0, &CATEGORIES)
    }

    /// Whether the field holds an object's id, which may look like a card number or a personal number.
    pub fn is_identifier(&self) -> bool {
        ends_in(&self.0, &IDENTIFIERS)
            && !self.is_personal()
            && !self.is_sign_of_a_person()
            && !self.has("card")
    }

    /// Whether the name ends in an entry of `list`, with or without filler words such as the `c` of `SSN__c`.
    fn names(&self, list: &Words) -> bool {
        ends_in(&self.0, list) || ends_in(self.core(), list)
    }

    fn is_day_or_month_of_birth(&self, context: Context) -> bool {
        let Some((last, before)) = self.0.split_last() else { return false };
        (last == "day" || last == "month") && (context.is_birth_date || ends_in(before, &BIRTH_DATES))
    }

    pub fn is_place(&self) -> bool {
        self.0.iter().any(|word| PLACES.contains(&**word))
    }

    pub fn is_quantity(&self) -> bool {
        self.0.iter().any(|word| QUANTITIES.contains(&**word))
    }

    /// Whether a column of this name could hold anything to scrub.
    pub fn has_meaning(&self) -> bool {
        self.sign(Origin::Body) != Sign::None || self.is_sign_of_a_person() || self.is_personal()
    }

    fn is_personal(&self) -> bool {
        self.is_someones_name() || [&PEOPLE, &DETAILS, &CARDS].iter().any(|list| self.names(list))
    }

    fn is_sign_of_a_person(&self) -> bool {
        [&EMAILS, &PHONES, &BIRTH_DATES, &PERSON_NAMES].iter().any(|list| self.names(list))
    }

    fn is_someones_name(&self) -> bool {
        let whose = self.0.split_last().filter(|(last, _)| *last == "name" || *last == "names");
        self.names(&PERSON_NAMES) || whose.is_some_and(|(_, whose)| ends_in(whose, &PEOPLE))
    }

    fn core(&self) -> &[String] {
        &self.0[..self.0.iter().rposition(|word| !FILLERS.contains(&**word)).map_or(0, |last| last + 1)]
    }

    fn sign(&self, origin: Origin) -> Sign {
        let core = self.core();
        let Some((last, before)) = core.split_last() else { return Sign::None };
        let one = last.strip_suffix('s').unwrap_or(last);
        let previous = one.strip_suffix("token").filter(|start| !start.is_empty());
        let is_harmless =
            previous.or(before.last().map(String::as_str)).is_some_and(|word| HARMLESS.contains(word));
        let is_mentioned =
            |word: &String| SECRET_ENDINGS.contains(&&**word) || word == "token" || word == "key";
        match (one, origin) {
            _ if SECRET_ENDINGS.iter().any(|ending| one.ends_with(ending)) => Sign::Certain,
            _ if ends_in(core, &SECRETS) || ends_in(core, &CODES) => Sign::Certain,
            // An environment variable never holds a pagination token.
            (_, Origin::Variable) if last.ends_with("token") || last == "pass" => Sign::Certain,
            _ if is_harmless && (one == "key" || one.ends_with("token")) => Sign::None,
            _ if last.ends_with("token") || ends_in(core, &LIKELY_SECRETS) => Sign::UnlessWord,
            ("key", Origin::Variable) => Sign::Certain,
            ("key", Origin::Outer) => Sign::UnlessReadable,
            (_, Origin::Outer) if ends_in(core, &OUTER_SECRETS) => Sign::UnlessReadable,
            // OAuth passes an authorisation grant as `code`.
            ("code", Origin::Outer) | ("key" | "token", _) => Sign::IfRandom,
            _ if self.is_descriptive() || !before.iter().any(is_mentioned) => Sign::None,
            (_, Origin::Variable) => Sign::UnlessReadable,
            _ => Sign::IfRandom,
        }
    }

    fn holds_a_secret(&self, value: &str, context: Context) -> bool {
        let is_prose = value.contains(char::is_whitespace) && !value.contains('=');
        let inherited = match context.sign {
            _ if context.origin != Origin::Body || self.is_descriptive() || value.contains('@') => Sign::None,
            Sign::Certain => Sign::UnlessReadable,
            Sign::None => Sign::None,
            _ => Sign::IfRandom,
        };
        match self.sign(context.origin).min(inherited) {
            _ if context.is_logprob || (context.is_error && is_prose) => false,
            Sign::Certain => true,
            Sign::UnlessWord => {
                // In a query or header even a word is a credential, unless it is in capitals: `token=USDC`.
                let is_plain =
                    is_word(value) && (context.origin == Origin::Body || !value.contains(char::is_lowercase));
                value.len() >= 4 && !is_prose && !is_plain && !values::is_url(value)
            }
            Sign::UnlessReadable => value.len() >= 6 && !is_prose && !is_readable(value),
            Sign::IfRandom => is_random(value),
            Sign::None => false,
        }
    }

    fn personal_kind(&self, value: &str, context: Context) -> Option<Kind> {
        let word_count = value.split_whitespace().count();
        let may_be_a_name = word_count <= MAX_NAME_WORDS && !value.contains(['_', '/', '@']);
        let is_plain_name = PLAIN_NAMES.contains(&*self.0.concat());
        let is_person = context.is_person && !context.is_product;
        let digits = value.chars().filter(|c| c.is_numeric()).count();
        let is_full_name = word_count >= 2 && value.split_whitespace().all(values::is_capitalised);
        Some(match () {
            () if value.len() > MAX_PERSONAL_CHARS || values::is_url(value) => return None,
            () if self.is_day_or_month_of_birth(context) && digits > 0 => Kind::BirthDay,
            () if self.names(&BIRTH_DATES) && has_digit(value) => Kind::BirthDate,
            () if self.names(&EMAILS) && word_count == 1 && value.split('@').count() == 2 => Kind::Email,
            () if self.names(&PHONES) && digits >= MIN_PHONE_DIGITS => Kind::Phone,
            () if self.names(&CARDS) && has_digit(value) && !self.has("last") => Kind::Card,
            () if self.is("zip") && values::is_file_name(value) => return None,
            () if self.names(&DETAILS) && !(context.is_error && word_count > 1) => Kind::Detail,
            () if !may_be_a_name || context.is_error => return None,
            () if self.is_someones_name() || (is_plain_name && is_person) => Kind::Name,
            () if context.is_persons_name && self.0.len() == 1 && ends_in(&self.0, &NAME_PARTS) => Kind::Name,
            () if is_full_name && ends_in(&self.0, &PEOPLE) => Kind::Name,
            () => return None,
        })
    }

    /// Classifies a string value with this name. Returns `None` if it need not be scrubbed.
    pub fn kind_of(&self, value: &str, context: Context) -> Option<Kind> {
        match () {
            () if values::is_placeholder(values::credential(value)) => None,
            () if self.holds_a_secret(values::credential(value), context) => Some(Kind::Secret),
            () => self.personal_kind(value, context),
        }
    }

    /// Classifies a JSON number with this name. One of under three digits is taken for a count or a flag.
    pub fn kind_of_number(&self, digits: &str, context: Context) -> Option<Kind> {
        match () {
            () if self.is_day_or_month_of_birth(context) => Some(Kind::BirthDay),
            () if digits.len() < 3 || !values::is_digits(digits) => None,
            () if ends_in(self.core(), &CODES) || self.0.last().is_some_and(|last| last == "pin") => {
                Some(Kind::SecretNumber)
            }
            () => {
                self.personal_kind(digits, context).filter(|kind| *kind != Kind::Name).map(|_| Kind::Number)
            }
        }
    }
}

impl Context {
    pub fn at(origin: Origin) -> Self {
        Self { origin, ..Self::default() }
    }

    /// Returns the context for a group called `name` that is nested in this one.
    pub fn below(self, name: &Name) -> Self {
        let is_outer = name.is("headers") || name.is("query");
        Self {
            origin: if is_outer { Origin::Outer } else { Origin::Body },
            sign: self.sign.min(name.sign(Origin::Body)),
            is_person: ends_in(&name.0, &PEOPLE) || name.is("from") || name.is("to"),
            is_persons_name: name.is("name") || name.is_someones_name(),
            is_product: false,
            is_birth_date: name.names(&BIRTH_DATES) || (self.is_birth_date && name.is("date")),
            is_logprob: self.is_logprob || name.has("logprobs"),
            is_error: self.is_error || name.is("errors"),
        }
    }

    /// Updates the context with what one field reveals about its group.
    pub fn notice(&mut self, field: &Name, value: &str) {
        // A repository has a `full_name` too.
        self.is_person |= field.is_sign_of_a_person() && (has_digit(value) || !value.contains('/'));
        self.is_product |= field.is("price") || field.is("sku");
        self.is_logprob |= field.is("logprob") || field.0 == ["log", "probability"];
    }
}
