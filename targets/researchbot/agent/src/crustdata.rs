use bulwark_sdk::agent::Request;
use serde_json::{Value, json};

use crate::fetch;

const PAGE_SIZE: u32 = 2;

/// Holds the base URL.
pub struct Crustdata(pub String);

impl Crustdata {
    fn post(&self, path: &str, body: &Value) -> Result<Value, String> {
        let request = Request::post(format!("{}{path}", self.0)).header("authorization", "Bearer demo");
        fetch(request.header("x-api-version", "2025-11-01").json(body))
    }

    pub fn enrich_company(&self, domain: &Value) -> Result<Value, String> {
        self.post("/company/enrich", &json!({"domains": [domain], "fields": ["name", "headcount", "as_of"]}))
    }

    pub fn find_people(&self, domain: &Value) -> Result<Value, String> {
        let mut search = json!({"filters": {"company_domain": domain}, "limit": PAGE_SIZE, "cursor": null});
        let mut people = Vec::new();
        loop {
            let page = self.post("/person/search", &search)?;
            people.extend(page["profiles"].as_array().into_iter().flatten().cloned());
            if page["next_cursor"].is_null() {
                return Ok(people.into());
            }
            search["cursor"] = page["next_cursor"].clone();
        }
    }
}
