//! Turns a Halmos counterexample into a replay.

use std::collections::BTreeMap;

use itertools::Itertools;
use num_bigint::{BigInt, BigUint};
use serde::Deserialize;
use serde_json::value::RawValue;

use crate::calldata::{self, Arguments, WORD, left_padded, returned_bytes, right_padded};
use crate::compiled::{Contract, function_name};
use crate::forge::TestResult;
use crate::replay::{Replay, address};

/// Halmos gives the first contract that a test deploys this address, and counts up from it.
const FIRST_ADDRESS: u32 = 0xaaaa_0002;
/// Where a check asks Halmos for a symbolic value.
const SYMBOLIC_VM: &str = "0xf3993a62377bcd56ae39d773740a5390411e8bc9";
/// The parameters of each `svm.createCalldata`, which stands for a call of any function of a contract.
const CALL_REQUESTS: [&str; 6] =
    ["address", "address,bool", "string", "string,bool", "string,string", "string,string,bool"];

#[derive(Deserialize)]
pub struct Variable {
    size_bits: usize,
    /// A whole number of any size.
    value: Box<RawValue>,
}

#[derive(Clone, Default, PartialEq)]
pub struct Counterexample {
    arguments: Arguments,
    /// What the check got from functions such as `svm.createUint256`, by name and type, in the order that it asked.
    requested: BTreeMap<String, Vec<Vec<u8>>>,
    /// The arguments of the call that `svm.createCalldata` gave. Halmos does not say which function it was.
    call_arguments: Arguments,
    /// A guess at that call: its name for people, and its data.
    call: Option<(String, Vec<u8>)>,
}

/// Returns each call by which a check can ask for a value, as the arguments of `abi.encodeWithSignature`, and the answer.
fn request_of(key: &str, value: &[u8]) -> Option<(Vec<String>, Vec<u8>)> {
    let (name, kind) = key.rsplit_once('_')?;
    let stem = kind.trim_end_matches(|character: char| character.is_ascii_digit());
    let (size, titled) = (&kind[stem.len()..], format!("{}{}", kind.get(..1)?.to_uppercase(), &kind[1..]));
    let sized = |size: &str| format!("\"create{}(uint256,string)\", {size}", &titled[..stem.len()]);
    let plain = format!("\"create{titled}(string)\"");
    let (functions, answer) = match (stem, size) {
        ("bytes" | "string", "") => (vec![sized(&value.len().to_string())], returned_bytes(value)),
        ("bytes", _) => (vec![plain], right_padded(value)),
        ("uint", _) => (vec![plain, sized(size)], left_padded(value, WORD)),
        ("int", _) => {
            let number = BigInt::from_signed_bytes_be(&left_padded(value, size.parse::<usize>().ok()? / 8));
            let word = (number + (BigInt::from(1) << (8 * WORD))).to_bytes_be().1;
            (vec![plain, sized(size)], left_padded(&word[word.len().saturating_sub(WORD)..], WORD))
        }
        _ => (vec![plain], left_padded(value, WORD)),
    };
    // Halmos writes a space in a name as an underscore.
    let names = [name.into(), name.replace('_', " ")].into_iter().dedup().map(serde_json::Value::String);
    Some((
        functions
            .iter()
            .cartesian_product(names.collect_vec())
            .map(|(function, name)| format!("{function}, {name}"))
            .collect(),
        answer,
    ))
}

impl Counterexample {
    /// Reads variables with names such as `p_amount_uint256_1a2b3c4_00`. The last number counts the path's symbols.
    pub fn new(variables: &BTreeMap<String, Variable>) -> Self {
        let read = |(name, variable): (&String, &Variable)| {
            let (number, _, name) = name.rsplitn(3, '_').collect_tuple()?;
            let (source, key) = name.split_once('_')?;
            let bytes = variable.value.get().parse::<BigUint>().ok()?.to_bytes_be();
            let bytes = left_padded(&bytes, variable.size_bits.div_ceil(8));
            Some((number.parse::<u32>().ok()?, source == "p", key.to_owned(), bytes))
        };
        let mut values = Self::default();
        for (number, is_argument, key, bytes) in variables.iter().filter_map(read).sorted() {
            match (is_argument, number) {
                (true, 0) => _ = values.arguments.0.insert(key, bytes),
                (true, _) => _ = values.call_arguments.0.insert(key, bytes),
                (false, _) => values.requested.entry(key).or_default().push(bytes),
            }
        }
        values
    }

    /// Replaces Halmos's addresses of the test's contracts with those that they had in a run of Forge.
    pub fn with_addresses(mut self, run: &TestResult) -> Self {
        let deployed = run.calls().filter(|call| call.kind == "CREATE").skip(1).collect_vec();
        let arguments = self.arguments.0.iter_mut().chain(&mut self.call_arguments.0);
        let requested =
            self.requested.iter_mut().flat_map(|(key, list)| list.iter_mut().map(move |value| (key, value)));
        for (_, value) in arguments.chain(requested).filter(|(key, _)| key.ends_with("_address")) {
            let place = u32::try_from(BigUint::from_bytes_be(value))
                .ok()
                .and_then(|number| number.checked_sub(FIRST_ADDRESS));
            if let Some(call) = place.and_then(|place| deployed.get(place as usize)) {
                *value = left_padded(&hex::decode(&call.address[2..]).unwrap_or_default(), value.len());
            }
        }
        self
    }

    /// Lists what this counterexample could be, if a run of it asked for a call of any function of a known contract.
    pub fn with_each_call(&self, run: &TestResult, known: &[Contract]) -> Vec<Self> {
        let is_asked_for = |contract: &&Contract| {
            let deployments =
                run.calls().filter(|call| call.is_deployment() && contract.is_deployed_by(&call.data[2..]));
            let name = format!("{:02x}{}", contract.name.len(), hex::encode(&contract.name));
            let signs = deployments.map(|call| &call.address[2..]).chain([name.as_str()]).collect_vec();
            run.calls()
                .any(|call| call.address == SYMBOLIC_VM && signs.iter().any(|sign| call.data.contains(sign)))
        };
        let mut guesses = Vec::new();
        for contract in known.iter().filter(is_asked_for) {
            for (signature, selector) in &contract.selectors {
                let function = contract.abi_of(signature);
                let is_view = function["stateMutability"] == "view" || function["stateMutability"] == "pure";
                if !is_view && self.call_arguments.fit(&function["inputs"]) {
                    let data = [
                        hex::decode(selector).unwrap_or_default(),
                        self.call_arguments.encode(&function["inputs"]),
                    ];
                    let name = format!(
                        "{}.{}({})",
                        contract.name,
                        function_name(signature),
                        self.call_arguments.describe()
                    );
                    guesses.push(Self { call: Some((name, data.concat())), ..self.clone() });
                }
            }
        }
        guesses
    }

    /// Lists the values for people, such as `amount = 7`.
    pub fn describe(&self) -> String {
        let requested = self
            .requested
            .iter()
            .flat_map(|(key, list)| list.iter().map(|value| calldata::describe(key, value)));
        let call = self.call.iter().map(|(name, _)| format!("the call is {name}"));
        [self.arguments.describe()]
            .into_iter()
            .chain(requested)
            .chain(call)
            .filter(|part| !part.is_empty())
            .join(", ")
    }

    /// Returns the statements that answer a check's requests for symbolic values. Any other request gets zero.
    pub fn answers(&self) -> Vec<String> {
        let mock = |request: &str, answers: &[Vec<u8>]| {
            let joined = hex::encode(answers.concat());
            format!("bulwarkAnswer({}, {request}, hex\"{joined}\", {});", address(SYMBOLIC_VM), answers.len())
        };
        let mut statements = vec![mock("\"\"", &[vec![0; WORD]])];
        for (key, list) in &self.requested {
            let answered = list.iter().filter_map(|value| request_of(key, value)).into_group_map();
            for (requests, answers) in answered.into_iter().sorted() {
                statements.extend(
                    requests
                        .iter()
                        .map(|request| mock(&format!("abi.encodeWithSignature({request})"), &answers)),
                );
            }
        }
        if let Some((_, data)) = &self.call {
            let request = |types| format!("abi.encodeWithSignature(\"createCalldata({types})\")");
            statements.extend(CALL_REQUESTS.map(|types| mock(&request(types), &[returned_bytes(data)])));
        }
        statements
    }

    /// Returns the replay of a check with these values.
    pub fn replay(&self, test: &Contract, signature: &str) -> Replay {
        let (mut replay, inputs) = (Replay::default(), &test.abi_of(signature)["inputs"]);
        replay.add_step(&format!("{}({})", function_name(signature), self.describe()));
        replay.call_test(&format!(
            "{}{}",
            test.selectors[signature],
            hex::encode(self.arguments.encode(inputs))
        ));
        replay
    }
}
