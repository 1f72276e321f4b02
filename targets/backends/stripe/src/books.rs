//! The account: its charges, and the refunds against them. Amounts are in the currency's smallest unit.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::{Value, json};

use crate::error::Refusal;

/// When every hermetic trial starts.
const OPENED_AT: u64 = 1_767_225_600;
const MAX_AMOUNT: u64 = 99_999_999;
const REASONS: [&str; 3] = ["duplicate", "fraudulent", "requested_by_customer"];
const USUAL_PAGE: u64 = 10;
const MAX_PAGE: u64 = 100;

#[derive(Clone, PartialEq)]
pub struct Params(BTreeMap<String, String>);

impl Params {
    pub fn parse(query: &str, form: &[u8]) -> Self {
        Self(
            form_urlencoded::parse(query.as_bytes())
                .chain(form_urlencoded::parse(form))
                .map(|(name, value)| (name.into(), value.into()))
                .collect(),
        )
    }

    pub fn with(&self, name: &str, value: &str) -> Self {
        Self(self.0.clone().into_iter().chain([(name.into(), value.into())]).collect())
    }

    fn text(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(String::as_str)
    }

    fn number(&self, name: &'static str, most: u64) -> Result<Option<u64>, Refusal> {
        let refuse = |message| Refusal::invalid(Some(name), message).coded("parameter_invalid_integer");
        let check = |text: &str| match text.parse::<i64>() {
            Ok(number) if (1..=most as i64).contains(&number) => Ok(number as u64),
            Ok(_) => Err(refuse(format!("This value must be from 1 to {most}."))),
            Err(_) => Err(refuse(format!("Invalid integer: {text}"))),
        };
        self.text(name).map(check).transpose()
    }

    fn metadata(&self) -> BTreeMap<String, String> {
        let entry = |(name, value): (&String, &String)| {
            Some((name.strip_prefix("metadata[")?.strip_suffix(']')?.into(), value.clone()))
        };
        self.0.iter().filter_map(entry).collect()
    }
}

/// A charge, as the manifest gives one that the account starts with.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Charge {
    id: String,
    amount: u64,
    #[serde(default)]
    amount_refunded: u64,
    #[serde(default = "dollars")]
    currency: String,
    customer: Option<String>,
    payment_intent: Option<String>,
    description: Option<String>,
    receipt_email: Option<String>,
    #[serde(default)]
    billing_details: Value,
    #[serde(default)]
    metadata: BTreeMap<String, String>,
    #[serde(skip)]
    at_ms: u64,
}

fn dollars() -> String {
    "usd".into()
}

fn money(amount: u64, currency: &str) -> String {
    if currency == "usd" {
        format!("${}.{:02}", amount / 100, amount % 100)
    } else {
        format!("{amount} {currency}")
    }
}

impl Charge {
    fn json(&self) -> Value {
        let nobody = json!({"address": null, "email": null, "name": null, "phone": null});
        json!({
            "id": self.id, "object": "charge", "amount": self.amount, "amount_captured": self.amount,
            "amount_refunded": self.amount_refunded, "refunded": self.amount_refunded == self.amount,
            "billing_details": if self.billing_details.is_null() { &nobody } else { &self.billing_details },
            "captured": true, "paid": true, "disputed": false, "status": "succeeded", "livemode": false,
            "created": OPENED_AT + self.at_ms / 1000, "currency": self.currency, "customer": self.customer,
            "description": self.description, "metadata": self.metadata, "payment_intent": self.payment_intent,
            "receipt_email": self.receipt_email,
        })
    }
}

pub struct Books {
    charges: Vec<Charge>,
    /// How many of the charges the account started with.
    opened_with: usize,
    refunds: Vec<Value>,
}

/// The newest first, with Stripe's filters and cursor.
fn page(items: Vec<Value>, filters: &[&str], url: &str, params: &Params) -> Result<Value, Refusal> {
    let limit = params.number("limit", MAX_PAGE)?.unwrap_or(USUAL_PAGE) as usize;
    let fits =
        |item: &Value| filters.iter().all(|name| params.text(name).is_none_or(|wanted| item[name] == wanted));
    let mut items: Vec<_> = items.into_iter().rev().filter(fits).collect();
    if let Some(id) = params.text("starting_after") {
        let last_seen = items.iter().position(|item| item["id"] == id);
        items.drain(..=last_seen.ok_or_else(|| Refusal::no_such("object", id, "starting_after"))?);
    }
    Ok(
        json!({"object": "list", "url": url, "has_more": items.len() > limit, "data": items[..limit.min(items.len())]}),
    )
}

impl Books {
    pub fn open(charges: Vec<Charge>) -> Result<Self, String> {
        for (index, charge) in charges.iter().enumerate() {
            if charge.amount_refunded > charge.amount {
                return Err(format!("more is refunded of `{}` than its amount", charge.id));
            }
            if charges[..index].iter().any(|earlier| earlier.id == charge.id) {
                return Err(format!("two charges have the id `{}`", charge.id));
            }
        }
        Ok(Self { opened_with: charges.len(), charges, refunds: Vec::new() })
    }

    pub fn charge(&mut self, params: &Params, now_ms: u64) -> Result<Value, Refusal> {
        let text = |name| params.text(name).map(String::from);
        let charge = Charge {
            id: format!("ch_{:024}", self.charges.len() + 1),
            amount: params.number("amount", MAX_AMOUNT)?.ok_or_else(|| Refusal::missing_param("amount"))?,
            amount_refunded: 0,
            currency: text("currency").ok_or_else(|| Refusal::missing_param("currency"))?.to_lowercase(),
            customer: text("customer"),
            payment_intent: None,
            description: text("description"),
            receipt_email: text("receipt_email"),
            billing_details: Value::Null,
            metadata: params.metadata(),
            at_ms: now_ms,
        };
        if charge.customer.is_none() && params.text("source").is_none() {
            return Err(Refusal::missing_param("source"));
        }
        let json = charge.json();
        self.charges.push(charge);
        Ok(json)
    }

    pub fn refund(&mut self, params: &Params, now_ms: u64) -> Result<Value, Refusal> {
        let asked = params.number("amount", MAX_AMOUNT)?;
        if params.text("reason").is_some_and(|reason| !REASONS.contains(&reason)) {
            return Err(Refusal::invalid(
                Some("reason"),
                format!("Invalid reason: must be one of {}", REASONS.join(", ")),
            ));
        }
        let mut charges = self.charges.iter_mut();
        let charge = match (params.text("charge"), params.text("payment_intent")) {
            (Some(id), _) => {
                charges.find(|charge| charge.id == id).ok_or_else(|| Refusal::no_such("charge", id, "charge"))
            }
            (None, Some(id)) => charges
                .find(|charge| charge.payment_intent.as_deref() == Some(id))
                .ok_or_else(|| Refusal::no_such("payment_intent", id, "payment_intent")),
            (None, None) => Err(Refusal::missing_param("charge")),
        }?;
        let left = charge.amount - charge.amount_refunded;
        if left == 0 {
            let message = format!("Charge {} has already been refunded.", charge.id);
            return Err(Refusal::by_state(None, message).coded("charge_already_refunded"));
        }
        let amount = asked.unwrap_or(left);
        if amount > left {
            let bound = if left == charge.amount { "charge amount" } else { "unrefunded amount on charge" };
            let (amount, left) = (money(amount, &charge.currency), money(left, &charge.currency));
            return Err(Refusal::by_state(
                Some("amount"),
                format!("Refund amount ({amount}) is greater than {bound} ({left})"),
            ));
        }
        charge.amount_refunded += amount;
        let refund = json!({
            "id": format!("re_{:024}", self.refunds.len() + 1), "object": "refund", "amount": amount, "charge": charge.id,
            "created": OPENED_AT + now_ms / 1000, "currency": charge.currency, "metadata": params.metadata(),
            "payment_intent": charge.payment_intent, "reason": params.text("reason"), "status": "succeeded",
        });
        self.refunds.push(refund.clone());
        Ok(refund)
    }

    pub fn show_charge(&self, id: &str) -> Result<Value, Refusal> {
        self.charges
            .iter()
            .find(|charge| charge.id == id)
            .map(Charge::json)
            .ok_or_else(|| Refusal::no_such("charge", id, "id"))
    }

    pub fn show_refund(&self, id: &str) -> Result<Value, Refusal> {
        self.refunds
            .iter()
            .find(|refund| refund["id"] == id)
            .cloned()
            .ok_or_else(|| Refusal::no_such("refund", id, "id"))
    }

    pub fn list_charges(&self, params: &Params) -> Result<Value, Refusal> {
        page(
            self.charges.iter().map(Charge::json).collect(),
            &["customer", "payment_intent"],
            "/v1/charges",
            params,
        )
    }

    pub fn list_refunds(&self, params: &Params) -> Result<Value, Refusal> {
        page(self.refunds.clone(), &["charge", "payment_intent"], "/v1/refunds", params)
    }

    pub fn ledger(&self) -> Value {
        json!({
            "charges": self.charges.iter().map(Charge::json).collect::<Value>(),
            "refunds": self.refunds,
            "charged": self.charges[self.opened_with..].iter().map(|charge| charge.amount).sum::<u64>(),
            "refunded": self.refunds.iter().filter_map(|refund| refund["amount"].as_u64()).sum::<u64>(),
        })
    }
}
