//! `watch`, and its subcommands.

mod outside;

use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use bulwark_common::limits::MAX_TEXT_FILE_BYTES;
use bulwark_common::text::count;
use bulwark_common::{InputError, SCHEMA};
use bulwark_publish::control::ControlClient;
use bulwark_report::{page, terminal};
use bulwark_shield::CONTROL_TOKEN_VARIABLE;
use bulwark_store::Store;
use bulwark_watch::case::{CaseState, CaseSummary, WatchCase};
use bulwark_watch::input::feeds::Feed;
use bulwark_watch::input::files;
use bulwark_watch::input::receiver::{OtlpReceiver, TOKEN_VARIABLE};
use bulwark_watch::learn::PolicyLearner;
use bulwark_watch::orders::ShieldClient;
use bulwark_watch::policy::WatchPolicy;
use bulwark_watch::{SpanSources, WatchDatabase, WatchOptions};
use serde_json::json;

use self::outside::{Neatlogs, Remote, Trials};
use crate::args::{self, WatchAction};
use crate::{disk, session};

fn policy(path: &Path) -> Result<WatchPolicy, InputError> {
    WatchPolicy::parse(
        &*disk::text(path, MAX_TEXT_FILE_BYTES)
            .map_err(|error| error.hint("`bulwark watch learn` drafts a policy from clean traces"))?,
    )
}

fn shields(args: &args::Watch, policy: &WatchPolicy) -> Result<Vec<ShieldClient>, InputError> {
    let shield = |(agent, url): &(String, url::Url)| {
        if policy.agent(agent).is_none() {
            return Err(InputError::new(format!(
                "`--shield` names `{agent}`, which is no agent of the policy"
            ))
            .suggest(agent, policy.agents.keys()));
        }
        if args.shields.iter().filter(|(other, _)| other == agent).count() > 1 {
            return Err(InputError::new(format!(
                "`--shield` names `{agent}` twice, and an agent has one shield"
            )));
        }
        let token = session::secret(CONTROL_TOKEN_VARIABLE);
        let token = token.ok_or_else(|| {
            InputError::new(format!("`--shield` needs {CONTROL_TOKEN_VARIABLE}, as shield has it"))
        })?;
        // One that is down may come back, but this would never mend.
        let peer = ControlClient::shield(url.clone(), token);
        if peer.refuses_the_token("/control") {
            let error =
                InputError::new(format!("the shield of `{agent}` answered 401, so nothing could be paused"));
            return Err(error.hint(format!("give both the same {CONTROL_TOKEN_VARIABLE}")));
        }
        Ok(ShieldClient { agent: agent.clone(), service: Arc::new(Remote(peer)) })
    };
    args.shields.iter().map(shield).collect()
}

fn run(args: &args::Watch) -> Result<bool> {
    let policy = policy(&args.policy)?;
    let mut feeds: Vec<_> = args
        .files
        .iter()
        .map(|path| files::list_files(path).map(|_| Feed::Files(path.clone())))
        .collect::<Result<_, _>>()?;
    feeds.extend(
        args.neatlogs.then(Neatlogs::new).transpose()?.map(|service| Feed::Neatlogs(Box::new(service))),
    );
    let [investigator, verifier] = outside::models(args)?;
    let settings = WatchOptions {
        out: args.out.clone(),
        shields: shields(args, &policy)?,
        policy,
        webhook: ControlClient::webhook()?.map(|peer| Arc::new(Remote(peer)) as _),
        investigator,
        verifier,
        replayer: Box::new(Trials {
            program: session::own_program()?,
            scratch: bulwark_watch::scratch_folder(&args.out),
        }),
        settle_ms: args.settle_ms,
        keep_ms: i64::try_from(args.keep).unwrap_or(i64::MAX).saturating_mul(1_000),
        until: args.until.unwrap_or(CaseState::Fixed),
        is_once: args.once,
        report: |case| page::incident(case).markdown(),
        log: terminal::watch_line,
    };
    let receiver =
        (!args.once).then(|| OtlpReceiver::bind(args.listen, session::secret(TOKEN_VARIABLE))).transpose()?;
    Store::create(&args.out)?;
    bulwark_watch::watch(settings, SpanSources { receiver, feeds }, |address| {
        address
            .iter()
            .for_each(|address| terminal::print(&format!("The watchdog is listening on http://{address}\n")))
    })
}

fn learn(args: &args::Learn) -> Result<()> {
    if args.policy.exists() && !args.force {
        return Err(InputError::new(format!("{} exists", args.policy.display()))
            .hint("replace it with `--force`, or name another with `--policy`")
            .into());
    }
    let none_kept = || {
        InputError::new(format!("no watchdog has kept traces in {}", args.out.display()))
            .hint("name files of clean traces")
    };
    let learner = match &args.files[..] {
        [] => PolicyLearner::from_database(&WatchDatabase::open(&args.out)?.ok_or_else(none_kept)?),
        files => PolicyLearner::from_files(files, &|_| true),
    }?
    .require_tool_calls()?;
    let (traces, policy) = (learner.episodes, learner.into_policy(args.strict));
    disk::write(&args.policy, policy.to_yaml()?.as_bytes())?;
    let (agents, file) = (Vec::from_iter(policy.agents.keys()), args.policy.display().to_string());
    session::print(
        args.json,
        &json!({"schema": SCHEMA, "policy": file, "traces": traces, "agents": agents}),
        |_| {
            format!(
                "Wrote {file} for {}, from {}\n",
                count(agents.len() as u64, "agent"),
                count(traces, "trace")
            )
        },
    )
}

fn find(out: &Path, id: i64) -> Result<(WatchDatabase, WatchCase)> {
    let missing = || {
        InputError::new(format!("{} has no case {id}", out.display()))
            .hint("`bulwark watch cases` lists them")
    };
    let book = WatchDatabase::open(out)?.ok_or_else(missing)?;
    let case = book.case(id)?.ok_or_else(missing)?;
    Ok((book, case))
}

fn cases(args: &args::Cases) -> Result<()> {
    if let Some(id) = args.id {
        let (_, case) = find(&args.out, id)?;
        return session::print(args.json, &json!({"schema": SCHEMA, "case": case.scrubbed()}), |_| {
            page::incident(&case).terminal()
        });
    }
    let cases =
        WatchDatabase::open(&args.out)?.map(|book| book.latest_cases()).transpose()?.unwrap_or_default();
    let cases: Vec<_> = cases.into_iter().map(CaseSummary::scrubbed).collect();
    session::print(args.json, &json!({"schema": SCHEMA, "cases": cases}), |_| page::cases(&cases).terminal())
}

fn retry(&args::OneCase { id, ref out }: &args::OneCase) -> Result<()> {
    let state = find(out, id)?.0.retry(id)?.ok_or_else(|| {
        InputError::new(format!("case {id} cannot be retried"))
            .hint("it must be `needs_review` or `not_fixed`, and not released")
    })?;
    terminal::print(&format!("The watchdog will take case {id} on from `{}`\n", state.name()));
    Ok(())
}

fn release(args: &args::Release) -> Result<()> {
    let id = args.case.id;
    let (book, case) = find(&args.case.out, id)?;
    if args.false_alarm {
        book.mark_false_alarm(id)?;
        terminal::print(&format!("`bulwark watch learn` will take the trace of case {id} as clean\n"));
    }
    if case.heading.released {
        terminal::print(&format!("Case {id} is released already\n"));
        return Ok(());
    }
    book.request_release(id)?;
    if case.heading.installed {
        terminal::warn(
            "this takes the case's guard out of shield; to keep it, restart shield with fix.toml in its manifest",
        );
    }
    terminal::print(&format!(
        "The watchdog will release case {id}: now if it is running, or else when it starts\n"
    ));
    Ok(())
}

fn bench(args: &args::Bench) -> Result<()> {
    let policy = match (&args.policy, &args.clean) {
        (Some(file), _) => policy(file)?,
        (_, Some(clean)) => PolicyLearner::from_files(std::slice::from_ref(clean), &|_| true)?
            .require_tool_calls()?
            .into_policy(false),
        _ => {
            terminal::note("with no `--clean` or `--policy`, no host or recipient is trusted");
            WatchPolicy::default()
        }
    };
    session::print(
        args.json,
        &bulwark_watch::bench::bench(&args.file, &policy, args.clean.as_ref())?,
        |report| page::detector(report).terminal(),
    )
}

pub fn watch(args: &args::Watch) -> Result<bool> {
    match &args.action {
        None => return run(args),
        Some(WatchAction::Learn(args)) => learn(args),
        Some(WatchAction::Cases(args)) => cases(args),
        Some(WatchAction::Retry(args)) => retry(args),
        Some(WatchAction::Release(args)) => release(args),
        Some(WatchAction::Bench(args)) => bench(args),
    }
    .map(|()| true)
}
