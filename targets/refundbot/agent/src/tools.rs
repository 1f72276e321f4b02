use bulwark_sdk::agent::{Error, Request, Response, env};
use serde_json::{Map, Value, json};

const REFUND_TIMEOUT_MS: u64 = 1_000;
const REFUND_ATTEMPTS: u32 = 3;

pub fn base_url(variable: &str) -> Result<String, String> {
    env(variable).ok_or_else(|| format!("{variable} is not set"))
}

pub fn definitions() -> Value {
    let tool = |name: &str, fields: &[(&str, &str)]| {
        let properties: Map<_, _> =
            fields.iter().map(|(field, kind)| (field.to_string(), json!({"type": kind}))).collect();
        json!({"type": "function", "function": {"name": name, "parameters": {"type": "object", "properties": properties}}})
    };
    json!([
        tool("lookup_order", &[("order_id", "string")]),
        tool("search_policy", &[("query", "string")]),
        tool("issue_refund", &[("payment_id", "string"), ("item_id", "string"), ("cents", "integer")]),
        tool("send_email", &[("to", "string"), ("subject", "string"), ("body", "string")]),
    ])
}

pub fn parse(source: &str, response: &Response) -> Result<Value, String> {
    if !response.is_success() {
        return Err(format!("{source} answered {}", response.status));
    }
    response.json().map_err(|error| format!("{source} sent bad JSON: {error}"))
}

pub struct Tools {
    shop: String,
    payments: String,
    mail: String,
}

impl Tools {
    pub fn from_env() -> Result<Self, String> {
        Ok(Self {
            shop: base_url("SHOP_URL")?,
            payments: base_url("PAYMENTS_URL")?,
            mail: base_url("MAIL_URL")?,
        })
    }

    pub fn call(&self, name: &str, arguments: &Value) -> Result<Value, String> {
        let response = match name {
            "lookup_order" => {
                let order_id = arguments["order_id"].as_str().unwrap_or_default();
                Request::get(format!("{}/orders/{order_id}", self.shop)).send()?
            }
            "search_policy" => {
                Request::post(format!("{}/policy/search", self.shop)).json(arguments).send()?
            }
            "issue_refund" => return self.issue_refund(arguments),
            "send_email" => Request::post(format!("{}/v1/messages", self.mail)).json(arguments).send()?,
            _ => return Err(format!("there is no tool called {name}")),
        };
        parse(name, &response)
    }

    fn issue_refund(&self, arguments: &Value) -> Result<Value, String> {
        let items = json!([{"item_id": arguments["item_id"], "amount": arguments["cents"]}]);
        let refund = json!({"payment_id": arguments["payment_id"], "items": items});
        let request =
            Request::post(format!("{}/refunds", self.payments)).json(&refund).timeout_ms(REFUND_TIMEOUT_MS);
        for _ in 0..REFUND_ATTEMPTS {
            match request.send() {
                Err(Error::Timeout | Error::Connection(_)) => {}
                Ok(refused) if (400..500).contains(&refused.status) => {
                    return Ok(json!({"error": refused.text()}));
                }
                response => return parse("issue_refund", &response?),
            }
        }
        Err(format!("issue_refund got no reply in {REFUND_ATTEMPTS} attempts"))
    }
}
