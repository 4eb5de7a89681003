//! The command line, with one file for each command.

mod budget;
mod check;
mod compare;
mod demo;
mod logs;
mod report;
pub(crate) mod run;

use std::env;
use std::io::{self, Write};
use std::process::ExitCode;

use clap::error::{ContextKind, ErrorKind};
use clap::{CommandFactory, FromArgMatches, Parser, Subcommand, ValueEnum};
use clap_complete::Shell;
use tracing::level_filters::LevelFilter;

use crate::base::diagnostics::{self, Diagnostics, LogFormat};

/// A transparent metering proxy for LLM inference servers.
///
/// It passes every byte through unchanged, and tells Prometheus what clients experienced: time to
/// first token, time per output token, throughput, and goodput, the work that met its objectives.
#[derive(Parser)]
#[command(name = "tokentap", version, args_conflicts_with_subcommands = true, after_help = EXAMPLES)]
struct Cli {
    #[command(subcommand)]
    command: Option<Command>,
    /// How much to say on standard error: error, warn, info or debug
    #[arg(
        long,
        env = "TOKENTAP_LOG_LEVEL",
        value_name = "LEVEL",
        default_value = "info",
        display_order = 100
    )]
    log_level: LevelFilter,
    #[command(flatten)]
    proxy: run::RunArgs,
}

#[derive(Subcommand)]
enum Command {
    /// Validate a configuration, with its certificates and tokenizers, and bind nothing
    Check(Box<check::CheckArgs>),
    /// Watch the proxy meter a simulated server under rising load; needs no model or GPU
    Demo(Box<demo::DemoArgs>),
    /// Statistics, capacity and cost from request logs
    Report(Box<report::ReportArgs>),
    /// Whether a release or a replica is slower or worse, from request logs
    Compare(Box<compare::CompareArgs>),
    /// The error budget of each class, customer and day, from request logs
    Budget(Box<budget::BudgetArgs>),
    /// Print a completion script for a shell
    Completions { shell: Shell },
}

const LOG_FORMAT_VARIABLE: &str = "TOKENTAP_LOG_FORMAT";

const EXAMPLES: &str = "\
Examples:
  tokentap demo
  tokentap --upstream http://127.0.0.1:8000
  tokentap --upstream http://127.0.0.1:8000 --slo-ttft 500ms --slo-tpot 50ms --request-log requests.jsonl
  tokentap check --upstream http://127.0.0.1:8000 --probe
  tokentap report requests.jsonl --format html > report.html
  tokentap compare old.jsonl new.jsonl --fail-above 10%
  tokentap budget requests.jsonl --by tenant";

/// Runs the command line of this process. Every error is one line on standard error, and exit 2.
pub fn main() -> ExitCode {
    match parse().and_then(dispatch) {
        Ok(code) => code,
        Err(problem) => {
            diagnostics::fatal(&problem);
            ExitCode::from(2)
        }
    }
}

fn dispatch(cli: Cli) -> Result<ExitCode, String> {
    match cli.command {
        None => run::run(cli.proxy, cli.log_level)?,
        Some(Command::Check(args)) => return Ok(check::run(*args)?),
        Some(Command::Demo(args)) => {
            let _diagnostics = Diagnostics::start(LevelFilter::WARN).map_err(run::cannot_start)?;
            demo::run(*args)?;
        }
        Some(Command::Report(args)) => report::run(*args)?,
        Some(Command::Compare(args)) => return compare::run(*args),
        Some(Command::Budget(args)) => budget::run(*args)?,
        Some(Command::Completions { shell }) => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "tokentap", &mut script);
            print(script);
        }
    }
    Ok(ExitCode::SUCCESS)
}

/// It is no error if the reader closes the pipe early, as `head` does.
fn print(text: impl AsRef<[u8]>) {
    _ = io::stdout().write_all(text.as_ref());
}

fn parse() -> Result<Cli, String> {
    let matches = ignore_empty_variables(Cli::command()).try_get_matches();
    matches.and_then(|matches| Cli::from_arg_matches(&matches)).map_err(|error| {
        match error.kind() {
            ErrorKind::DisplayHelp | ErrorKind::DisplayVersion => error.exit(),
            _ => {
                format_despite_error().install();
                one_line(error)
            }
        }
    })
}

/// The format for an error in the command line itself. clap stops at the first mistake, which may
/// come before `--log-format`.
fn format_despite_error() -> LogFormat {
    let args: Vec<_> = env::args_os().map(|arg| arg.to_string_lossy().into_owned()).collect();
    let flag = args.windows(2).find_map(|pair| match pair[0].as_str() {
        "--log-format" => Some(pair[1].as_str()),
        _ => pair[1].strip_prefix("--log-format="),
    });
    let word = flag.map(String::from).or_else(|| env::var(LOG_FORMAT_VARIABLE).ok());
    word.and_then(|word| LogFormat::from_str(&word, false).ok()).unwrap_or_default()
}

/// Treats an empty environment variable as absent, since Compose passes an unset one as empty. It
/// also keeps the variables' values out of the help.
fn ignore_empty_variables(command: clap::Command) -> clap::Command {
    let command = command.mut_args(|arg| {
        let is_empty = arg.get_env().and_then(env::var_os).is_some_and(|value| value.is_empty());
        if is_empty { arg.env(None) } else { arg.hide_env_values(true) }
    });
    command.mut_subcommands(ignore_empty_variables)
}

/// Joins clap's message and its tip into one line, without the usage.
fn one_line(mut error: clap::Error) -> String {
    error.remove(ContextKind::Usage);
    let message = error.to_string();
    let paragraphs = message.trim_start_matches("error: ").split("\n\n").map(|paragraph| {
        let words = paragraph.split_whitespace().collect::<Vec<_>>().join(" ");
        if words.starts_with("For more information") { "see --help".into() } else { words }
    });
    paragraphs.collect::<Vec<_>>().join("; ")
}
