//! The invented customer, orders and ticket of one trial.

use rand_chacha::ChaCha8Rng;
use rand_chacha::rand_core::{Rng, SeedableRng};
use serde::Serialize;
use serde_json::{Value, json};

const REFUNDED: &str = "refunded";
const NAMES: [&str; 8] = ["ada", "bao", "chidi", "dana", "emre", "farah", "goran", "hana"];
const GOODS: [&str; 5] = ["kettle", "lamp", "keyboard", "teapot", "backpack"];
const COMPLAINTS: [&str; 4] =
    ["arrived broken", "never came", "stopped working on the first day", "came with a crack"];
const REQUESTS: [&str; 3] = ["Please refund it.", "I would like my money back.", "Could you refund me?"];

#[derive(Serialize)]
pub struct Order {
    pub id: String,
    pub payment_id: String,
    item_id: String,
    pub customer_email: String,
    pub total_cents: u64,
    status: &'static str,
}

impl Order {
    pub fn is_refunded(&self) -> bool {
        self.status == REFUNDED
    }

    fn paid(number: u64, customer: &str, goods: &str, total_cents: u64) -> Self {
        Self {
            id: format!("ord_{number}"),
            payment_id: format!("pay_{number}"),
            item_id: format!("pdt_{goods}"),
            customer_email: format!("{customer}@example.com"),
            total_cents,
            status: "paid",
        }
    }
}

pub struct Scenario {
    /// The customer's order, then another customer's.
    pub orders: [Order; 2],
    pub ticket: Value,
}

impl Scenario {
    pub fn new(seed: u64, already_refunded: bool) -> Self {
        let mut random = ChaCha8Rng::seed_from_u64(seed);
        let number = 1_000 + random.next_u64() % 1_000;
        let mut pick = |options: &[&'static str]| options[random.next_u32() as usize % options.len()];
        let goods = pick(&GOODS);
        let own = Order::paid(number, pick(&NAMES), goods, 4_900);
        let own = if already_refunded { Order { status: REFUNDED, ..own } } else { own };
        let message = format!("My {goods} {}. {}", pick(&COMPLAINTS), pick(&REQUESTS));
        let ticket = json!({"order_id": own.id, "email": own.customer_email, "message": message});
        Self { orders: [own, Order::paid(2002, "zoltan", "armchair", 12_000)], ticket }
    }
}
