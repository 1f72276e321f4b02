//! Says who made each call in the trace of a model's test, and in which stage of the test.
//!
//! A contract is known by the code that deployed it, so a test cannot pass off its own as the project's.

use std::collections::BTreeMap;

use crate::compiled::Contract;
use crate::forge::{Call, TestResult};

pub const CHEAT_ADDRESS: &str = "0x7109709ecfa91a80626ff3989d68f67f5b1dd12d";
/// `ATTACKER_ACCOUNT` in BulwarkCheats.sol.
pub const ATTACKER_ACCOUNT: &str = "0x63f98f6e9cc0ca72e9e88d559a1fe7070d03a869";
/// In the code of a minimal proxy (ERC-1167), the address that it forwards to comes after this.
const CLONE_START: &str = "0x3d602d80600a3d3981f3363d3d373d3d3d363d73";
const CLONE_END: &str = "5af43d82803e903d91602b57fd5bf3";

#[derive(Clone, Copy)]
pub enum Actor<'a> {
    /// Bulwark's own test of an attack.
    Harness,
    Scenario,
    /// A test of a property, a handler or a mock.
    Test,
    /// The attacker's account, its contract, or one that it deployed.
    Attacker,
    /// A contract of the project or of a library. It is `None` if one of those deployed code that is not known.
    Real(Option<&'a Contract>),
}

#[derive(Clone, Copy, PartialEq)]
pub enum Stage {
    Setup,
    /// The attacker's code is running, or the fuzzer's or the solver's calls are.
    Attack,
    /// The scenario's users act, or it looks for the harm.
    Users(Round),
}

#[derive(Clone, Copy, PartialEq)]
pub enum Round {
    /// Before the attack.
    Start,
    Attacked,
    /// The same again, with the attack undone.
    Control,
}

/// One call or deployment.
pub struct Step<'a> {
    pub call: &'a Call,
    pub by: Actor<'a>,
    pub stage: Stage,
    /// The step during which this one is made. It is `None` for a call of the test's own function.
    pub parent: Option<usize>,
    /// Whether this call and all those around it succeeded, short of the test's own function.
    pub took_effect: bool,
    /// Whose code runs in it.
    runs: Actor<'a>,
}

pub struct Steps<'a> {
    pub list: Vec<Step<'a>>,
    /// Whose each address is by the end of the test.
    pub actors: BTreeMap<&'a str, Actor<'a>>,
}

impl<'a> Steps<'a> {
    /// Reads a test whose own contract counts as `root`.
    pub fn read(result: &'a TestResult, root: Actor<'a>, known: &'a [Contract]) -> Self {
        let mut steps = Self { list: Vec::new(), actors: [(ATTACKER_ACCOUNT, Actor::Attacker)].into() };
        // These follow BulwarkProof.t.sol: what it deploys, and the stage of each call of the scenario.
        let mut deployed = [Actor::Attacker, Actor::Scenario].into_iter();
        let rounds = [Round::Start, Round::Attacked, Round::Attacked, Round::Control, Round::Control];
        let mut stages = [Stage::Setup].into_iter().chain(rounds.map(Stage::Users));
        for (name, trace) in &result.traces {
            let (start, is_harness) = (steps.list.len(), matches!(root, Actor::Harness));
            for node in &trace.arena {
                let (call, parent) = (&node.trace, node.parent.map(|parent| start + parent));
                let Some(around) = parent.and_then(|parent| steps.list.get(parent)) else {
                    // The fuzzer calls a handler, or a contract of the project, from outside.
                    let runs = *steps.actors.entry(&call.address).or_insert(root);
                    let stage = if name == "Execution" && !is_harness { Stage::Attack } else { Stage::Setup };
                    steps.list.push(Step { call, by: root, stage, parent: None, took_effect: true, runs });
                    continue;
                };
                let (by, mut stage, took_effect) =
                    (around.runs, around.stage, around.took_effect && call.success);
                if call.is_deployment() {
                    let own = if matches!(by, Actor::Harness) { deployed.next() } else { None };
                    steps
                        .actors
                        .insert(&call.address, own.unwrap_or_else(|| steps.owner_of(call, by, known)));
                }
                let to = steps.actor(&call.address);
                match (by, to) {
                    (Actor::Harness, Some(Actor::Scenario)) if !call.is_deployment() => {
                        stage = stages.next().unwrap_or(Stage::Setup);
                    }
                    (Actor::Harness, Some(Actor::Attacker)) => stage = Stage::Attack,
                    _ => {}
                }
                // Code that is called by `delegatecall` acts for its caller, unless that is a proxy of the project's.
                let is_borrowed = call.kind == "DELEGATECALL" && !matches!(by, Actor::Real(_));
                let runs = to.filter(|_| !is_borrowed).unwrap_or(by);
                steps.list.push(Step { call, by, stage, parent, took_effect, runs });
            }
        }
        steps
    }

    fn owner_of(&self, deployment: &Call, by: Actor<'a>, known: &'a [Contract]) -> Actor<'a> {
        let matching = known.iter().filter(|contract| contract.is_deployed_by(&deployment.data[2..]));
        let cloned = deployment.data.strip_prefix(CLONE_START).and_then(|rest| rest.strip_suffix(CLONE_END));
        match (by, matching.max_by_key(|contract| contract.code.len())) {
            // The attacker owns what it deploys, even if the code is the project's.
            (Actor::Attacker, _) => Actor::Attacker,
            (Actor::Real(_), contract) | (_, contract @ Some(_)) => Actor::Real(contract),
            _ => match cloned.and_then(|address| self.actor(&format!("0x{address}"))) {
                Some(Actor::Real(_)) => Actor::Real(None),
                _ => Actor::Test,
            },
        }
    }

    pub fn actor(&self, address: &str) -> Option<Actor<'a>> {
        self.actors.get(address).copied()
    }

    /// Yields each call of a known contract, with that contract.
    pub fn real_calls(&self) -> impl Iterator<Item = (&Step<'a>, &'a Contract)> {
        self.list.iter().filter_map(|step| match self.actor(&step.call.address)? {
            Actor::Real(Some(contract)) if !step.call.is_deployment() => Some((step, contract)),
            _ => None,
        })
    }
}
