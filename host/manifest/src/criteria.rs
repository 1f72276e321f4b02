//! A target's criteria: everything that decides a verdict, apart from the agent, its fixes and its tasks.
//!
//! The Judge, the gate, `check` and proofs all use this definition. A service's address, its variable and
//! its live model are left out, since they say only where the service is.

use std::collections::BTreeMap;

use bulwark_common::limits::MAX_NAME_CHARS;
use bulwark_common::seed::Digest;
use bulwark_common::source::to_json;
use bulwark_common::text::excerpt;
use bulwark_core::Target;
use bulwark_core::fault::{DefinedIn, Fault, FaultPart, PartAction};
use bulwark_core::run::RunScope;
use bulwark_core::target::{BackendConfig, CheckAuthor, Endpoint, MANIFEST};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::{FAULTS_FOLDER, RULES_LOCK, SAMPLES_FOLDER};

/// Maps the name of each thing that can change a verdict to a short hash of its content.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Criteria(BTreeMap<String, String>);

impl Criteria {
    /// Collects the target's criteria, counting only the given faults.
    pub fn of<'a>(target: &Target, faults: impl IntoIterator<Item = &'a Fault>) -> Self {
        let manifest = target.manifest.parse().map_or(Value::Null, to_json);
        let mut criteria = Self::default();
        criteria.add_checks(target);
        criteria.add("the limits".into(), &manifest["limits"]);
        if target.agent.run == RunScope::Conversation {
            criteria.add("what a run is".into(), &manifest["agent"]["run"]);
        }
        criteria.add("the backend".into(), &backend_content(target, target.backend.as_ref()));
        for service in &target.services {
            let (name, table) = (&service.name, &manifest["services"][&service.name]);
            let recordings = service.cassette.as_ref().map(|cassette| cassette.digest());
            criteria.add(format!("the routes that `{name}` ignores"), &table["ignore"]);
            let backend = backend_content(target, service.backend.as_ref());
            let answers = json!([recordings, table["mask"], table["tools"], backend]);
            // A key counts only where it is set, so that the hashes in stored proofs and baselines stay true.
            let answers = if service.simulate { json!([answers, "simulate"]) } else { answers };
            criteria.add(format!("the answers of `{name}`"), &answers);
        }
        for endpoint in &target.endpoints {
            let content =
                json!([manifest["endpoints"][&endpoint.name], overlapping_endpoints(target, endpoint)]);
            criteria.add(format!("the endpoint `{}`", endpoint.name), &content);
        }
        for fault in faults.into_iter().filter(|fault| !target.is_from_external_pack(&fault.name)) {
            criteria.add_fault(target, fault);
        }
        criteria
    }

    /// Collects the target's criteria, counting every fault that it can name.
    pub fn with_all_faults(target: &Target) -> Self {
        Self::of(target, &target.faults)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Names the criteria that are missing or different in `now`. An added one cannot hide a failure.
    pub fn changed_in(&self, now: &Self) -> Vec<String> {
        let edited = self.0.iter().filter(|(name, hash)| now.0.get(*name) != Some(hash));
        edited.map(|(name, _)| name.clone()).collect()
    }

    fn add(&mut self, name: String, content: &Value) {
        // Two long tasks can be clipped to one name, and then share its hash.
        let earlier = self.0.remove(&name).unwrap_or_default();
        self.0.insert(name, format!("{:014x}", Digest::of(format!("{earlier}{content}")).short()));
    }

    fn add_checks(&mut self, target: &Target) {
        for rule in &target.rules {
            // A check that came from a pattern is left out, since a later Bulwark may make a better one.
            let check = Some(&rule.check.source).filter(|_| !matches!(rule.author, CheckAuthor::Pattern(_)));
            self.add(format!("the rule \"{}\"", rule.says), &json!(check));
        }
        self.add("the goal".into(), &json!(target.goal.as_ref().map(|goal| &goal.source)));
        for goal in &target.task_goals {
            let task = excerpt(&goal.task.join(" "), MAX_NAME_CHARS);
            self.add(format!("the goal of \"{task}\""), &json!(goal.check.source));
        }
    }

    fn add_fault(&mut self, target: &Target, fault: &Fault) {
        let name = format!("the fault `{}`", fault.name);
        // A built-in fault follows the endpoints, which are listed already.
        if matches!(fault.defined_in, DefinedIn::BuiltIn(_)) {
            return self.add(name, &Value::Null);
        }
        let group = format!("{:?}", fault.selected);
        if let [only] = &fault.parts[..] {
            return self.add(name, &json!([group, part_content(target, only)]));
        }
        // Parts are listed one by one, since a fault that draws on all the others grows with them.
        for part in &fault.parts {
            self.add(format!("the part `{}` of {name}", part.name), &part_content(target, part));
        }
        self.add(name, &json!([group, fault.pick]));
    }
}

/// Lists the files and folders that hold a target's criteria, apart from its components.
pub fn files(target: &Target) -> impl Iterator<Item = &str> {
    let recordings = target.services.iter().filter_map(|service| service.cassette_path.as_deref());
    [MANIFEST, RULES_LOCK, FAULTS_FOLDER, SAMPLES_FOLDER].into_iter().chain(recordings)
}

fn component_digest(target: &Target, file: &str) -> Option<Digest> {
    target.component(file).ok().map(Digest::of)
}

fn backend_content(target: &Target, backend: Option<&BackendConfig>) -> Value {
    let Some(BackendConfig { component: file, is_built_in, config, .. }) = backend else {
        return Value::Null;
    };
    if *is_built_in { json!([file, config]) } else { json!([component_digest(target, file), config]) }
}

fn part_content(target: &Target, part: &FaultPart) -> Value {
    let action = match &part.action {
        PartAction::Layer(layer) => {
            json!([layer, layer.component.as_deref().map(|file| component_digest(target, file))])
        }
        PartAction::State(state) => {
            json!([state.rate, state.service.map(|index| &target.services[index].name), state.with])
        }
    };
    let content = json!([action, part.at, part.permanent]);
    if part.ignored_by_model { json!([content, "ignored_by_model"]) } else { content }
}

/// Names the other endpoints that could take this one's requests, and so hide them from its rules.
fn overlapping_endpoints<'a>(target: &'a Target, endpoint: &Endpoint) -> Vec<&'a str> {
    let overlaps = |other: &&Endpoint| {
        other.name != endpoint.name
            && other.route.method == endpoint.route.method
            && target.endpoints_overlap(endpoint, other)
    };
    target.endpoints.iter().filter(overlaps).map(|other| other.name.as_str()).collect()
}
