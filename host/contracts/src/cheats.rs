//! Rejects a model's test that made its own result, going by its trace.

use itertools::Itertools;

use crate::compiled::Contract;
use crate::forge::{Call, TestResult};
use crate::scope::Origin;
use crate::trace::{ATTACKER_ACCOUNT, Actor, CHEAT_ADDRESS, Round, Stage, Step, Steps};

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
/// The selector of `test_bulwarkReplay()`.
const REPLAY_TEST: &str = "1459935c";
const TRANSFER: &str = "a9059cbb";
const MINT: &str = "40c10f19";
/// What any holder may do with a token: `transfer`, `transferFrom`, `approve`, `setApprovalForAll`, three kinds of
/// `safeTransferFrom`, and wrapped ether's `deposit` and `withdraw`.
const TOKEN_CALLS: [&str; 9] = [
    TRANSFER, "23b872dd", "095ea7b3", "a22cb465", "42842e0e", "b88d4fde", "f242432a", "d0e30db0", "2e1a7d4d",
];
/// `ATTACKER_KEY` in BulwarkCheats.sol.
const ATTACKER_KEY: &str = "bad";

pub fn is_allowed(cheat: &str) -> bool {
    ALLOWED.iter().any(|(_, name)| *name == cheat)
}

pub struct Rules<'a> {
    pub steps: Steps<'a>,
    /// The contracts that give names to the calls in a refusal.
    pub named: Vec<&'a Contract>,
    /// The functions by which anyone can be given a role.
    pub open_roles: &'a [String],
}

impl Rules<'_> {
    fn function_of(&self, call: &Call) -> Option<&str> {
        self.named.iter().find_map(|contract| contract.function_with(call.selector()))
    }

    /// Whether this is an `etch` by a replay or by its relay. A model's code runs deeper, or through a `delegatecall`.
    fn is_relay_etch(&self, step: &Step) -> bool {
        let around = |step: &Step| step.parent.map(|parent| &self.steps.list[parent]);
        let is_replay = |step: &Step| step.parent.is_none() && step.call.selector() == REPLAY_TEST;
        let is_relay = |step: &Step| step.call.kind == "CALL" && around(step).is_some_and(is_replay);
        step.call.selector() == ETCH
            && around(step).is_some_and(|caller| is_replay(caller) || is_relay(caller))
    }

    fn check_cheat(&self, step: &Step, is_attack: bool) -> Result<(), String> {
        let Step { call, by, stage, .. } = *step;
        let named = |list: &[(&str, &'static str)]| {
            list.iter().find(|(selector, _)| *selector == call.selector()).map(|(_, name)| *name)
        };
        let name = match (by, named(&ALLOWED), named(&FORGERIES)) {
            (Actor::Harness, ..) => return Ok(()),
            _ if self.is_relay_etch(step) => return Ok(()),
            (_, Some(name), _) => name,
            (_, _, Some(name)) => return Err(format!("it uses the cheat code `{name}`")),
            _ => {
                return Err(format!(
                    "it uses a cheat code that is not in `BulwarkVm` (0x{})",
                    call.selector()
                ));
            }
        };
        let subject = self.steps.actor(&format!("0x{}", call.word(0).get(24..).unwrap_or_default()));
        let is_own_account = || {
            [0, 1]
                .map(|at| call.word(at))
                .iter()
                .all(|word| word.is_empty() || word.ends_with(&ATTACKER_ACCOUNT[2..]))
        };
        let is_attacking = is_attack && (stage == Stage::Attack || matches!(by, Actor::Attacker));
        match (name, subject) {
            ("warp" | "roll" | "addr" | "label", _) => Ok(()),
            ("prank", _) if matches!(by, Actor::Attacker) && is_own_account() => Ok(()),
            ("sign", _) if call.word(0).trim_start_matches('0') == ATTACKER_KEY => Ok(()),
            _ if is_attacking => Err(format!("the attack uses the cheat code `{name}`")),
            ("deal", _) if is_attack && stage != Stage::Setup => {
                Err("the scenario uses `deal` after `setUp`".into())
            }
            ("prank" | "startPrank" | "deal", Some(Actor::Real(_))) => {
                Err(format!("it uses `{name}` on one of the project's contracts"))
            }
            ("prank" | "startPrank", Some(Actor::Attacker)) if is_attack => {
                Err("the scenario acts as the attacker".into())
            }
            _ => Ok(()),
        }
    }

    /// Checks that the scenario and the attacker act on each other only through the project's contracts.
    fn check_call(&self, step: &Step, attackers: &[&str]) -> Result<(), String> {
        let Step { call, by, stage, .. } = *step;
        let changes_state = call.kind != "STATICCALL" && call.kind != "DELEGATECALL";
        let is_token_call = TOKEN_CALLS.contains(&call.selector());
        let is_callback =
            || step.parent.is_some_and(|parent| matches!(self.steps.list[parent].by, Actor::Real(_)));
        let is_gift = || {
            let is_open =
                self.function_of(call).is_some_and(|name| self.open_roles.iter().any(|open| open == name));
            attackers.iter().any(|attacker| call.data.contains(attacker))
                && ![TRANSFER, MINT].contains(&call.selector())
                && !is_open
        };
        let refusal = match (by, self.steps.actor(&call.address)) {
            // A user may send ether to the attacker, and a mock token may call its hook.
            (Actor::Scenario, Some(Actor::Attacker)) if call.data == "0x" => return Ok(()),
            (Actor::Test, Some(Actor::Attacker)) if stage == Stage::Attack || is_callback() => return Ok(()),
            (Actor::Scenario | Actor::Test, Some(Actor::Attacker)) => {
                "the scenario or a mock calls the attacker"
            }
            _ if !changes_state => return Ok(()),
            (Actor::Attacker, Some(Actor::Scenario | Actor::Harness)) => "the attacker changes the scenario",
            (Actor::Attacker, Some(Actor::Test)) if !is_token_call => "the attacker changes a mock",
            (Actor::Scenario | Actor::Test, Some(Actor::Real(_)))
                if stage == Stage::Attack && !is_token_call && !is_callback() =>
            {
                "the scenario or a mock makes a call for the attacker"
            }
            (Actor::Scenario | Actor::Test, Some(Actor::Real(_) | Actor::Test))
                if stage != Stage::Attack && is_gift() =>
            {
                "the scenario gives the attacker more than ether and tokens"
            }
            _ => return Ok(()),
        };
        Err(match self.function_of(call) {
            Some(name) if !call.is_deployment() => format!("{refusal}, by calling `{name}`"),
            _ => refusal.into(),
        })
    }

    fn cheats(&self) -> impl Iterator<Item = &Step<'_>> {
        self.steps.list.iter().filter(|step| step.call.address == CHEAT_ADDRESS)
    }

    fn check_clocks(&self) -> Result<(), String> {
        for clock in ALLOWED.iter().filter(|(_, name)| ["warp", "roll"].contains(name)) {
            let mut settings = self.cheats().filter(|step| step.call.selector() == clock.0).tuple_windows();
            if settings
                .any(|(before, step)| step.stage == Stage::Attack && before.call.word(0) > step.call.word(0))
            {
                return Err("the attacker turns back time".into());
            }
        }
        Ok(())
    }

    /// Checks a run of `BulwarkProof`. The error says how the model's part of it cheats.
    pub fn check_attack(&self) -> Result<(), String> {
        let attackers = self.steps.actors.iter().filter(|(_, actor)| matches!(actor, Actor::Attacker));
        let attackers = attackers.map(|(address, _)| &address[2..]).collect_vec();
        self.cheats().try_for_each(|step| self.check_cheat(step, true))?;
        self.check_clocks()?;
        self.steps.list.iter().try_for_each(|step| self.check_call(step, &attackers))
    }

    /// Checks that the scenario does not do the harm itself, when it sees that there was an attack.
    pub fn check_control(&self) -> Result<(), String> {
        let calls = |round| {
            let own =
                self.steps.list.iter().filter(move |step| {
                    step.stage == Stage::Users(round) && matches!(step.by, Actor::Scenario)
                });
            let changes =
                own.map(|step| step.call).filter(|call| call.kind == "CALL" && call.address != CHEAT_ADDRESS);
            changes.map(|call| (&call.address, call.selector()))
        };
        match calls(Round::Attacked).all(|call| calls(Round::Control).contains(&call)) {
            true => Ok(()),
            false => {
                Err("the scenario makes a call after the attack that it does not make without it".into())
            }
        }
    }
}

/// Checks a run of a model's invariant or symbolic check, and returns its steps.
pub fn check_property_test<'a>(result: &'a TestResult, known: &'a [Contract]) -> Result<Steps<'a>, String> {
    let rules = Rules { steps: Steps::read(result, Actor::Test, known), named: Vec::new(), open_roles: &[] };
    rules.cheats().try_for_each(|step| rules.check_cheat(step, false))?;
    let calls_scope = rules
        .steps
        .real_calls()
        .any(|(step, contract)| step.stage != Stage::Setup && contract.origin == Origin::Scope);
    if calls_scope { Ok(rules.steps) } else { Err("it runs without calling a contract in scope".into()) }
}
