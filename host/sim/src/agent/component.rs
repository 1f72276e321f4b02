//! An agent that is a Wasm component: one that exports `run`, or a plain WASI program.

use anyhow::{Result, anyhow};
use bulwark_common::files::Files;
use bulwark_common::limits::MAX_NOTE_CHARS;
use bulwark_common::seed::Digest;
use bulwark_common::text::clip;
use bulwark_core::target::Tools;
use bulwark_core::trace::{Ending, Outcome};
use futures::FutureExt;
use futures::future::LocalBoxFuture;
use wasmtime::Store;
use wasmtime_wasi::p2::bindings::CommandPre;
use wasmtime_wasi::p2::pipe::MemoryInputPipe;
use wasmtime_wasi::{I32Exit, WasiCtx};

use super::folder::GrantedFolder;
use super::http::AgentHttp;
use super::trial_handle::AGENT;
use super::{Agent, TrialHandle};
use crate::World;
use crate::bindings::agent::AgentPre;
use crate::plugin::{self, PluginKind};
use crate::sandbox::{self, InstanceIdentity, PluginError, Sandbox};

type AgentStore = Store<Sandbox<AgentHttp>>;

/// The agent's answer, or the cause of its crash.
type TurnResult = Result<String, String>;

enum EntryPoint {
    /// The component exports `run`. One instance serves the whole conversation, so it can keep state.
    Function(AgentPre<Sandbox<AgentHttp>>),
    /// The component is a WASI command. Each turn gets a new instance, as a native one gets a process.
    Program(CommandPre<Sandbox<AgentHttp>>),
}

struct ComponentAgent {
    entry: EntryPoint,
    file: String,
    digest: Digest,
    env: Vec<(String, String)>,
    grant: Option<GrantedFolder>,
}

impl World {
    /// Loads the component `file` from `files`: the target's own, or a workspace's.
    pub fn load_agent(&self, files: &Files, file: &str) -> Result<Box<dyn Agent>> {
        let target = &self.target;
        let input_error = |message: String| target.agent.origin.key("component").error(message);
        let grant = target
            .agent
            .files
            .as_ref()
            .map(|folder| GrantedFolder::copy_from(files, folder, &target.agent.origin));
        let grant = grant.transpose()?;
        let bytes = plugin::read(files, file).map_err(input_error)?;
        let plugin = self.simulator.compile(PluginKind::Agent, file, &bytes).map_err(input_error)?;

        let mut linker = sandbox::linker(plugin.component.engine(), grant.is_none() && !plugin.has_runtime)?;
        wasmtime_wasi_http::p2::add_only_http_to_linker_async(&mut linker)?;
        GrantedFolder::make_deterministic(&mut linker)?;
        let entry = linker.instantiate_pre(&plugin.component).and_then(|pre| match plugin.is_program {
            true => CommandPre::new(pre).map(EntryPoint::Program),
            false => AgentPre::new(pre).map(EntryPoint::Function),
        });
        let entry = entry.map_err(|error| input_error(PluginKind::Agent.mismatch_message(file, &error)))?;
        if !plugin.is_program && !target.agent.args.is_empty() {
            let message = format!("`args` is for a plain WASI program, and {file} exports `run`");
            return Err(target.agent.origin.key("args").error(message).into());
        }

        let mut env = std::collections::BTreeMap::new();
        // Go reads its working folder from `PWD`.
        env.extend(grant.as_ref().map(|_| ("PWD".into(), "/".into())));
        for service in &target.services {
            let url = service.base_url(&service.url.origin().ascii_serialization());
            env.extend(service.env.clone().map(|name| (name, url)));
            if service.url.host_str() == Some(Tools::FUNCTIONS_HOST) {
                env.insert(Tools::VARIABLE.into(), "wasi".into());
            }
        }
        env.extend(target.agent.env.clone());
        let env = env.into_iter().collect();
        Ok(Box::new(ComponentAgent { entry, file: file.into(), digest: Digest::of(&bytes), env, grant }))
    }
}

impl ComponentAgent {
    /// Creates the store for one instance of the agent. `turn` counts from 1.
    fn new_store(&self, port: &TrialHandle, task: &str, turn: usize) -> Result<AgentStore> {
        let mut wasi = WasiCtx::builder();
        wasi.envs(&self.env);
        let engine = match &self.entry {
            EntryPoint::Function(pre) => pre.engine(),
            EntryPoint::Program(pre) => {
                wasi.arg(&self.file).args(&port.target().agent.args).env("BULWARK_TURN", turn.to_string());
                wasi.stdin(MemoryInputPipe::new(task.to_owned()));
                pre.engine()
            }
        };
        self.grant.iter().try_for_each(|grant| grant.preopen(&mut wasi))?;
        // Each turn has its own key, or all turns would draw the same random numbers.
        let chooser = if turn == 1 { AGENT.name.clone() } else { format!("{} {turn}", AGENT.name).into() };
        let identity = InstanceIdentity { party: AGENT.clone(), chooser };
        Ok(Sandbox::new_store(engine, port.0.clone(), identity, Some(wasi), AgentHttp::new(port.clone())))
    }

    async fn run_turns(
        &self,
        port: &TrialHandle,
        store: &mut AgentStore,
        mut task: String,
    ) -> wasmtime::Result<TurnResult> {
        let (mut instance, mut turn) = (None, 1);
        loop {
            let answer = match &self.entry {
                EntryPoint::Function(pre) => {
                    let instance = match &instance {
                        Some(instance) => instance,
                        None => &*instance.insert(pre.instantiate_async(&mut *store).await?),
                    };
                    instance.call_run(&mut *store, &task).await?
                }
                EntryPoint::Program(pre) => run_program(pre, store).await?,
            };
            let next = match &answer {
                Ok(answer) if answer.len() as u64 <= port.target().limits.output_bytes => {
                    port.next_turn(answer).await
                }
                _ => None,
            };
            let Some(next) = next else { return Ok(answer) };
            (task, turn) = (next, turn + 1);
            if let EntryPoint::Program(_) = self.entry {
                *store = self
                    .new_store(port, &task, turn)
                    .map_err(|error| PluginError::Host(format!("{error:#}")))?;
            }
        }
    }

    async fn run_to_ending(&self, port: TrialHandle, task: String) -> Result<Option<Ending>> {
        let mut store = self.new_store(&port, &task, 1)?;
        let result = tokio::select! {
            biased;
            () = port.interrupted() => None,
            result = self.run_turns(&port, &mut store, task) => Some(result),
        };
        store.data().check_build()?;
        let Some(result) = result else { return Ok(None) };

        let limit = port.target().limits.output_bytes;
        let plugin_error = match (result, store.data().output_overflow()) {
            (_, Some(overflow)) => overflow,
            (Err(error), None) => store.data().classify_error(&error),
            (Ok(Ok(answer)), None) if answer.len() as u64 > limit => PluginError::Exceeded(format!(
                "gave an answer of more than {limit} bytes (limits.output_bytes)"
            )),
            (Ok(Ok(answer)), None) => return Ok(Some(Ending::with_answer(Outcome::Answered, answer))),
            (Ok(Err(cause)), None) => {
                return Ok(Some(Ending::with_cause(Outcome::Crashed, clip(&cause, MAX_NOTE_CHARS))));
            }
        };
        match plugin_error {
            PluginError::Host(_) => Err(anyhow!("the agent {plugin_error}")),
            PluginError::Exceeded(what) => {
                port.exceeded(&what);
                Ok(None)
            }
            _ => Ok(Some(Ending::with_cause(Outcome::Crashed, format!("the agent {plugin_error}")))),
        }
    }
}

impl Agent for ComponentAgent {
    fn has_virtual_time(&self) -> bool {
        true
    }

    fn digests(&self) -> Vec<(&str, Digest)> {
        let folder = self.grant.iter().map(|grant| (grant.folder.as_str(), grant.digest));
        folder.chain([(self.file.as_str(), self.digest)]).collect()
    }

    fn run(&self, port: TrialHandle, task: String) -> LocalBoxFuture<'_, Result<Option<Ending>>> {
        self.run_to_ending(port, task).boxed_local()
    }
}

async fn run_program(
    pre: &CommandPre<Sandbox<AgentHttp>>,
    store: &mut AgentStore,
) -> wasmtime::Result<TurnResult> {
    let program = pre.instantiate_async(&mut *store).await?;
    let has_succeeded = match program.wasi_cli_run().call_run(&mut *store).await {
        Ok(result) => result.is_ok(),
        Err(error) => error.downcast::<I32Exit>()?.0 == 0,
    };
    let sandbox = store.data();
    Ok(match sandbox.stderr_tail() {
        _ if has_succeeded => Ok(sandbox.stdout_text().trim_end_matches(['\n', '\r']).into()),
        // WASI 0.2 passes on no exit code.
        words if words.is_empty() => Err("the agent exited with an error".into()),
        words => Err(format!("the agent exited with an error: {words}")),
    })
}
