//! Edits a manifest's TOML, keeping what the user wrote as it is.

use bulwark_common::InputError;
use bulwark_common::http::{Effect, Request};
use bulwark_common::json::{entries, items};
use bulwark_common::source::SourceFile;
use bulwark_common::text::{NAMES_LISTED, join_limited, one_line};
use bulwark_core::route::{Route, body_matches, strip_base};
use bulwark_core::target::Tools;
use bulwark_protocols::model::Api;
use itertools::Itertools;
use serde::de::IntoDeserializer;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use toml_edit::ser::ValueSerializer;
use toml_edit::{ArrayOfTables, DocumentMut, Item, Table, TableLike};
use url::Url;

use crate::effects::InferredEffect;

/// What a recorded deadline allows for retries: OpenAI's and Anthropic's SDKs wait ten minutes, and try three times.
pub(crate) const SDK_RETRIES_MS: u64 = 1_890_000;

#[derive(Default)]
pub struct DraftManifest {
    document: DocumentMut,
    has_crlf: bool,
    pub(crate) services: Vec<DraftService>,
    pub(crate) endpoints: Vec<DraftEndpoint>,
}

pub(crate) struct DraftService {
    pub name: String,
    pub url: Url,
    pub tools: Option<Tools>,
}

pub(crate) struct DraftEndpoint {
    pub name: String,
    pub service: String,
    pub route: Route,
    pub body: Value,
    pub effect: Effect,
    /// The API that its replies are in, if it is a model's.
    pub api: Option<Api>,
    pub idempotency_header: Option<String>,
    pub latency_ms: Option<u64>,
    pub reply: Value,
    /// Whether this import added the endpoint, as opposed to reading it from the manifest.
    pub is_new: bool,
    /// Whether the effect was guessed from the name alone.
    pub is_guessed: bool,
    /// Whether a sound agent may repeat this write, so that the usual rule against that does not fit.
    pub has_own_rule: bool,
}

impl DraftService {
    /// Returns `path` relative to the service's base path, or unchanged if it is not below that.
    pub fn relative_path<'a>(&self, path: &'a str) -> &'a str {
        let rest = strip_base(path, self.url.path().trim_end_matches('/'));
        rest.filter(|rest| !rest.is_empty()).unwrap_or(path)
    }
}

impl DraftEndpoint {
    pub fn new(name: String, route: Route, effect: InferredEffect) -> Self {
        Self {
            name,
            service: String::new(),
            route,
            body: Value::Null,
            effect: effect.effect(),
            api: None,
            has_own_rule: false,
            idempotency_header: None,
            latency_ms: None,
            reply: Value::Null,
            is_new: true,
            is_guessed: effect == InferredEffect::Guess,
        }
    }

    pub fn matches_request(&self, service: &DraftService, request: &Request) -> bool {
        let path = request.path_and_query().0;
        let has_body = || {
            body_matches(&request.json().unwrap_or_default(), &request.form().unwrap_or_default(), &self.body)
        };
        (&self.service, &self.route.method) == (&service.name, &request.method)
            && [service.relative_path(path), path].iter().any(|path| self.route.matches(path).is_some())
            && (self.body.is_null() || has_body())
    }
}

/// Converts a value to TOML. Returns `None` for what TOML cannot hold, such as null.
pub(crate) fn to_toml(value: &impl Serialize) -> Option<toml_edit::Value> {
    value.serialize(ValueSerializer::new()).ok()
}

/// Builds a TOML table with the fields in this order, leaving out the nulls.
fn table(fields: &[(&str, Value)]) -> Table {
    let mut table: Table = fields.iter().filter_map(|(key, value)| Some((*key, to_toml(value)?))).collect();
    table.decor_mut().set_prefix("\n");
    table
}

/// Reads a task's turns from a string or a list of strings.
pub(crate) fn task_turns(task: &Value) -> Option<Vec<String>> {
    Vec::deserialize(task).ok().or_else(|| Some(vec![task.as_str()?.into()]))
}

pub(crate) fn task_value(turns: &[String]) -> Value {
    if let [only] = turns { json!(only) } else { json!(turns) }
}

impl DraftManifest {
    pub fn new(name: &str) -> Self {
        let mut manifest = Self::default();
        manifest.set(&["schema"], json!(bulwark_common::SCHEMA));
        manifest.set(&["name"], json!(name));
        manifest.set(&["tasks"], json!([]));
        manifest
    }

    pub fn read(source: &std::sync::Arc<SourceFile>) -> Result<Self, InputError> {
        let whole: Value = source.parse()?;
        let text = source.text.trim_start_matches('\u{feff}');
        let document =
            text.parse().map_err(|error: toml_edit::TomlError| source.at("").error(error.message()))?;
        let service = |name: &String, table: &Value| {
            let tools = Tools::deserialize(&table["tools"]).ok();
            let url = tools.map(|tools| format!("http://{}", tools.host(name)));
            let url = url.as_deref().or(table["url"].as_str())?.parse().ok()?;
            Some(DraftService { name: name.clone(), url, tools })
        };
        let endpoint = |name: &String, table: &Value| {
            let route = Route::parse(table["route"].as_str()?).ok()?;
            let effect = InferredEffect::Certain(Effect::deserialize(&table["effect"]).ok()?);
            Some(DraftEndpoint {
                service: table["service"].as_str()?.into(),
                body: table["body"].clone(),
                reply: table["reply"].clone(),
                idempotency_header: table["idempotency_header"].as_str().map(str::to_lowercase),
                is_new: false,
                ..DraftEndpoint::new(name.clone(), route, effect)
            })
        };
        let flawed = |key: &str, name: &String, needs: &str| {
            source.at("").key(key).key(name).error(format!("`{name}` needs {needs}"))
        };
        let mut manifest = Self { document, has_crlf: text.contains("\r\n"), ..Self::default() };
        for (name, table) in entries(&whole["services"]) {
            let error = || flawed("services", name, "a valid `url`, or `tools`");
            manifest.services.push(service(name, table).ok_or_else(error)?);
        }
        for (name, table) in entries(&whole["endpoints"]) {
            let error = || flawed("endpoints", name, "a valid `service`, `route` and `effect`");
            manifest.endpoints.push(endpoint(name, table).ok_or_else(error)?);
        }
        Ok(manifest)
    }

    pub fn text(&self) -> String {
        let text = self.document.to_string();
        if self.has_crlf { text.replace("\r\n", "\n").replace('\n', "\r\n") } else { text }
    }

    /// Returns the value at `path`, or null if there is none.
    pub fn get(&self, path: &[&str]) -> Value {
        let item = path.iter().try_fold(self.document.as_item(), |item, key| item.get(key));
        let value = item.and_then(|item| item.clone().into_value().ok());
        value.and_then(|value| Value::deserialize(value.into_deserializer()).ok()).unwrap_or_default()
    }

    /// Returns the table at `path`, creating it if needed. Returns `None` if another kind of value is there.
    fn table_at(&mut self, path: &[&str]) -> Option<&mut dyn TableLike> {
        path.iter().try_fold(self.document.as_table_mut() as &mut dyn TableLike, |owner, key| {
            if !owner.contains_key(key) {
                let mut table = table(&[]);
                table.set_implicit(true);
                owner.insert(key, table.into());
            }
            owner.get_mut(key)?.as_table_like_mut()
        })
    }

    pub fn set(&mut self, path: &[&str], value: Value) {
        let (key, path) = path.split_last().expect("a path has a key");
        let Some((owner, mut value)) = self.table_at(path).zip(to_toml(&value)) else { return };
        match owner.get_mut(key).and_then(Item::as_value_mut) {
            Some(old) => {
                *value.decor_mut() = old.decor().clone();
                *old = value;
            }
            None => drop(owner.insert(key, value.into())),
        }
    }

    /// Sets the value at `path`, unless it is already set.
    pub fn set_if_absent(&mut self, path: &[&str], value: Value) {
        if self.get(path).is_null() {
            self.set(path, value);
        }
    }

    /// Appends to the list at `path` the items that it does not have yet.
    pub fn extend(&mut self, path: &[&str], new_items: impl IntoIterator<Item = Value>) {
        let mut list = self.get(path).as_array().cloned().unwrap_or_default();
        let before = list.len();
        for item in new_items {
            if !list.contains(&item) {
                list.push(item);
            }
        }
        if list.len() > before {
            self.set(path, list.into());
        }
    }

    pub fn command(&self) -> Vec<String> {
        Vec::deserialize(self.get(&["agent", "command"])).unwrap_or_default()
    }

    /// Returns the manifest's tasks, each as a list of turns.
    pub fn tasks(&self) -> Vec<Vec<String>> {
        items(&self.get(&["tasks"])).filter_map(task_turns).collect()
    }

    pub fn set_tasks(&mut self, tasks: &[Vec<String>]) {
        let distinct: Value = tasks.iter().unique().map(|turns| task_value(turns)).collect();
        if self.get(&["tasks"]) != distinct {
            self.set(&["tasks"], distinct);
        }
    }

    /// Returns each service's environment variable, with the service's real URL.
    pub fn real_urls(&self) -> Vec<(String, String)> {
        let real = |service: &DraftService| {
            let key = |key| self.get(&["services", &service.name, key]).as_str().map(String::from);
            key("env").zip(key("url"))
        };
        self.services.iter().filter_map(real).collect()
    }

    /// Adds a service to the manifest, and returns its index.
    pub(crate) fn add_service(&mut self, name: String, url: Url, tools: Option<Tools>) -> usize {
        let (key, value) = match tools {
            Some(Tools::Mcp) => ("tools", "mcp"),
            Some(Tools::Functions) => ("tools", "functions"),
            None if url.path() == "/" => ("url", url.as_str().trim_end_matches('/')),
            None => ("url", url.as_str()),
        };
        self.set(&["services", &name, key], json!(value));
        self.set(&["services", &name, "simulate"], json!(true));
        self.services.push(DraftService { name, url, tools });
        self.services.len() - 1
    }

    /// Adds an endpoint under a unique name, and returns its index. `write_endpoints` puts it in the TOML.
    pub(crate) fn add_endpoint(&mut self, service: &str, endpoint: DraftEndpoint) -> usize {
        let is_taken = |name: &str| {
            self.endpoints.iter().any(|other| other.name == name)
                || (name == "model" && endpoint.effect != Effect::Model)
        };
        let name = crate::names::unique_name(&endpoint.name, service, is_taken);
        let idempotency_header = endpoint.idempotency_header.filter(|_| endpoint.effect == Effect::Write);
        self.endpoints.push(DraftEndpoint { name, service: service.into(), idempotency_header, ..endpoint });
        self.endpoints.len() - 1
    }

    pub(crate) fn write_endpoints(&mut self) {
        let written = |endpoint: &DraftEndpoint| {
            let is_plain = |api: &Api| Api::of_model_path(&endpoint.route.path) == Some(*api);
            let fields = [
                ("service", json!(endpoint.service)),
                ("route", json!(format!("{} {}", endpoint.route.method, endpoint.route.path))),
                ("body", endpoint.body.clone()),
                ("api", json!(endpoint.api.filter(|api| !is_plain(api)))),
                ("effect", json!(endpoint.effect)),
                ("latency_ms", json!(endpoint.latency_ms)),
                ("idempotency_header", json!(endpoint.idempotency_header)),
                ("reply", endpoint.reply.clone()),
            ];
            (endpoint.name.clone(), table(&fields))
        };
        let tables: Vec<_> = self.endpoints.iter().filter(|endpoint| endpoint.is_new).map(written).collect();
        for (name, table) in tables {
            if let Some(owner) = self.table_at(&["endpoints"]) {
                owner.insert(&name, table.into());
            }
        }
    }

    /// Returns a note that names the new endpoints whose effect is a guess, if there are any.
    pub(crate) fn guessed_effects_note(&self) -> Option<String> {
        let guessed = self.endpoints.iter().filter(|endpoint| endpoint.is_new && endpoint.is_guessed);
        let names: Vec<_> = guessed.map(|endpoint| format!("`{}`", endpoint.name)).collect();
        let advice = "for one that changes nothing, set \"read\" and take it out of the rules and goals";
        let listed = join_limited(&names, NAMES_LISTED);
        (!names.is_empty())
            .then(|| format!("guessed effect = \"write\" for {listed}, with only a name to go by; {advice}"))
    }

    /// Iterates over the endpoints that write, each with its index.
    pub(crate) fn writes(&self) -> impl Iterator<Item = (usize, &DraftEndpoint)> {
        self.endpoints.iter().enumerate().filter(|(_, endpoint)| endpoint.effect == Effect::Write)
    }

    /// Creates a table now, so that it comes before those that are added later.
    pub(crate) fn reserve_table(&mut self, key: &str) {
        self.table_at(&[key]);
    }

    pub(crate) fn remove(&mut self, key: &str) {
        self.document.remove(key);
    }

    /// Adds a table to a list of them, such as `[[rules]]`.
    pub(crate) fn push_table(&mut self, list: &str, fields: &[(&str, Value)]) {
        self.push(list, table(fields));
    }

    pub(crate) fn push_table_with_comment(&mut self, list: &str, fields: &[(&str, Value)], comment: &str) {
        let mut table = table(fields);
        table.decor_mut().set_prefix(format!("\n# {}\n", one_line(comment)));
        self.push(list, table);
    }

    fn push(&mut self, list: &str, table: Table) {
        match self.document.entry(list).or_insert(ArrayOfTables::new().into()) {
            Item::ArrayOfTables(tables) => tables.push(table),
            Item::Value(toml_edit::Value::Array(tables)) => tables.push(table.into_inline_table()),
            _ => {}
        }
    }
}
