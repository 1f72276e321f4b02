//! The watchdog: reads agents' traces, pauses an agent that breaks its policy, and proves a fix.
//!
//! It knows an agent only by its traces. No dependency can run a backend, so it cannot read a ledger.

mod assemble;
pub mod bench;
pub mod case;
mod database;
pub mod detect;
pub mod episode;
pub mod incident;
pub mod input;
pub mod learn;
pub mod limits;
pub mod orders;
mod patch;
pub mod policy;
mod python_repr;
pub mod review;
mod transitions;
mod watchdog;

pub use self::database::{WatchDatabase, scratch_folder};
pub use self::watchdog::{SpanSources, WatchOptions, watch};

/// Returns the real time, in milliseconds since 1970.
#[expect(clippy::disallowed_methods, reason = "production keeps real time")]
fn now_ms() -> i64 {
    std::time::SystemTime::now().duration_since(std::time::UNIX_EPOCH).map_or(0, |age| age.as_millis() as i64)
}

#[cfg(test)]
mod tests {
    #[test]
    fn no_dependency_can_run_a_backend() {
        let lock: toml::Table = include_str!("../../../Cargo.lock").parse().unwrap();
        let mut reached = vec!["bulwark-watch"];
        for index in 0.. {
            let Some(name) = reached.get(index).copied() else { break };
            let packages = lock["package"]
                .as_array()
                .unwrap()
                .iter()
                .filter(|package| package["name"].as_str() == Some(name));
            for needed in packages.filter_map(|package| package.get("dependencies")?.as_array()).flatten() {
                let needed = needed.as_str().unwrap().split(' ').next().unwrap();
                reached.extend((!reached.contains(&needed)).then_some(needed));
            }
        }
        reached.retain(|name| name.starts_with("bulwark") || name.starts_with("wasmtime"));
        assert_eq!(reached, ["bulwark-watch", "bulwark-core", "bulwark-protocols"]);
    }
}
