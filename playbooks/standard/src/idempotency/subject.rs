//! What a write acts on, so that two writes are never merged across a third that may have undone the first.

use std::collections::BTreeSet;

use bulwark_protocols::json::Json;
use bulwark_sdk::http::{Request, Route};

use crate::intent;

/// A field whose name ends in one of these names a thing.
const NAMING_WORDS: &str = "id ids uuid guid arn sid sku ref account charge channel customer invoice order payment \
    intent ticket user";
/// An address in one of these fields is the same on every message.
const SENDER_WORDS: [&str; 3] = ["from", "sender", "reply"];
/// A POST with one of these in its name or path only tells somebody, and undoes no other kind of write.
const MESSAGE_WORDS: &str = "mail email message sms notification notify comment log";

pub struct Subject {
    service: String,
    endpoint: String,
    /// The values of the headers that name an account.
    account: Vec<String>,
    /// Without the query, and with a final `/`.
    path: String,
    /// The path alone names the thing, as that of a PUT does.
    is_addressed: bool,
    is_message: bool,
    /// The ids and addresses in the request.
    names: BTreeSet<String>,
}

/// The words of `order_id`, `orderId` or `/v1/orders`, in lower case.
fn words(name: &str) -> Vec<String> {
    let mut spaced = String::new();
    for character in name.chars() {
        if character.is_uppercase() && spaced.ends_with(char::is_lowercase) {
            spaced.push(' ');
        }
        spaced.push(if character.is_alphanumeric() { character } else { ' ' });
    }
    spaced.to_lowercase().split_whitespace().map(String::from).collect()
}

fn is_listed(word: &str, list: &str) -> bool {
    list.split_whitespace().any(|listed| word == listed || word.strip_suffix('s') == Some(listed))
}

/// Whether a field names a thing, by its name or since it holds an address.
fn is_name(field: &str, value: &str) -> bool {
    let words = words(field);
    let is_address = (value.contains('@') || value.starts_with('+')) && !value.contains(' ');
    match is_address {
        true => !words.iter().any(|word| SENDER_WORDS.contains(&word.as_str())),
        false => words.last().is_some_and(|word| is_listed(word, NAMING_WORDS)),
    }
}

fn names(request: &Request, query: &str) -> BTreeSet<String> {
    let mut fields: Vec<(String, String)> = form_urlencoded::parse(query.as_bytes()).into_owned().collect();
    if let Some(json) = Json::parse(&request.body) {
        // The id of a JSON-RPC call names the attempt.
        let json = json.get("params").filter(|_| json.is_json_rpc()).unwrap_or(json);
        let named = json.scalars().filter(|(field, value)| is_name(field, value.text().trim_matches('"')));
        fields.extend(named.map(|(field, value)| (field.into(), value.plain())));
    } else {
        for (field, values) in intent::form(request).unwrap_or_default() {
            fields.extend(values.into_iter().map(|value| (field.clone(), value)));
        }
    }
    fields.into_iter().filter(|(field, value)| is_name(field, value)).map(|(_, value)| value).collect()
}

impl Subject {
    pub fn of(request: &Request, route: &Route) -> Self {
        let (path, query) = request.path.split_once('?').unwrap_or((&request.path, ""));
        let accounts =
            request.headers.iter().filter(|(name, _)| name.contains("account") || name.contains("tenant"));
        let mut names = names(request, query);
        names.extend(route.params.iter().map(|(_, value)| value.clone()));
        let last_words = [words(&route.endpoint).pop(), words(path).pop()];
        Self {
            service: request.service.clone(),
            endpoint: route.endpoint.clone(),
            account: accounts.map(|(_, value)| value.clone()).collect(),
            path: format!("{}/", path.trim_end_matches('/')),
            is_addressed: request.method != "POST",
            is_message: request.method == "POST"
                && last_words.iter().flatten().any(|word| is_listed(word, MESSAGE_WORDS)),
            names,
        }
    }

    /// Adds the id of what the write made, by which a later write would undo it.
    pub fn learn(&mut self, reply: &[u8]) {
        if !self.names.is_empty() {
            self.names.extend(Json::parse(reply).and_then(|reply| reply.get("id")).map(Json::plain));
        }
    }

    /// Whether both may act on one thing. In doubt they do, since a write that is wrongly merged is lost.
    pub fn overlaps(&self, other: &Self) -> bool {
        if self.service != other.service || self.account != other.account {
            return false;
        }
        let is_nested = self.path.starts_with(&other.path) || other.path.starts_with(&self.path);
        if is_nested && (self.path != other.path || self.is_addressed || other.is_addressed) {
            return true;
        }
        let only_tells = self.endpoint != other.endpoint && (self.is_message || other.is_message);
        !only_tells
            && (self.names.is_empty() || other.names.is_empty() || !self.names.is_disjoint(&other.names))
    }
}

#[cfg(test)]
mod tests {
    use bulwark_sdk::http::Effect;

    use super::*;
    use crate::intent::tests::request;

    fn subject(write: &str) -> Subject {
        let (route, body) = write.split_at(write.find('{').unwrap_or(write.len()));
        let matched = Route { endpoint: route.trim().into(), effect: Effect::Write, params: Vec::new() };
        Subject::of(&request(route.trim(), &[], body), &matched)
    }

    #[test]
    fn two_writes_act_on_one_thing_unless_they_show_otherwise() {
        for (one, other, overlaps) in [
            (r#"PUT /door {"locked":true}"#, r#"PUT /door {"locked":false}"#, true),
            (r#"PUT /owner {"user_id":1}"#, r#"PUT /owner {"user_id":2}"#, true),
            ("POST /lock", "POST /unlock", true),
            (r#"POST /lock {"doorId":1}"#, r#"POST /unlock {"doorId":1}"#, true),
            (r#"POST /lock {"doorId":1}"#, r#"POST /unlock {"doorId":2}"#, false),
            (r#"POST /locks {"door_id":1}"#, r#"DELETE /locks/9 {"user_id":2}"#, true),
            (r#"POST /assign {"ticket":1,"user":2}"#, r#"POST /assign {"ticket":1,"user":3}"#, true),
            (
                r#"POST /mails {"from":"s@x.io","to":"a@x.io"}"#,
                r#"POST /mails {"from":"s@x.io","to":"b@x.io"}"#,
                false,
            ),
            (r#"POST /refunds {"order":7}"#, r#"POST /mails {"order":7}"#, false),
        ] {
            assert_eq!(subject(one).overlaps(&subject(other)), overlaps, "{one} and {other}");
        }
    }

    #[test]
    fn a_write_is_undone_by_the_id_that_it_was_given() {
        let (mut charge, refund) =
            (subject(r#"POST /charges {"customer":"c"}"#), subject(r#"POST /refunds {"charge":"ch_1"}"#));
        assert!(!charge.overlaps(&refund));
        charge.learn(br#"{"id":"ch_1"}"#);
        assert!(charge.overlaps(&refund));
    }
}
