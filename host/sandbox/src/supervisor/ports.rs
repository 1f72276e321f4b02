//! The ports of a sandbox that shares the machine's loopback, but must seem to have its own.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;

/// The real port behind each number that the sandbox's programs use. No other port can be reached.
#[derive(Clone, Default)]
pub struct Ports(Arc<Mutex<BTreeMap<u16, u16>>>);

impl Ports {
    pub fn add(&self, known_as: u16, real: u16) {
        // A program may also learn the real number, by asking its socket.
        let mut ports = self.0.lock();
        ports.entry(real).or_insert(real);
        ports.insert(known_as, real);
    }

    pub fn real(&self, port: u16) -> Option<u16> {
        self.0.lock().get(&port).copied()
    }

    /// Forgets all but these numbers, once the programs that listened on the others have ended.
    pub fn keep_only(&self, ports: &[u16]) {
        let mut all = self.0.lock();
        let kept = Vec::from_iter(ports.iter().filter_map(|port| all.get(port).copied()));
        all.retain(|_, real| kept.contains(real));
    }
}
