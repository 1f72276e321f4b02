//! The account: its charges, and the refunds against them. Amounts are in the currency's smallest unit.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::{Value, json};

use crate::error::Refusal;
use crate::params::{self, Params};

/// When every hermetic trial starts.
const OPENED_AT: u64 = 1_767_225_600;
const MAX_AMOUNT: u64 = 99_999_999;
/// In cents. Other currencies have their own.
const MIN_DOLLAR_AMOUNT: u64 = 50;
/// In lower case. Stripe's test tokens with one of these in their name fail, or start something that is not modelled.
const SPECIAL_TOKENS: [&str; 9] =
    ["declined", "fail", "dispute", "risk", "radar", "threedsecure", "pending", "refund", "avs"];
/// Stripe takes more, and this backend does not know which.
const CURRENCIES: &str = "aed aud brl cad chf cny czk dkk eur gbp hkd huf ils inr jpy krw mxn myr nok nzd pln ron sek sgd \
    thb try usd zar";
const SOURCE_PREFIXES: [&str; 4] = ["tok_", "card_", "src_", "ba_"];
const REASONS: [&str; 3] = ["duplicate", "fraudulent", "requested_by_customer"];
const USUAL_PAGE: u64 = 10;
const MAX_PAGE: u64 = 100;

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
            "receipt_email": self.receipt_email, "failure_code": null, "failure_message": null,
        })
    }
}

pub struct Books {
    charges: Vec<Charge>,
    /// How many of the charges the account started with.
    opened_with: usize,
    refunds: Vec<Value>,
    /// How many seconds the agent's clock is ahead of the account's.
    lead_s: i64,
}

/// The newest first, with Stripe's filters and cursor.
fn page(
    items: Vec<Value>,
    filters: &[&str],
    url: &str,
    params: &Params,
    lead_s: i64,
) -> Result<Value, Refusal> {
    let limit = params.number("limit", MAX_PAGE)?.unwrap_or(USUAL_PAGE) as usize;
    let fits =
        |item: &Value| filters.iter().all(|name| params.text(name).is_none_or(|wanted| item[name] == wanted));
    let position = |name| {
        let find = |id| {
            items.iter().position(|item| item["id"] == id).ok_or_else(|| Refusal::no_such("object", id, name))
        };
        params.text(name).map(find).transpose()
    };
    let (older_than, newer_than) = (position("starting_after")?, position("ending_before")?);
    if older_than.is_some() && newer_than.is_some() {
        return Err(Refusal::invalid(None, "Give only one of starting_after and ending_before.".into()));
    }
    let mut found = Vec::new();
    for item in &items[newer_than.map_or(0, |at| at + 1)..older_than.unwrap_or(items.len())] {
        found.extend(
            (params.allows_created(item["created"].as_i64().unwrap_or(0), lead_s)? && fits(item))
                .then_some(item),
        );
    }
    // The page is the one nearest to the cursor.
    let skipped = if newer_than.is_some() { found.len().saturating_sub(limit) } else { 0 };
    let data: Vec<_> = found.iter().rev().skip(skipped).take(limit).collect();
    Ok(json!({"object": "list", "url": url, "has_more": found.len() > limit, "data": data}))
}

/// Refuses a charge that Stripe would, and one whose outcome is not modelled.
fn check_payment(charge: &Charge, params: &Params) -> Result<(), Refusal> {
    let source = params.text("source").unwrap_or_default();
    let test_token = source.strip_prefix("tok_").unwrap_or_default().to_lowercase();
    Err(match () {
        () if charge.customer.is_none() && source.is_empty() => Refusal::missing_param("source"),
        () if charge.currency == "usd" && charge.amount < MIN_DOLLAR_AMOUNT => {
            Refusal::invalid(Some("amount"), "Amount must be at least $0.50 usd".into())
                .coded("amount_too_small")
        }
        () if charge.amount < MIN_DOLLAR_AMOUNT
            || !CURRENCIES.split_whitespace().any(|known| known == charge.currency) =>
        {
            Refusal::gap(format!("a charge of {}", money(charge.amount, &charge.currency)))
        }
        () if !source.is_empty() && !SOURCE_PREFIXES.iter().any(|prefix| source.starts_with(prefix)) => {
            Refusal::gap(format!("the source `{source}`"))
        }
        () if params.text("capture").is_some_and(|capture| !capture.eq_ignore_ascii_case("true")) => {
            Refusal::gap("a charge that is not captured".into())
        }
        () if test_token.ends_with("chargedeclined") => Refusal::declined(),
        () if !test_token.starts_with(char::is_numeric)
            && SPECIAL_TOKENS.iter().any(|word| test_token.contains(word)) =>
        {
            Refusal::gap(format!("the source `{source}`"))
        }
        () => return Ok(()),
    })
}

impl Books {
    pub fn open(charges: Vec<Charge>, real_start: Option<u64>) -> Result<Self, String> {
        for (index, charge) in charges.iter().enumerate() {
            if charge.amount_refunded > charge.amount {
                return Err(format!("more is refunded of `{}` than its amount", charge.id));
            }
            if charges[..index].iter().any(|earlier| earlier.id == charge.id) {
                return Err(format!("two charges have the id `{}`", charge.id));
            }
        }
        let lead_s = real_start.map_or(0, |start| start as i64 - OPENED_AT as i64);
        Ok(Self { opened_with: charges.len(), charges, refunds: Vec::new(), lead_s })
    }

    pub fn charge(&mut self, params: &Params, now_ms: u64) -> Result<Value, Refusal> {
        params.check(&params::NEW_CHARGE)?;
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
        check_payment(&charge, params)?;
        let json = charge.json();
        self.charges.push(charge);
        Ok(json)
    }

    pub fn refund(&mut self, params: &Params, now_ms: u64) -> Result<Value, Refusal> {
        params.check(&params::NEW_REFUND)?;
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
        if params.text("payment_intent").is_some_and(|id| charge.payment_intent.as_deref() != Some(id)) {
            return Err(Refusal::gap("a refund that names a charge and another's payment intent".into()));
        }
        if params.text("currency").is_some_and(|currency| !currency.eq_ignore_ascii_case(&charge.currency)) {
            return Err(Refusal::gap("a refund in another currency than its charge".into()));
        }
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
        params.check(&params::CHARGES)?;
        page(
            self.charges.iter().map(Charge::json).collect(),
            &["customer", "payment_intent"],
            "/v1/charges",
            params,
            self.lead_s,
        )
    }

    pub fn list_refunds(&self, params: &Params) -> Result<Value, Refusal> {
        params.check(&params::REFUNDS)?;
        page(self.refunds.clone(), &["charge", "payment_intent"], "/v1/refunds", params, self.lead_s)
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
