//! `tokentap check`.

use std::process::ExitCode;
use std::time::Instant;

use clap::Args;

use super::run::{self, Error, RunArgs};
use crate::base::diagnostics;
use crate::config::Config;
use crate::export::otlp::Collector;
use crate::export::{log, metrics};
use crate::proxy::tokens::TokenizerCache;
use crate::proxy::{LoadedConfig, discovery};

#[derive(Args)]
pub(super) struct CheckArgs {
    /// Ask each upstream about itself, and say what is missing; exit 1 if one does not answer
    #[arg(long)]
    probe: bool,
    #[command(flatten)]
    proxy: RunArgs,
}

/// Loads all that a start would, and binds nothing.
pub(super) fn run(CheckArgs { probe, proxy }: CheckArgs) -> Result<ExitCode, Error> {
    proxy.log_format.install();
    let loaded = LoadedConfig::load(Config::load(&proxy.flags)?, &mut TokenizerCache::default())?;
    let config = &loaded.config;
    config.otlp.as_ref().map(Collector::new).transpose()?;
    // It is no error, since a file is often checked on another host than the one that runs it.
    let unwritable = config.request_log.as_ref().and_then(log::why_unwritable).map(String::from);
    config.warnings.iter().chain(&unwritable).for_each(|warning| diagnostics::warning(warning));
    let series = metrics::max_series(config, Instant::now());
    super::print(format!(
        "The configuration is valid. It can cause at most {series} series, \
         and one for each upstream and HTTP status.\n"
    ));
    if !probe {
        return Ok(ExitCode::SUCCESS);
    }
    let probes = run::block_on(discovery::probe(&loaded))?;
    probes.iter().for_each(|probe| super::print(format!("\n{}", probe.text)));
    Ok(ExitCode::from(u8::from(probes.iter().any(|probe| !probe.has_answered))))
}
