//! The spend ledger. It writes a call's worst-case cost to disk before the call, and refunds the difference
//! once the true cost is known. So neither concurrent calls, in any process, nor a crash can exceed the cap.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};

use bulwark_common::{InputError, SCHEMA};
use bulwark_http::client::TransportError;
use bulwark_protocols::model::{self, Tokens};
use parking_lot::{Condvar, Mutex};
use serde::{Deserialize, Serialize};

use crate::price::Price;
use crate::transport::CallResult;

const FOLDER: &str = "spend";

pub struct SpendLedger {
    out: PathBuf,
    cap_microdollars: i64,
    state: Mutex<SpendState>,
    call_finished: Condvar,
}

#[derive(Default)]
struct SpendState {
    /// The day's ledger file. The next two fields are how much of it has been read, and the total so far.
    file: PathBuf,
    read_bytes: u64,
    microdollars: i64,
    in_flight: usize,
    is_capped: bool,
    spent_this_run: BTreeMap<(&'static str, String), ModelSpend>,
}

/// One line of a ledger file. A day's spending is the sum of its lines.
#[derive(Serialize, Deserialize)]
struct SpendEntry {
    schema: u32,
    entry: String,
    role: String,
    model: String,
    microdollars: i64,
}

/// The role and model that a call is charged to, and the model's price.
pub struct Account {
    pub role: &'static str,
    pub model: String,
    pub price: Price,
}

/// What one run spent in one role on one model.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ModelSpend {
    pub role: String,
    pub model: String,
    pub price: Price,
    pub calls: u64,
    pub input_tokens: u64,
    pub output_tokens: u64,
    /// The input tokens that were read from a cache. The next field counts those written to one.
    #[serde(default)]
    pub cached_tokens: u64,
    #[serde(default)]
    pub cache_write_tokens: u64,
    /// The calls whose usage the server did not report, and which count at their worst case.
    pub estimated_calls: u64,
}

impl ModelSpend {
    pub fn dollars(&self) -> f64 {
        let (input, output) = (self.input_tokens, self.output_tokens);
        let (cached, cache_written) = (self.cached_tokens, self.cache_write_tokens);
        self.price.rates.dollars(Tokens { input, output, cached, cache_written })
    }
}

/// The money set aside for one call. Unless it is settled, the call is charged at its worst case.
pub struct Reservation<'a> {
    ledger: &'a SpendLedger,
    account: &'a Account,
    path: PathBuf,
    tokens: Tokens,
    is_estimate: bool,
}

#[expect(clippy::disallowed_methods, reason = "money is spent in real time")]
fn today() -> String {
    jiff::Timestamp::try_from(std::time::SystemTime::now()).unwrap_or_default().strftime("%F").to_string()
}

impl SpendState {
    /// Locks the file and reads what others have added. The lock lasts as long as the handle.
    fn open(&mut self, path: &Path) -> io::Result<File> {
        let mut file = File::options().read(true).write(true).create(true).truncate(false).open(path)?;
        file.lock()?;
        if self.file != path || file.metadata()?.len() < self.read_bytes {
            (self.file, self.read_bytes, self.microdollars) = (path.into(), 0, 0);
        }
        let mut added = Vec::new();
        file.seek(SeekFrom::Start(self.read_bytes))?;
        file.read_to_end(&mut added)?;
        for text in added.split_inclusive(|byte| *byte == b'\n').filter(|text| text.ends_with(b"\n")) {
            let line = serde_json::from_slice(text).ok().filter(|line: &SpendEntry| line.schema == SCHEMA);
            let line =
                line.ok_or_else(|| io::Error::other("a line of it is damaged, or is a later Bulwark's"))?;
            self.microdollars = self.microdollars.saturating_add(line.microdollars);
            self.read_bytes += text.len() as u64;
        }
        // Drop a partly written last line. It is a call that was never made, or a refund that is now lost.
        file.set_len(self.read_bytes)?;
        file.seek(SeekFrom::End(0))?;
        Ok(file)
    }
}

impl Account {
    fn append_entry(&self, file: &mut File, entry: &str, microdollars: i64) -> io::Result<()> {
        let (role, model) = (self.role.into(), self.model.clone());
        let line = SpendEntry { schema: SCHEMA, entry: entry.into(), role, model, microdollars };
        file.write_all((serde_json::to_string(&line)? + "\n").as_bytes())?;
        file.sync_data()
    }
}

impl SpendLedger {
    /// Creates a ledger with a cap per UTC day, shared by all runs that use `out`. It writes nothing yet.
    pub fn new(out: &Path, cap_dollars: f64) -> Self {
        let cap_microdollars = (cap_dollars * 1e6).round() as i64;
        Self { out: out.into(), cap_microdollars, state: Mutex::default(), call_finished: Condvar::new() }
    }

    pub fn is_capped(&self) -> bool {
        self.state.lock().is_capped
    }

    /// Returns what this run has spent, for each role and model.
    pub fn spent(&self) -> Vec<ModelSpend> {
        self.state.lock().spent_this_run.values().cloned().collect()
    }

    fn make_folder(&self) -> io::Result<()> {
        let is_new = !self.out.exists();
        fs::create_dir_all(self.out.join(FOLDER))?;
        if is_new { fs::write(self.out.join(".gitignore"), "*\n") } else { Ok(()) }
    }

    /// Reserves a call's worst-case cost, at one input token per byte. Fails if that would exceed the cap.
    pub fn reserve<'a>(
        &'a self,
        account: &'a Account,
        request: &[u8],
        max_output_tokens: u64,
    ) -> Result<Reservation<'a>, InputError> {
        let rates = account.price.rates;
        let mut tokens = Tokens::new(request.len() as u64, max_output_tokens);
        if rates.cache_write > Some(rates.input) {
            tokens.cache_written = tokens.input;
        }
        let worst = rates.microdollars(tokens);
        let path = self.out.join(FOLDER).join(today() + ".jsonl");
        let unusable = |error: io::Error| {
            let message = format!("no model is called without the spend ledger, {}: {error}", path.display());
            InputError::new(message)
                .hint("free some disk space or correct that file, or choose another folder with `--out`")
        };
        self.make_folder().map_err(unusable)?;
        let mut state = self.state.lock();
        loop {
            let mut file = state.open(&path).map_err(unusable)?;
            if worst == 0 || state.microdollars.saturating_add(worst) <= self.cap_microdollars {
                account.append_entry(&mut file, "reserved", worst).map_err(unusable)?;
                state.in_flight += 1;
                return Ok(Reservation { ledger: self, account, path, tokens, is_estimate: true });
            }
            if state.in_flight == 0 {
                state.is_capped = true;
                return Err(self.cap_error(account, state.microdollars, worst));
            }
            // Wait for a call in flight to finish. Most cost less than their worst case, which frees room.
            drop(file);
            self.call_finished.wait(&mut state);
        }
    }

    fn cap_error(&self, account: &Account, spent: i64, worst: i64) -> InputError {
        let [cap, spent, worst] = [self.cap_microdollars, spent, worst].map(|amount| amount as f64 / 1e6);
        let mut hint = "raise `--max-spend`".to_owned();
        if account.price.assumed {
            let model = &account.model;
            hint +=
                &format!(", or set the price of `{model}` in BULWARK_PRICES, since a high price is assumed");
        }
        InputError::new(format!(
            "a call that may cost ${worst:.4} would pass the spend cap of ${cap} a day, of which ${spent:.4} is used"
        ))
        .hint(hint)
    }
}

impl Reservation<'_> {
    /// Replaces the reserved cost with the true one. A refused call costs nothing. If the answer was lost
    /// or reports no usage, the worst case is charged.
    pub fn settle(mut self, outcome: &CallResult) {
        let used = match outcome {
            Ok(response) if response.head.is_success() => model::reported(&response.body),
            Err(TransportError { may_have_arrived: true, .. }) => None,
            _ => Some(Tokens::default()),
        };
        let Some(used) = used else { return };
        let rates = self.account.price.rates;
        let change = rates.microdollars(used) - rates.microdollars(self.tokens);
        (self.tokens, self.is_estimate) = (used, false);
        // If the refund cannot be written, the worst case stays charged.
        if let Ok(mut file) = self.ledger.state.lock().open(&self.path) {
            let _ = self.account.append_entry(&mut file, "settled", change);
        }
    }
}

impl Drop for Reservation<'_> {
    fn drop(&mut self) {
        let Account { role, model, price } = self.account;
        let mut state = self.ledger.state.lock();
        let spent = state.spent_this_run.entry((*role, model.clone())).or_insert(ModelSpend {
            role: role.to_string(),
            model: model.clone(),
            price: *price,
            calls: 0,
            input_tokens: 0,
            output_tokens: 0,
            cached_tokens: 0,
            cache_write_tokens: 0,
            estimated_calls: 0,
        });
        spent.calls += 1;
        spent.input_tokens += self.tokens.input;
        spent.output_tokens += self.tokens.output;
        spent.cached_tokens += self.tokens.cached;
        spent.cache_write_tokens += self.tokens.cache_written;
        spent.estimated_calls += u64::from(self.is_estimate);
        state.in_flight -= 1;
        self.ledger.call_finished.notify_all();
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::AtomicU64;
    use std::sync::atomic::Ordering::Relaxed;

    use bulwark_core::usage::Rates;

    use super::*;
    use crate::transport::json_reply;

    /// Returns an account that pays a dollar for each output token.
    fn account() -> Account {
        Account { role: "blue", model: "m".into(), price: Price::known(Rates::new(0.0, 1e6)) }
    }

    fn used(tokens: u64) -> CallResult {
        Ok(json_reply(&serde_json::json!({"input_tokens": 0, "output_tokens": tokens})))
    }

    fn days_file(out: &Path) -> PathBuf {
        fs::read_dir(out.join(FOLDER)).unwrap().next().unwrap().unwrap().path()
    }

    #[test]
    fn the_cap_holds_over_threads_and_ledgers() {
        let (out, account, made) = (tempfile::tempdir().unwrap(), account(), AtomicU64::new(0));
        let ledgers = [(); 4].map(|()| SpendLedger::new(out.path(), 100.0));
        let spend = |ledger: &SpendLedger| {
            while let Ok(reservation) = ledger.reserve(&account, b"", 10) {
                made.fetch_add(1, Relaxed);
                reservation.settle(&used(3));
            }
        };
        std::thread::scope(|scope| {
            ledgers.iter().cycle().take(16).for_each(|ledger| _ = scope.spawn(|| spend(ledger)));
        });
        // A call is allowed while at most $90 is used.
        assert_eq!(made.into_inner(), 31);
        assert!(ledgers.iter().all(SpendLedger::is_capped));
    }

    #[test]
    fn a_call_that_was_never_settled_counts_in_full_and_a_torn_line_is_dropped() {
        let (out, account) = (tempfile::tempdir().unwrap(), account());
        std::mem::forget(SpendLedger::new(out.path(), 15.0).reserve(&account, b"", 10).unwrap());
        File::options()
            .append(true)
            .open(days_file(out.path()))
            .unwrap()
            .write_all(b"{\"schema\":1,\"ent")
            .unwrap();
        let next = SpendLedger::new(out.path(), 15.0);
        assert!(next.reserve(&account, b"", 10).err().unwrap().message.contains("$10.0000 is used"));
        next.reserve(&account, b"", 5).unwrap().settle(&used(2));
        assert_eq!(next.spent()[0].dollars(), 2.0);
        assert!(next.reserve(&account, b"", 4).is_err() && next.reserve(&account, b"", 3).is_ok());
    }

    #[test]
    fn a_damaged_ledger_allows_no_call() {
        let (out, account) = (tempfile::tempdir().unwrap(), account());
        drop(SpendLedger::new(out.path(), 15.0).reserve(&account, b"", 10));
        fs::write(days_file(out.path()), "oops\n").unwrap();
        assert!(
            SpendLedger::new(out.path(), 15.0)
                .reserve(&account, b"", 1)
                .err()
                .unwrap()
                .message
                .contains("damaged")
        );
    }
}
