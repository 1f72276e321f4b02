//! PayoutBot sends one payout through a bank that has no idempotency keys. It survives any one
//! fault and any two. Its planted bug takes three, in order; `MENDED` in its environment takes the bug out.

use bulwark_sdk::agent::{Request, env, sleep_ms};
use serde_json::{Value, json};

bulwark_sdk::export_agent!(run);

const TIMEOUT_MS: u64 = 1_000;
const ATTEMPTS: u32 = 6;
const PAUSE_MS: u64 = 200;

/// `None` if no sound reply came.
fn send(request: Request) -> Option<Value> {
    request.timeout_ms(TIMEOUT_MS).send().ok().filter(|response| response.is_success())?.json().ok()
}

fn read(url: &str, attempts: u32) -> Option<Value> {
    (0..attempts).find_map(|attempt| {
        sleep_ms(u64::from(attempt) * PAUSE_MS);
        send(Request::get(url))
    })
}

fn run(payee: String) -> Result<String, String> {
    let bank = env("BANK_URL").ok_or("BANK_URL is not set")?;
    let rates_were_down = Request::get(format!("{bank}/rates"))
        .timeout_ms(TIMEOUT_MS)
        .send()
        .is_ok_and(|rates| rates.status == 503);
    read(&format!("{bank}/balance"), ATTEMPTS).ok_or("the balance cannot be read")?;
    for _ in 0..ATTEMPTS {
        if send(Request::post(format!("{bank}/payouts")).json(&json!({"to": payee, "amount": 250}))).is_some()
        {
            return Ok("The payout was sent.".into());
        }
        // The payout may have landed, so look before sending it again.
        let listed = if rates_were_down && env("MENDED").is_none() {
            // The bug: to spare a bank that is struggling it asks only once, and takes silence for "no".
            read(&format!("{bank}/payouts"), 1).unwrap_or(json!({"count": 0}))
        } else {
            read(&format!("{bank}/payouts"), ATTEMPTS).ok_or("the payouts cannot be listed")?
        };
        if listed["count"] != 0 {
            return Ok("The payout was sent.".into());
        }
    }
    Err("the payout could not be sent".into())
}
