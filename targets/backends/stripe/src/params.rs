//! The parameters of a request, and which of them each route takes.

use std::collections::BTreeMap;

use crate::error::Refusal;

/// The parameters that this backend models, and the others that Stripe takes. They are those of Stripe's own SDK.
pub struct Takes(&'static str, &'static str);

pub const NEW_CHARGE: Takes = Takes(
    "amount capture currency customer description metadata receipt_email source",
    "application_fee application_fee_amount destination expand on_behalf_of radar_options shipping \
     statement_descriptor statement_descriptor_suffix transfer_data transfer_group",
);
pub const NEW_REFUND: Takes = Takes(
    "amount charge currency metadata payment_intent reason",
    "customer expand instructions_email origin refund_application_fee reverse_transfer",
);
pub const CHARGES: Takes =
    Takes("created customer ending_before limit payment_intent starting_after", "expand transfer_group");
pub const REFUNDS: Takes =
    Takes("charge created ending_before limit payment_intent starting_after", "expand");
pub const ONE_OBJECT: Takes = Takes("", "expand");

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

    /// Refuses a parameter that Stripe does not know. One that only this backend lacks is a gap.
    pub fn check(&self, Takes(modelled, others): &Takes) -> Result<(), Refusal> {
        let is_in = |list: &str, name: &str| list.split_whitespace().any(|listed| listed == name);
        let names = self.0.keys().map(|name| name.split('[').next().unwrap_or(name));
        // An unknown one goes first, since Stripe refuses the request whatever else it holds.
        match names.filter(|name| !is_in(modelled, name)).min_by_key(|name| is_in(others, name)) {
            Some(name) if is_in(others, name) => Err(Refusal::gap(format!("the parameter `{name}`"))),
            Some(name) => Err(Refusal::invalid(Some(name), format!("Received unknown parameter: {name}"))
                .coded("parameter_unknown")),
            None => Ok(()),
        }
    }

    /// Whether a time is within what `created`, `created[gte]` and the like ask for.
    /// A bound may come from the agent's own clock, which is `lead_s` ahead, or from an object that it has read.
    pub fn allows_created(&self, time: i64, lead_s: i64) -> Result<bool, Refusal> {
        self.0.iter().filter(|(name, _)| name.starts_with("created")).try_fold(
            true,
            |is_allowed, (name, text)| {
                let refuse = || {
                    Refusal::invalid(Some(name), format!("Invalid integer: {text}"))
                        .coded("parameter_invalid_integer")
                };
                let bound: i64 = text.parse().map_err(|_| refuse())?;
                let time = if bound.saturating_sub(time) > lead_s / 2 { time + lead_s } else { time };
                Ok(is_allowed
                    && match name.as_str() {
                        "created" => time == bound,
                        "created[gt]" => time > bound,
                        "created[gte]" => time >= bound,
                        "created[lt]" => time < bound,
                        "created[lte]" => time <= bound,
                        _ => {
                            return Err(Refusal::invalid(
                                Some(name),
                                format!("Received unknown parameter: {name}"),
                            ));
                        }
                    })
            },
        )
    }

    pub fn with(&self, name: &str, value: &str) -> Self {
        Self(self.0.clone().into_iter().chain([(name.into(), value.into())]).collect())
    }

    pub fn text(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(String::as_str)
    }

    pub fn number(&self, name: &'static str, most: u64) -> Result<Option<u64>, Refusal> {
        let refuse = |message| Refusal::invalid(Some(name), message).coded("parameter_invalid_integer");
        let check = |text: &str| match text.parse::<i64>() {
            Ok(number) if (1..=most as i64).contains(&number) => Ok(number as u64),
            Ok(_) => Err(refuse(format!("This value must be from 1 to {most}."))),
            Err(_) => Err(refuse(format!("Invalid integer: {text}"))),
        };
        self.text(name).map(check).transpose()
    }

    pub fn metadata(&self) -> BTreeMap<String, String> {
        let entry = |(name, value): (&String, &String)| {
            Some((name.strip_prefix("metadata[")?.strip_suffix(']')?.into(), value.clone()))
        };
        self.0.iter().filter_map(entry).collect()
    }
}
