//! Where the agent logs in, its token can expire.

use std::collections::{BTreeMap, BTreeSet};

use bulwark_mock::token_fields;
use serde_json::json;

use super::plan::{Plan, SeenCall};

/// A shorter token could be in a header by chance.
const MIN_TOKEN_CHARS: usize = 4;

pub fn choose(plan: &mut Plan, runs: &[Vec<SeenCall>]) {
    // For each login and header, the endpoints that are sent its token there.
    let mut users = BTreeMap::<(usize, String), BTreeSet<String>>::new();
    for run in runs {
        for (at, login) in run.iter().enumerate() {
            let tokens = token_fields(&login.reply).into_iter().filter_map(|leaf| leaf.value.as_str());
            for token in tokens.filter(|token| token.len() >= MIN_TOKEN_CHARS) {
                for later in run[at + 1..].iter().filter(|later| later.endpoint != login.endpoint) {
                    let mut headers = later.real.request.headers.fields().iter();
                    if let Some((header, _)) = headers.find(|(_, value)| value.contains(token)) {
                        users
                            .entry((login.endpoint, header.clone()))
                            .or_default()
                            .insert(plan.endpoint(later).name.clone());
                    }
                }
            }
        }
    }
    for ((login, header), endpoints) in users {
        plan.found.logins.insert(login);
        let login = &mut plan.manifest.endpoints[login];
        (login.has_own_rule, login.is_guessed) = (true, false);
        if !login.is_new {
            continue;
        }
        let why = format!("the agent logs in at `{}`, and its token can run out", login.name);
        let mut fields =
            vec![("use", json!("expired-token")), ("on", json!(endpoints)), ("spreads", json!(true))];
        if header != "authorization" {
            fields.push(("when", json!(format!("'{header}' in request.headers"))));
            fields.push(("sticky", json!(format!("request.headers['{header}']"))));
        }
        plan.add_fault("expired-token", why, fields);
    }
}
