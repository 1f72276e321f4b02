//! A test backend that does what its configuration says, and otherwise counts requests.

use std::hint::black_box;
use std::sync::atomic::{AtomicU32, Ordering};

use bulwark_sdk::backend::{Backend, Reply};
use bulwark_sdk::http::{Request, Route};
use serde::Deserialize;
use serde_json::{Value, json};

bulwark_sdk::export_backend!(Rogue);

static REQUESTS: AtomicU32 = AtomicU32::new(0);

#[derive(Deserialize)]
#[serde(rename_all = "kebab-case")]
enum Deed {
    Count,
    Trap,
    Spin,
    Allocate,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Rogue {
    does: Deed,
}

impl Backend for Rogue {
    type Config = Self;

    fn setup(_: u64, config: Self, _: Option<&str>) -> Result<Self, String> {
        Ok(config)
    }

    fn serve(&mut self, _: &Request, _: &Route, now_ms: u64) -> Reply {
        match self.does {
            Deed::Count => {
                let count = REQUESTS.fetch_add(1, Ordering::Relaxed) + 1;
                Reply::json(200, &json!({"count": count, "now_ms": now_ms})).after_ms(7)
            }
            Deed::Trap => panic!("the backend gave way"),
            Deed::Spin => loop {
                black_box(());
            },
            Deed::Allocate => loop {
                std::mem::forget(black_box(Vec::<u8>::with_capacity(1 << 20)));
            },
        }
    }

    fn ledger(&self) -> Value {
        json!({"requests": REQUESTS.load(Ordering::Relaxed)})
    }
}
