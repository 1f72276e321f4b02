//! `bulwark gate`.

use std::path::PathBuf;

use anyhow::Result;
use bulwark_common::limits::{MAX_COMPARED_TRIALS, MAX_GATE_TASKS};
use bulwark_import::tasks::{ImportedTasks, sample};
use bulwark_llm::ModelRole;
use bulwark_session::DEFAULT_TRIALS;
use bulwark_session::gate::{GateRun, read_traffic};
use bulwark_store::RunId;
use clap::value_parser;

use crate::flags::{AttackFlags, ModelFlag, ReportFlags};

#[derive(clap::Args)]
pub struct Gate {
    /// The branch, tag or commit to compare with
    #[arg(long, value_name = "REF")]
    base: String,
    #[command(flatten)]
    attack: AttackFlags,
    /// Trials per fault on each side [default: as for `chaos`]
    ///
    /// A fault gets more trials if it has more calls to strike than this. As many trials run with no fault,
    /// and at least one for each task.
    ///
    /// The default is 200. For a native agent, the default is 100 in virtual time if Bulwark can fork its
    /// process, 50 in virtual time otherwise, and 20 in real time.
    #[arg(long, value_name = "N", value_parser = value_parser!(u64).range(1..=MAX_COMPARED_TRIALS))]
    trials: Option<u64>,
    /// Real tasks, as JSON Lines, HAR or OTLP [default: the base's tasks]
    ///
    /// The file may be gzipped. Secrets and personal data are scrubbed from the tasks before any trial.
    #[arg(long, value_name = "FILE")]
    traffic: Option<PathBuf>,
    /// How many tasks to take from `--traffic`
    ///
    /// The seed chooses the tasks. The most is 200.
    #[arg(long, value_name = "N", requires = "traffic", default_value_t = MAX_GATE_TASKS, value_parser = value_parser!(u64).range(1..=MAX_GATE_TASKS))]
    sample: u64,
    /// Do not scrub this value; repeatable
    ///
    /// Bulwark replaces values in `--traffic` that look personal or secret. `--keep @corp.example` keeps
    /// every address at that domain.
    #[arg(long, value_name = "VALUE", requires = "traffic")]
    keep: Vec<String>,
    /// Also scrub this value, such as a name; repeatable
    #[arg(long, value_name = "VALUE", requires = "traffic")]
    scrub: Vec<String>,
    /// Have a model grade N pairs of answers (30 if N is omitted)
    ///
    /// The answers come from trials with no fault. N is at most 200.
    #[arg(long, value_name = "N", num_args = 0..=1, default_missing_value = "30", conflicts_with = "offline", value_parser = value_parser!(u64).range(1..=MAX_GATE_TASKS))]
    grade: Option<u64>,
    #[command(flatten)]
    choice: ModelFlag,
    /// Also exit 1 on a warning
    #[arg(long)]
    strict: bool,
    #[command(flatten)]
    reports: ReportFlags,
}

pub fn run(args: Gate) -> Result<bool> {
    let (id, delivery) = (RunId::new("gate"), args.reports.delivery()?);
    let options = args.attack.options(args.trials.unwrap_or(DEFAULT_TRIALS));
    let traffic = args.traffic.as_deref().map(read_traffic).transpose()?.map(|all| ImportedTasks {
        tasks: sample(all.tasks, args.sample as usize, options.seed, &args.keep, &args.scrub),
        ..all
    });
    let model = args.grade.map(|_| options.require_model(ModelRole::Grader, args.choice.model.as_deref()));
    let grader = model.transpose()?.zip(args.grade);
    GateRun { base: args.base, pairs: args.trials, traffic, grader, strict: args.strict, delivery }
        .run(options, id)
}
