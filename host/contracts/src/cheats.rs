//! Reads the trace of a model's test, and rejects one that made its own result.
//!
//! A contract is known by the code that deployed it, so a test cannot pass off its own as the project's.

use std::collections::BTreeMap;

use crate::compiled::{Contract, Origin};
use crate::forge::{Call, TestResult, Trace, TraceNode};

pub const CHEAT_ADDRESS: &str = "0x7109709ecfa91a80626ff3989d68f67f5b1dd12d";

/// The selectors of the functions in `BulwarkVm`.
const ALLOWED: [(&str, &str); 12] = [
    ("ffa18649", "addr"),
    ("4c63e562", "assume"),
    ("c88a5e6d", "deal"),
    ("c657c718", "label"),
    ("ca669fa7", "prank"),
    ("47e50cce", "prank"),
    ("1f7b4f30", "roll"),
    ("e341eaa4", "sign"),
    ("06447d56", "startPrank"),
    ("45b56078", "startPrank"),
    ("90c5013b", "stopPrank"),
    ("e5d6bf02", "warp"),
];

/// The selectors of the cheat codes that tests most often forge a result with, so that a refusal can name them.
const FORGERIES: [(&str, &str); 4] =
    [("70ca10bb", "store"), (ETCH, "etch"), ("b96213e4", "mockCall"), ("89160467", "ffi")];

const ETCH: &str = "b4d6c782";
const TRANSFER: &str = "a9059cbb";
const MINT: &str = "40c10f19";
/// What any holder may do with a token: `transfer`, `transferFrom`, `approve`, and wrapped ether's `deposit` and `withdraw`.
const TOKEN_CALLS: [&str; 5] = [TRANSFER, "23b872dd", "095ea7b3", "d0e30db0", "2e1a7d4d"];

pub fn is_allowed(cheat: &str) -> bool {
    ALLOWED.iter().any(|(_, name)| *name == cheat)
}

#[derive(Clone, Copy)]
enum Actor<'a> {
    /// Bulwark's own test of an attack.
    Harness,
    /// The scenario, a test, or a mock.
    Test,
    Attacker,
    /// A contract of the project or of a library. It is `None` if one of those deployed code that is not known.
    Real(Option<&'a Contract>),
}

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Setup,
    Attack,
    /// The scenario is looking for the harm.
    Check,
}

/// The function that an attack must reach.
pub struct Suspect<'a> {
    pub contract: &'a Contract,
    /// `None` if the function cannot be called from outside, and then any call to its contract will do.
    pub function: Option<&'a str>,
}

struct Reader<'a> {
    known: &'a [Contract],
    open_roles: &'a [String],
    actors: BTreeMap<&'a str, Actor<'a>>,
    /// The attacker's address, without `0x`.
    attacker: Option<&'a str>,
    /// The last argument of `warp` and of `roll`.
    clocks: BTreeMap<&'static str, &'a str>,
    /// The calls to known contracts since the setup.
    reached: Vec<(&'a Contract, &'a str)>,
}

impl<'a> Reader<'a> {
    fn new(known: &'a [Contract], open_roles: &'a [String]) -> Self {
        Self {
            known,
            open_roles,
            actors: BTreeMap::new(),
            attacker: None,
            clocks: BTreeMap::new(),
            reached: Vec::new(),
        }
    }

    /// Notes whose contract a deployment makes.
    fn deploy(&mut self, call: &'a Call, by: Actor<'a>) {
        let matching = self.known.iter().filter(|contract| contract.is_deployed_by(&call.data[2..]));
        let actor = match (by, matching.max_by_key(|contract| contract.code.len())) {
            (Actor::Harness, _) if self.attacker.is_none() => {
                self.attacker = Some(&call.address[2..]);
                Actor::Attacker
            }
            // The attacker owns what it deploys, even if the code is the project's.
            (Actor::Attacker, _) => Actor::Attacker,
            (Actor::Real(_), contract) | (_, contract @ Some(_)) => Actor::Real(contract),
            _ => Actor::Test,
        };
        self.actors.insert(&call.address, actor);
    }

    fn check_cheat(&mut self, call: &'a Call, by: Actor, stage: Stage) -> Result<(), String> {
        let named = |list: &[(&str, &'static str)]| {
            list.iter().find(|(selector, _)| *selector == call.selector()).map(|(_, name)| *name)
        };
        let name = named(&ALLOWED);
        let before = name
            .filter(|name| ["warp", "roll"].contains(name))
            .and_then(|name| self.clocks.insert(name, call.first_word()));
        let name = match (by, name, named(&FORGERIES)) {
            (Actor::Harness, ..) => return Ok(()),
            (_, Some(name), _) => name,
            (_, _, Some(name)) => return Err(format!("it uses the cheat code `{name}`")),
            _ => {
                return Err(format!(
                    "it uses a cheat code that is not in `BulwarkVm` (0x{})",
                    call.selector()
                ));
            }
        };
        let subject = call.first_word().get(24..).unwrap_or_default();
        let subject = self.actors.get(format!("0x{subject}").as_str());
        match (stage, name, subject) {
            (Stage::Attack, "warp" | "roll", _) if before > Some(call.first_word()) => {
                Err("the attacker turns back time".into())
            }
            (Stage::Attack, "warp" | "roll", _) => Ok(()),
            (Stage::Attack, ..) => Err(format!("the attack uses the cheat code `{name}`")),
            (Stage::Check, "deal", _) => Err("`harmDone` uses the cheat code `deal`".into()),
            (_, "prank" | "startPrank" | "deal", Some(Actor::Real(_))) => {
                Err(format!("it uses `{name}` on one of the project's contracts"))
            }
            (_, "prank" | "startPrank", Some(Actor::Attacker)) => {
                Err("the scenario acts as the attacker".into())
            }
            _ => Ok(()),
        }
    }

    /// Checks that the scenario and the attacker act on each other only through the project's contracts.
    fn check_call(&self, call: &Call, by: Actor, to: Option<Actor>) -> Result<(), String> {
        let changes_state = call.kind != "STATICCALL";
        let names_attacker = self.attacker.is_some_and(|attacker| call.data.contains(attacker));
        let is_open_role = || {
            let mut names = self.known.iter().filter_map(|contract| contract.function_with(call.selector()));
            names.any(|name| self.open_roles.iter().any(|open| open == name))
        };
        match (by, to) {
            (Actor::Test, Some(Actor::Attacker)) => Err("the scenario calls the attacker".into()),
            (Actor::Attacker, Some(Actor::Test | Actor::Harness))
                if changes_state && !TOKEN_CALLS.contains(&call.selector()) =>
            {
                Err("the attacker changes the scenario or a mock".into())
            }
            (Actor::Test, Some(Actor::Real(_) | Actor::Test))
                if changes_state
                    && names_attacker
                    && ![TRANSFER, MINT].contains(&call.selector())
                    && !is_open_role() =>
            {
                Err("the scenario gives the attacker more than ether and tokens".into())
            }
            _ => Ok(()),
        }
    }

    /// Reads every call of a test, whose own contract counts as `root`.
    fn read(&mut self, result: &'a TestResult, root: Actor<'a>) -> Result<(), String> {
        for (name, trace) in &result.traces {
            // For each call so far: whose code it runs, and in which stage.
            let (mut frames, mut scenario_calls) = (Vec::<(Actor, Stage)>::new(), 0);
            for node in &trace.arena {
                let call = &node.trace;
                let Some(&(by, mut stage)) = node.parent.and_then(|parent| frames.get(parent)) else {
                    self.actors.insert(&call.address, root);
                    frames.push((root, Stage::Setup));
                    continue;
                };
                if call.is_deployment() {
                    self.deploy(call, by);
                }
                let to = self.actors.get(call.address.as_str()).copied();
                match (by, to) {
                    (_, Some(Actor::Attacker)) => stage = Stage::Attack,
                    (Actor::Harness, Some(Actor::Test)) if !call.is_deployment() => {
                        stage = if scenario_calls == 0 { Stage::Setup } else { Stage::Check };
                        scenario_calls += 1;
                    }
                    (_, Some(Actor::Real(Some(contract)))) if !call.is_deployment() => {
                        let is_after_setup =
                            if self.attacker.is_some() { stage != Stage::Setup } else { name == "Execution" };
                        if is_after_setup {
                            self.reached.push((contract, call.selector()));
                        }
                    }
                    _ => {}
                }
                match call.address == CHEAT_ADDRESS {
                    true if matches!(root, Actor::Test)
                        && name == "Execution"
                        && is_relay_etch(trace, node) => {}
                    true => self.check_cheat(call, by, stage)?,
                    false => self.check_call(call, by, to)?,
                }
                // A linked library runs on behalf of its caller.
                frames.push((to.unwrap_or(by), stage));
            }
        }
        Ok(())
    }
}

/// Whether this is an `etch` by a replay or by its relay. A model's code runs deeper, or through a `delegatecall`.
fn is_relay_etch(trace: &Trace, node: &TraceNode) -> bool {
    let caller = node.parent.and_then(|parent| trace.arena.get(parent));
    let is_relay = |caller: &TraceNode| caller.parent == Some(0) && caller.trace.kind == "CALL";
    node.trace.selector() == ETCH && caller.is_some_and(|caller| caller.parent.is_none() || is_relay(caller))
}

/// Checks a run of `BulwarkProof`. The error says how the model's part of it cheats.
pub fn check_attack(
    result: &TestResult,
    known: &[Contract],
    open_roles: &[String],
    suspect: &Suspect,
) -> Result<(), String> {
    let mut reader = Reader::new(known, open_roles);
    reader.read(result, Actor::Harness)?;
    let is_suspect = |(contract, selector): &(&Contract, &str)| {
        // A library's internal functions become part of the contracts that use them.
        let is_it = contract.bases.contains(&suspect.contract.name)
            || (suspect.contract.selectors.is_empty() && contract.origin == Origin::Scope);
        is_it && suspect.function.is_none_or(|name| contract.function_with(selector) == Some(name))
    };
    match !result.passed() || reader.reached.iter().any(is_suspect) {
        true => Ok(()),
        false => Err("the attack never reaches the suspected function in the project's own contract".into()),
    }
}

/// Checks the replay of a failure of a model's invariant or symbolic check.
pub fn check_replay(result: &TestResult, known: &[Contract]) -> Result<(), String> {
    let mut reader = Reader::new(known, &[]);
    reader.read(result, Actor::Test)?;
    match reader.reached.iter().any(|(contract, _)| contract.origin == Origin::Scope) {
        true => Ok(()),
        false => Err("it fails without calling a contract in scope".into()),
    }
}

/// Whether a run of `BulwarkProof` got as far as calling the attacker, which is the first contract that it deploys.
pub fn attack_began(result: &TestResult) -> bool {
    let outer = result
        .traces
        .last()
        .into_iter()
        .flat_map(|(_, trace)| &trace.arena)
        .filter(|node| node.parent == Some(0));
    let mut addresses = outer.map(|node| &node.trace.address);
    addresses.next().is_some_and(|attacker| addresses.any(|called| called == attacker))
}
