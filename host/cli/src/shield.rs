//! `shield`.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use bulwark_common::InputError;
use bulwark_core::trace::Role;
use bulwark_fix::proof;
use bulwark_fix::proof::ProofStatus;
use bulwark_report::terminal;
use bulwark_runner::packs;
use bulwark_shield::{
    CONTROL_TOKEN_VARIABLE, ControlApi, Shield, ShieldServerOptions, ShieldSettings, TOKEN_VARIABLE,
};
use bulwark_sim::{WasmCompiler, World};
use bulwark_store::Store;

use crate::{BROKE, HELD, args, disk, opening, session};

/// Whether the fixes are the proven ones.
fn admit(standing: ProofStatus, args: &args::Shield) -> Result<bool, InputError> {
    const REMEDY: &str = "run `bulwark fix`, and apply its patch";
    match standing {
        ProofStatus::Proven => Ok(true),
        ProofStatus::Unproven(why) if args.require_proof => Err(InputError::new(why).hint(REMEDY)),
        ProofStatus::Drifted(why) if !args.unproven => {
            Err(InputError::new(why).hint(format!("{REMEDY}; `--unproven` starts with no proof")))
        }
        ProofStatus::Unproven(why) | ProofStatus::Drifted(why) => {
            terminal::warn(&why);
            Ok(false)
        }
    }
}

/// The exit code.
pub fn shield(args: &args::Shield) -> Result<u8> {
    let simulator = opening::simulator(None, WasmCompiler::Cranelift)?;
    let target = Arc::new(packs::load_target(&simulator, Some(session::find(&args.target)?), &[])?);
    let store = target.files.folder().unwrap_or(Path::new(".")).join(".bulwark");
    let world = World::without_backends(simulator, target.clone());
    let fixes: Vec<_> =
        target.fixes.iter().map(|fix| world.load_layer(fix, Role::Fix)).collect::<Result<_>>()?;
    let is_proven = admit(proof::status(&target, &fixes)?, args)?;
    if fixes.is_empty() {
        terminal::warn(
            "the target has no [[fixes]], so shield only keeps the agent to its declared endpoints",
        );
    }
    if target.agent.server.is_some() && !args.command.is_empty() {
        terminal::warn(
            "a command is one run, so all the tasks of a server would share the fixes' state; run shield as a server",
        );
    }
    let (pass_unmatched, drain) = (args.pass_unmatched, Duration::from_secs(args.drain_seconds));
    let shield = Shield::new(ShieldSettings {
        target,
        fixes,
        pass_unmatched,
        drain_limit: drain,
        log: terminal::shield_line,
    })?;
    if !args.command.is_empty() {
        return bulwark_shield::wrap(shield, &session::own_program()?, &args.command, args.run_id.clone());
    }
    let control = session::secret(CONTROL_TOKEN_VARIABLE);
    if control.is_some() && control == session::secret(TOKEN_VARIABLE) {
        return Err(InputError::new(format!(
            "{CONTROL_TOKEN_VARIABLE} is the same as {TOKEN_VARIABLE}, so an agent could lift its own pause"
        ))
        .into());
    }
    if args.tap && control.is_none() {
        return Err(InputError::new("`--tap` is read through the control API")
            .hint(format!("set {CONTROL_TOKEN_VARIABLE} to a secret"))
            .into());
    }
    let holds = args.holds.clone().unwrap_or_else(|| store.join("holds"));
    if control.is_some() && args.holds.is_none() {
        // This keeps the folder out of git. If it cannot be made, the error about the holds says more.
        let _ = Store::create(&store);
    }
    if control.is_none() && holds.read_dir().is_ok_and(|mut files| files.next().is_some()) {
        let error = InputError::new(format!(
            "{} holds pauses, quarantines or guards of the watchdog",
            holds.display()
        ));
        return Err(error
            .hint(format!("set {CONTROL_TOKEN_VARIABLE} to keep them, or delete the folder to lift them"))
            .into());
    }
    let serving = ShieldServerOptions {
        control: control.map(|token| ControlApi::new(&token, world, args.tap, &holds)).transpose()?,
        address: args.listen,
        token: session::secret(TOKEN_VARIABLE),
        idle: Duration::from_secs(args.idle_seconds),
        max_runs: args.max_runs as usize,
        is_proven,
    };
    let has_drained = bulwark_shield::serve(shield, serving, |address, certificates| {
        args.ca_file.iter().try_for_each(|path| disk::write(path, certificates().as_bytes()))?;
        terminal::print(&format!("Shield is listening on http://{address}\n"));
        Ok(())
    })?;
    Ok(if has_drained { HELD } else { BROKE })
}
