//! `bulwark fix`.

use anyhow::{Context, Result, bail};
use bulwark_common::InputError;
use bulwark_fix::FixOptions;
use bulwark_fix::judge::{AcceptanceCriteria, OverheadLimits};
use bulwark_session::Session;
use bulwark_session::fix::{FixRun, FixerChoice, Shipper};
use bulwark_store::RunId;
use clap::ValueEnum;

use crate::commands::chaos::Chaos;
use crate::flags::ModelFlag;

const DEFAULT_SLO: f64 = 0.99;
const MAX_SLO: f64 = 0.999_999;

#[derive(clap::Args)]
pub struct Fix {
    #[command(flatten)]
    chaos: Chaos,
    /// The pass rate to prove under each fault, with 95% confidence
    ///
    /// Write it as 0.99 or 99%. A higher rate needs more trials, and finds rarer failures.
    #[arg(long, value_name = "P", default_value_t = DEFAULT_SLO, value_parser = slo)]
    slo: f64,
    /// Who proposes the fixes
    #[arg(long, value_enum, default_value_t = Fixer::Playbook)]
    fixer: Fixer,
    /// Compare several fixers on the same seeds
    ///
    /// Name 2 to 20 of these: `playbook`, the path of a playbook, `model`, or a model's name. Among the fixes
    /// that pass, the one with the least overhead wins.
    #[arg(long, value_name = "A,B", value_delimiter = ',', conflicts_with = "fixer")]
    tournament: Vec<String>,
    #[command(flatten)]
    choice: ModelFlag,
    /// Do not start with fixes that worked in earlier runs
    ///
    /// The fixes that work in this run are still remembered.
    #[arg(long)]
    no_memory: bool,
    /// How much time fixes may add to fault-free trials
    ///
    /// This is a share of the mean time. Write it as 0.25 or 25%.
    #[arg(long, value_name = "SHARE", default_value = "0.25", value_parser = share)]
    max_latency_overhead: f64,
    /// How many model calls fixes may add to fault-free trials
    ///
    /// This is a share of the mean number of calls. Write it as 0.25 or 25%.
    #[arg(long, value_name = "SHARE", default_value = "0.25", value_parser = share)]
    max_step_overhead: f64,
    /// What happens to a fix that exceeds an overhead limit
    ///
    /// `reject` rejects the fix. `flag` accepts the fix, and lists it as a remaining risk.
    #[arg(long, value_enum, default_value_t = OverheadPolicy::Reject)]
    overhead_policy: OverheadPolicy,
    /// Commit proven fixes to a bulwark/fix-* branch
    ///
    /// Your files, your index and your current branch stay as they are.
    #[arg(long)]
    apply: bool,
    /// Commit proven fixes, push them, and open a pull request
    ///
    /// On GitLab, this opens a merge request.
    #[arg(long)]
    pr: bool,
    /// The pull request's base branch [default: the current branch]
    #[arg(long, value_name = "BRANCH", requires = "pr")]
    pr_base: Option<String>,
    /// The git remote to push to
    #[arg(long, value_name = "NAME", default_value = "origin", requires = "pr")]
    remote: String,
    /// The coding agent for `--fixer command`
    ///
    /// The program runs in a copy of the target, and gets its instructions on stdin.
    #[arg(last = true, value_name = "PROGRAM")]
    program: Vec<String>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Fixer {
    /// Try the built-in fixes and the target's own candidates; needs no model
    Playbook,
    /// Give a model two tries at each fault, and then use the playbook
    Model,
    /// Give the program after `--` two tries at each fault, and then use the playbook
    Command,
    /// Propose nothing: prove the agent as it is, and save its earlier failures as regression tests
    None,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum OverheadPolicy {
    Reject,
    Flag,
}

fn share(text: &str) -> Result<f64> {
    let (number, scale) = text.strip_suffix('%').map_or((text, 1.0), |number| (number, 100.0));
    let share = number.parse::<f64>().ok().map(|number| number / scale);
    let share = share.filter(|share| share.is_finite() && *share >= 0.0);
    share.context("expected a share that is not negative, such as 0.25 or 25%")
}

fn slo(text: &str) -> Result<f64> {
    let slo = share(text).ok().filter(|slo| *slo > 0.0 && *slo <= MAX_SLO);
    slo.with_context(|| format!("expected a pass rate above 0 and at most {MAX_SLO}, such as 0.99 or 99%; no number of trials proves 1"))
}

pub fn run(args: Fix) -> Result<bool> {
    if args.chaos.shard.is_some() {
        let hint =
            "keep its fixes in the manifest, then shard `chaos` with many `--trials` and a new `--seed`";
        let error = InputError::new("`fix` cannot be sharded, since each attempt builds on the one before");
        bail!(error.hint(hint));
    }
    let reject = args.overhead_policy == OverheadPolicy::Reject;
    let overhead =
        OverheadLimits { latency: args.max_latency_overhead, steps: args.max_step_overhead, reject };
    let criteria = AcceptanceCriteria { slo: args.slo, overhead };
    let (notifier, trials, model) =
        (args.chaos.notify.notifier()?, args.chaos.trials, args.choice.model.as_deref());
    let id = RunId::new("fix").with_name(args.chaos.feed.as_ref());
    let mut options = args.chaos.options(criteria.attempt_trials() + criteria.last_run_trials(1));
    if args.slo != DEFAULT_SLO {
        options.fix_flags.extend(["--slo".into(), args.slo.to_string()]);
    }
    options.fix_flags.extend(trials.iter().flat_map(|trials| ["--trials".into(), trials.to_string()]));
    let fixers = match args.fixer {
        _ if args.fixer != Fixer::Command && !args.program.is_empty() => {
            bail!(
                InputError::new("a program after `--` is for a fixer that is a command")
                    .hint("add `--fixer command`")
            )
        }
        Fixer::Model => Some(vec![FixerChoice::model(&options, model)?]),
        _ if args.tournament.is_empty() && model.is_some() => {
            bail!(InputError::new("`--model` is for a fixer that is a model").hint("add `--fixer model`"))
        }
        Fixer::Playbook => Some(FixerChoice::tournament(&options, &args.tournament, model)?),
        Fixer::Command => Some(vec![FixerChoice::command(&args.program)?]),
        Fixer::None => None,
    };
    options.extra_packs.extend(fixers.iter().flatten().filter_map(FixerChoice::file));
    let session = Session::open(options)?;
    let store = session.create_store()?;
    let ship = || Shipper::new(&session.runner.target, args.pr.then_some(args.remote), args.pr_base);
    let shipper = (args.apply || args.pr).then(ship).transpose()?;
    let options = FixOptions { seed: session.options.seed, trials: session.trials(trials), criteria };
    FixRun { options, fixers, uses_memory: !args.no_memory, shipper, notifier }.run(&session, &store, id)
}
