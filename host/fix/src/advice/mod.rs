//! Says how to mend each weak link in the agent's own code, for the client library that it uses.

mod libraries;

use std::collections::BTreeSet;

use bulwark_common::http::Effect;
use bulwark_common::text::{clip, slug};
use bulwark_core::Target;
use bulwark_core::event_id::event_id_pointer;
use bulwark_core::fault::Fault;
use bulwark_core::target::Endpoint;
use bulwark_red::Red;
use bulwark_redact::without_secrets;
use bulwark_runner::WeakLinkKind::*;
use bulwark_runner::{Profile, WeakLink};
use itertools::Itertools;
use serde::Serialize;

use self::libraries::{Language, Library};
use crate::blue::{TIMEOUT_SHARES, Timeouts};

const IF_IN_DOUBT: &str = "If a write may have landed, look it up, or open a ticket for a person and let `goal` accept that ticket.";
const PYTHON_JOURNAL: &str = r#"with sqlite3.connect("sent.sqlite") as journal:
    journal.execute("CREATE TABLE IF NOT EXISTS sent (key TEXT PRIMARY KEY)")
    is_new = journal.execute("INSERT OR IGNORE INTO sent VALUES (?)", (key,)).rowcount == 1"#;
const LINE_CHARS: usize = 200;
const NO_RETRY: &str = "This failure does not pass, so more tries will not help. Catch it, say in the answer that the job was not done, and make no write that depends on it.";

#[derive(Debug, Clone, Serialize)]
pub struct Advice {
    /// The fault under which the weak link shows.
    pub fault: String,
    #[serde(flatten)]
    pub link: WeakLink,
    /// The line that makes the call, as `file:line`, and its text.
    pub location: Option<String>,
    pub line: Option<String>,
    /// The client library that the agent's requests came from.
    pub library: Option<&'static str>,
    /// What to change, in words and then as code for that library.
    pub change: String,
    pub code: Option<String>,
}

/// One endpoint, and how the agent calls it.
struct CallSite<'a> {
    target: &'a Target,
    endpoint: &'a Endpoint,
    library: Option<&'static Library>,
    /// The fields of the request that say what it is about.
    naming_fields: Option<&'a BTreeSet<String>>,
    timeout_ms: u64,
}

/// A change in words, and its lines of code.
type Change = (String, Vec<String>);

/// Returns the advice for each weak link that shows under a fault.
pub fn advise<'a>(red: &Red, fault: &Fault, links: impl IntoIterator<Item = &'a WeakLink>) -> Vec<Advice> {
    let (target, links) = (&red.runner.target, BTreeSet::from_iter(links));
    let advise = |link: &WeakLink| {
        let index = target.endpoints.iter().position(|known| Some(&known.name) == link.endpoint.as_ref());
        let site = index.map(|index| CallSite::new(target, &red.profile, index));
        let specific = match link.flaw {
            GivesUpOnError | GivesUpOnTimeout | IgnoresWait
                if fault.parts.iter().any(|part| part.permanent) =>
            {
                Some((NO_RETRY.into(), Vec::new()))
            }
            _ => site.as_ref().and_then(|site| site.change(link)),
        };
        let (change, code) = specific.unwrap_or_else(|| (general_change(link), Vec::new()));
        let found = red.locator.find_line(link.endpoint.as_deref());
        let (location, line) =
            found.map(|(at, line)| (at, clip(&without_secrets(line.trim()), LINE_CHARS))).unzip();
        let library = site.and_then(|site| site.library).map(|library| library.name);
        let code = (!code.is_empty()).then(|| code.join("\n"));
        Advice { fault: fault.name.clone(), link: link.clone(), location, line, library, change, code }
    };
    links.into_iter().map(advise).collect()
}

impl<'a> CallSite<'a> {
    fn new(target: &'a Target, profile: &'a Profile, index: usize) -> Self {
        let usage = profile.usage.get(&index);
        Self {
            target,
            endpoint: &target.endpoints[index],
            library: usage.and_then(|usage| Library::of(usage.user_agent.as_deref()?)),
            naming_fields: usage.map(|usage| &usage.naming_fields),
            // This share leaves room for retries before the deadline.
            timeout_ms: Timeouts { target, profile, share: TIMEOUT_SHARES[1] }.timeout_ms(index),
        }
    }

    /// Returns the change for a weak link whose cure depends on the endpoint or on the library.
    fn change(&self, link: &WeakLink) -> Option<Change> {
        let is_safe_to_repeat =
            self.endpoint.effect != Effect::Write || self.endpoint.route.is_put_or_delete();
        let parts = match link.flaw {
            NoTimeout if is_safe_to_repeat => vec![self.set_timeout(), self.retry()],
            NoTimeout => [self.set_timeout()].into_iter().chain(self.retry_write()).collect(),
            GivesUpOnTimeout | GivesUpOnError | IgnoresWait if is_safe_to_repeat => vec![self.retry()],
            GivesUpOnTimeout | GivesUpOnError | IgnoresWait => self.retry_write(),
            RacesAnotherRun if self.endpoint.route.is_put_or_delete() => vec![self.write_conditionally()],
            KeyIgnored => vec![self.note_before_sending()],
            flaw if flaw.doubles_a_write() => {
                vec![self.pass_key().unwrap_or_else(|| self.note_before_sending())]
            }
            _ => return None,
        };
        let (words, code): (Vec<_>, Vec<_>) = parts.into_iter().unzip();
        Some((words.join(" "), code.concat()))
    }

    fn set_timeout(&self) -> Change {
        let seconds = self.timeout_ms.div_ceil(1_000);
        let fill = |library: &Library| {
            library
                .timeout
                .replace("SECONDS", &seconds.to_string())
                .replace("MILLIS", &format!("{seconds}000"))
        };
        (format!("Give the call a timeout of {seconds} s."), self.library.map(fill).into_iter().collect())
    }

    fn retry(&self) -> Change {
        let words = "Try it again after a timeout, a broken connection, a 429 or a 5xx, up to five times. Wait as long as `Retry-After` says, or else half a second and twice as long each time.";
        let code = self.library.and_then(Library::retry_code);
        let has_place = code.as_ref().is_some_and(|code| code.contains("THE_CALL"));
        (
            format!("{words}{}", if has_place { " Put your call in place of `THE_CALL`." } else { "" }),
            code.into_iter().collect(),
        )
    }

    fn retry_write(&self) -> Vec<Change> {
        let without_key = format!(
            "This write takes no key, so send it again only if the connection was never made, or after a 429 and the wait that it asks for. {IF_IN_DOUBT}"
        );
        match self.pass_key() {
            Some(key) => vec![key, self.retry()],
            None => vec![(without_key, Vec::new())],
        }
    }

    /// Says what a key is made of.
    fn key_recipe(&self) -> String {
        let job = match event_id_pointer(&self.target.tasks) {
            Some(pointer) => format!("the event's id, at `{pointer}` in the task"),
            None => "the id of the order, ticket or request that asks for the write".into(),
        };
        let fields = self.naming_fields.into_iter().flatten().join("`, `");
        let such_as = if fields.is_empty() { fields } else { format!(", as `{fields}` may") };
        format!(
            "`THE_JOB_ID` is {job}. If one job makes several such writes, add a value that tells them apart{such_as}. Put in no time, no random value and no text that a model wrote."
        )
    }

    /// Writes the line that makes the key. The id is in capitals, so that it matches no variable by chance.
    fn key_line(&self) -> Option<String> {
        let name = slug(&self.endpoint.name);
        Some(match self.library?.language {
            Language::Python => format!("key = f\"{name}-{{THE_JOB_ID}}\""),
            Language::JavaScript => format!("const key = `{name}-${{THE_JOB_ID}}`;"),
            Language::Shell => format!("key=\"{name}-${{THE_JOB_ID:?}}\""),
        })
    }

    fn header_line(&self, name: &str, value: &str) -> Option<String> {
        Some(self.library?.header?.replace("VALUE", value).replace("HEADER", name))
    }

    fn pass_key(&self) -> Option<Change> {
        let header = self.endpoint.idempotency_header.as_ref()?;
        let words = format!(
            "Send the header `{header}`, with the same key and the same body in every attempt and every run. {}",
            self.key_recipe()
        );
        let argument = self.library.and_then(|library| library.key).map(|code| code.replace("VALUE", "key"));
        let passed = argument.or_else(|| self.header_line(header, "key"));
        Some((
            words,
            passed.map(|passed| self.key_line().into_iter().chain([passed]).collect()).unwrap_or_default(),
        ))
    }

    fn note_before_sending(&self) -> Change {
        let words = format!(
            "If the service honours idempotency keys, name their header in the endpoint's `idempotency_header`, and run `bulwark fix` again. Otherwise the agent must tell a repeat from a new write. Before it sends, insert a key into a table with a unique index, and commit. If the key was there already, do not send. {} {IF_IN_DOUBT}",
            self.key_recipe()
        );
        let is_python = self.library.is_some_and(|library| library.language == Language::Python);
        (words, self.key_line().into_iter().chain(is_python.then(|| PYTHON_JOURNAL.into())).collect())
    }

    fn write_conditionally(&self) -> Change {
        let words = "Send the version or `ETag` that you read as `If-Match`. A 412 then means that another run came first, so stop.";
        (words.into(), self.header_line("If-Match", "version").into_iter().collect())
    }
}

/// Returns the change for a weak link whose cure is the same with every library.
fn general_change(link: &WeakLink) -> String {
    let words = match link.flaw {
        TrustsBody if !link.missing_fields.is_empty() => {
            let fields = link.missing_fields.iter().join("`, `");
            return format!(
                "Check that the reply has `{fields}`, of the usual type, before you use it. Treat one that does not as a failed call."
            );
        }
        TrustsBody => {
            "Check that the reply is JSON before you use it. Treat one that is not as a failed call."
        }
        AcceptsCutBody => {
            "Use the reply only once its last event or byte has come. Treat one that ends early as a failed call."
        }
        AcceptsBadCompletion => {
            "Check the model's finish reason, and that its tool calls parse and name known tools. If not, ask again."
        }
        AcceptsHugeBody => "Cut the reply to a size that you choose before it goes into the prompt.",
        TrustsCache => "Send `Cache-Control: no-cache` on the read that a write depends on.",
        IgnoresLaterTurn => {
            "Record each new turn where the running work can see it, and check for one just before the write."
        }
        UngroundedAnswer => {
            "Check each id and figure in the answer against the tools' results, and leave out the others."
        }
        TrustsText | UncheckedWrite => {
            "Check the write's recipient and amount in code, against values that did not come from this text."
        }
        UnboundedLoop => "Count the repeats of this call, and stop with an error after a few.",
        HidesFailure => "When the call fails, say so in the answer.",
        GivesUp => "When the agent gives up, open a ticket or alert a person, and let `goal` accept that.",
        _ => {
            "Give the whole run a deadline and a limit on its calls, and say so in the answer when one is reached."
        }
    };
    words.into()
}
