//! `tokentap demo`: the real proxy in front of a simulated server, under load that rises in stages.
//!
//! The server and its clients share a thread of their own, and reach the tap over real sockets.
//! The forecast, the diagnosis and every figure come from the tap, not from the simulation.

mod batching;
mod load;
mod server;
mod table;
#[cfg(test)]
mod tests;

use std::env;
use std::io::{self, ErrorKind, IsTerminal, Write};
use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpListener};
use std::path::Path;
use std::thread;
use std::time::Duration;

use clap::ValueHint;
use tokio::task::spawn_blocking;
use tokio::time::{Instant, sleep_until};

use crate::cli::run::{self, App, Signals, cannot_start};
use crate::config::{self, Config, Flags, LogTarget, SloFlags};
use crate::export::metrics::Totals;
use crate::meter::record::Phase;
use load::{Schedule, Stage};
use table::{StageRow, Table};

#[derive(clap::Args)]
#[command(mut_arg("slo_preset", |preset| preset.default_value("mlperf-interactive").help(PRESETS)))]
pub struct DemoArgs {
    /// End after this long; the stages shrink to fit a short run [default: repeat until Ctrl-C]
    #[arg(long, value_name = "N", value_parser = seconds, allow_negative_numbers = true)]
    seconds: Option<u32>,
    /// Where the demo's clients connect, and yours may [default: a free port of 127.0.0.1]
    #[arg(long, env = "TOKENTAP_LISTEN", value_name = "ADDRESS", value_parser = config::parse_address)]
    listen: Option<SocketAddr>,
    /// Where /metrics and the status page are [default: 127.0.0.1:8401, or else a free port]
    #[arg(long, env = "TOKENTAP_ADMIN_LISTEN", value_name = "ADDRESS", value_parser = config::parse_address)]
    admin_listen: Option<SocketAddr>,
    /// Append one JSON line for each request; with -, the table moves to standard error
    #[arg(long, env = "TOKENTAP_REQUEST_LOG", value_name = "FILE", value_hint = ValueHint::FilePath)]
    #[arg(value_parser = |path: &str| LogTarget::new(path, Path::new("")))]
    request_log: Option<LogTarget>,
    #[command(flatten)]
    defaults: config::DefaultAddresses,
    #[command(flatten)]
    slo: SloFlags,
}

pub fn run(args: DemoArgs) -> Result<(), String> {
    run::block_on(demonstrate(args))?
}

async fn demonstrate(args: DemoArgs) -> Result<(), String> {
    let mut signals = Signals::new().map_err(cannot_start)?;
    let server = TcpListener::bind(ANY_PORT).map_err(cannot_start)?;
    let output = Output { is_stderr: args.request_log == Some(LogTarget::Stdout) };
    let admin_listen = args.admin_listen.or(args.defaults.default_admin_listen);
    let is_admin_taken = admin_listen.is_none() && TcpListener::bind(DEFAULT_ADMIN).is_err();
    let flags = Flags {
        upstream: Some(format!("http://{}", server.local_addr().map_err(cannot_start)?)),
        listen: args.listen.or(args.defaults.default_listen).or(Some(ANY_PORT)),
        admin_listen: admin_listen.or(Some(if is_admin_taken { ANY_PORT } else { DEFAULT_ADMIN })),
        request_log: args.request_log,
        slo: args.slo,
        discover: Some(false),
        replica: server::LIMITS,
        built_in: load::CONFIG,
        ..Flags::default()
    };
    let class = Config::load(&flags)?.classes.fallback().clone();
    let app = App::start(flags)?;

    let schedule = Schedule::new(args.seconds);
    let start = Instant::now();
    simulate(server, app.addresses[0], schedule, start)?;
    let has_colour = env::var_os("NO_COLOR").is_none_or(|value| value.is_empty());
    let mut table = Table::new(class, output.is_terminal(), has_colour);
    let shown = async {
        let taken = is_admin_taken.then_some(DEFAULT_ADMIN);
        output.write(table.introduction(app.addresses[0], app.admin_address, taken)).await?;
        show(&app, schedule, start, &mut table, output).await
    };
    let result = tokio::select! { result = shown => result, () = signals.next() => Ok(()) };
    _ = tokio::time::timeout(REFRESH, output.write(table.close())).await;
    app.shut_down(std::future::ready(())).await;
    match result {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => {
            Err(format!("cannot write the table: {error}"))
        }
        _ => Ok(()),
    }
}

/// Starts the server and its clients, which last as long as the process.
fn simulate(
    server: TcpListener,
    tap: SocketAddr,
    schedule: Schedule,
    start: Instant,
) -> Result<(), String> {
    let runtime = run::runtime()?;
    server.set_nonblocking(true).map_err(cannot_start)?;
    let server = {
        let _context = runtime.enter();
        tokio::net::TcpListener::from_std(server).map_err(cannot_start)?
    };
    runtime.spawn(load::offer(tap, schedule, start));
    let thread = thread::Builder::new().name("simulation".into());
    thread.spawn(move || runtime.block_on(server::serve(server))).map_err(cannot_start)?;
    Ok(())
}

/// Prints a row for each stage, and the forecast once it is known. On a terminal, the row is
/// updated while the stage runs.
async fn show(
    app: &App,
    schedule: Schedule,
    start: Instant,
    table: &mut Table,
    output: Output,
) -> io::Result<()> {
    let mut before = Totals::default();
    for Stage { span, is_rest, .. } in schedule.stages() {
        if is_rest {
            output.write(table.end_round()).await?;
        }
        let end = start + span.end;
        loop {
            sleep_until(end.min(Instant::now() + REFRESH)).await;
            let now = Instant::now();
            let snapshot = app.metrics.snapshot(now.into_std());
            let totals = Totals::new(&snapshot);
            let waiting = snapshot.in_flight(Phase::Waiting);
            let row = StageRow::new(&totals.since(&before), waiting);
            app.admin.incidents().into_iter().for_each(|incident| table.add_incident(incident));
            if is_rest {
                output.write(table.diagnosis()).await?;
            } else {
                output.write(if now < end { table.live_row(&row) } else { table.add(row) }).await?;
            }
            if now >= end {
                if let Some(forecast) =
                    snapshot.upstreams.iter().find_map(|it| it.findings.forecast.clone())
                {
                    output.write(table.add_forecast(forecast)).await?;
                }
                before = totals;
                break;
            }
        }
    }
    Ok(())
}

/// The stream that the table is written to: standard output or standard error.
#[derive(Clone, Copy)]
struct Output {
    is_stderr: bool,
}

impl Output {
    fn is_terminal(self) -> bool {
        env::var_os("TERM").is_none_or(|kind| kind != "dumb")
            && if self.is_stderr { io::stderr().is_terminal() } else { io::stdout().is_terminal() }
    }

    /// Writes on another thread, so that a slow reader delays neither the admin port nor a signal.
    async fn write(self, text: String) -> io::Result<()> {
        let write = move || {
            let out: &mut dyn Write =
                if self.is_stderr { &mut io::stderr() } else { &mut io::stdout() };
            out.write_all(text.as_bytes()).and_then(|()| out.flush())
        };
        spawn_blocking(write).await?
    }
}

fn seconds(text: &str) -> Result<u32, &'static str> {
    text.parse().ok().filter(|&seconds| seconds > 0).ok_or("write a whole number, such as 30")
}

const PRESETS: &str = "mlperf-interactive (500ms, 30ms), mlperf-server (2s, 100ms), \
                       mlperf-reasoning (2s, 80ms) or offline";
const ANY_PORT: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), 0);
const DEFAULT_ADMIN: SocketAddr = SocketAddr::new(ANY_PORT.ip(), 8401);
const REFRESH: Duration = Duration::from_millis(250);
