//! A freshly started subject before a fresh upstream, and the ways to measure it.

use std::collections::HashMap;
use std::fs;
use std::time::Duration;

use fastrand::Rng;
use rustix::process::Signal;
use tempfile::TempDir;
use tokio::net::TcpStream;
use tokio::time::{Instant, sleep, timeout};

use crate::chat::{Delivery, MODEL, Prompt};
use crate::client::{Call, Client, End};
use crate::exchange::{Ending, Reply, Stream};
use crate::http::Port;
use crate::load::{Load, Workload};
use crate::process::{Core, Family, Process, stream_limit};
use crate::readout::{Metrics, Record};
use crate::results::quantile;
use crate::subject::{Kind, Settings, Site, Subject};
use crate::upstream::Upstream;
use crate::{PATIENCE, Result, eventually};

pub struct Trial {
    /// First, so that it ends before its files and its upstream go.
    process: Option<Process>,
    pub family: Family,
    pub site: Site,
    pub upstream: Upstream,
    /// Every request made by this type's own methods.
    pub calls: Vec<Call>,
    subject: Subject,
    _reserved: (Port, Port, TempDir),
}

impl Trial {
    /// Returns once the subject listens.
    pub async fn start(subject: &Subject, settings: &Settings, core: Option<Core>) -> Result<Self> {
        let upstream = Upstream::start()?;
        let (listen, admin, folder) = (Port::reserve()?, Port::reserve()?, TempDir::new()?);
        let mut site = Site {
            listen: listen.address,
            admin: admin.address,
            upstream: upstream.address(),
            folder: folder.path().into(),
        };
        fs::write(site.config_file(), subject.config(&site, settings))?;
        let process = match subject.command(&site, core) {
            Some(command) => Some(Process::spawn(command, site.folder.join("output"))?),
            None => {
                site.listen = site.upstream;
                None
            }
        };
        let mut trial = Self {
            process,
            family: Family::default(),
            site,
            upstream,
            calls: Vec::new(),
            subject: subject.clone(),
            _reserved: (listen, admin, folder),
        };
        eventually("the proxy listens", async || {
            trial.ensure_running()?;
            Ok(TcpStream::connect(trial.site.listen).await.is_ok())
        })
        .await?;
        // Only an answer shows that nginx has forked its worker.
        trial.call(MODEL).await?;
        if let Some(process) = &trial.process {
            trial.family = process.family()?;
        }
        Ok(trial)
    }

    pub fn client(&self) -> Client {
        Client::new(self.site.listen, self.upstream.script())
    }

    /// One short stream.
    pub async fn call(&mut self, model: &str) -> Result<()> {
        let prompt = Prompt::new(200, model, Delivery::StreamWithUsage, &mut Rng::with_seed(0));
        let reply = Reply::Stream(Stream {
            first_token: Instant::now(),
            gap: Duration::from_millis(1),
            tokens: 3,
            ending: Ending::Finish,
        });
        let call = timeout(PATIENCE, self.client().call(prompt, reply, |_| {})).await??;
        if call.end != End::Whole {
            return Err(format!("a lone request ended as {:?}", call.end).into());
        }
        self.calls.push(call);
        Ok(())
    }

    /// Starts the workload and lets it warm up.
    pub async fn load(&self, workload: &Workload) -> Result<Load> {
        if workload.clients > stream_limit() {
            let clients = workload.clients;
            return Err(
                format!("{clients} streams need more descriptors: raise `ulimit -Hn`").into()
            );
        }
        let load = Load::start(workload, || self.client()).await?;
        sleep(WARM_UP).await;
        Ok(load)
    }

    pub async fn observe(&self, load: &Load, length: Duration) -> Result<Window> {
        let before = self.family.cpu()?;
        load.take_tally();
        sleep(length).await;
        let tally = load.take_tally();
        let cpu = self.family.cpu()?.since(&before)?;
        if tally.requests == 0 && tally.delays.is_empty() {
            return Err("nothing arrived during the measurement".into());
        }
        Ok(Window { cpu, length, requests: tally.requests, delays: tally.delays })
    }

    /// Lets every open answer come to its proper end.
    pub async fn unload(&mut self, load: Load) -> Result<()> {
        let script = self.upstream.script();
        script.set_winding_up(true);
        self.calls.extend(load.join().await?);
        script.set_winding_up(false);
        Ok(())
    }

    /// Runs the workload, observes it for `length`, and checks the counts.
    pub async fn measure(&mut self, workload: &Workload, length: Duration) -> Result<Window> {
        let load = self.load(workload).await?;
        let window = self.observe(&load, length).await?;
        self.unload(load).await?;
        self.check_counts().await?;
        Ok(window)
    }

    /// By how many KiB the subject grows for each stream that it holds open.
    pub async fn memory_per_stream(&mut self, workload: &Workload) -> Result<f64> {
        let before = self.family.memory()?;
        let load = self.load(workload).await?;
        let grown = self.family.memory()? - before;
        self.unload(load).await?;
        self.check_counts().await?;
        Ok(grown / f64::from(workload.clients))
    }

    /// An error unless tokentap has counted exactly the requests and tokens that were sent.
    pub async fn check_counts(&self) -> Result<()> {
        if self.subject.kind != Kind::Tokentap {
            return Ok(());
        }
        let metrics = self.settled_metrics().await?;
        let total = |tokens: fn(&Call) -> u64| self.calls.iter().map(tokens).sum();
        metrics.expect("input_tokens_total", &[], total(|call| call.input_tokens))?;
        metrics.expect("output_tokens_total", &[], total(|call| call.output_tokens))
    }

    /// The metrics once they show every request as completed and judged.
    pub async fn settled_metrics(&self) -> Result<Metrics> {
        let requests = self.calls.len() as u64;
        eventually("every request has an outcome and a verdict", async || {
            let metrics = Metrics::scrape(self.site.admin).await?;
            let counted = |name| metrics.sum(name, &[]) >= requests as f64;
            Ok(counted("requests_total") && counted("slo_verdicts_total"))
        })
        .await?;
        sleep(PUBLISHING).await;
        let metrics = Metrics::scrape(self.site.admin).await?;
        metrics.expect("requests_total", &[("outcome", "completed")], requests)?;
        Ok(metrics)
    }

    /// The request log, once it has that many records.
    pub async fn records(&self, count: usize) -> Result<HashMap<u64, Record>> {
        let mut records = HashMap::new();
        let complete = eventually("the log has every request", async || {
            records = Record::read_all(&self.site.request_log())?;
            Ok(records.len() >= count)
        })
        .await;
        complete.map_err(|error| format!("{error} ({} of {count})", records.len()))?;
        Ok(records)
    }

    /// Replaces the configuration in one step, and sends SIGHUP.
    pub fn reload(&self, settings: &Settings) -> Result<()> {
        let draft = self.site.folder.join("draft");
        fs::write(&draft, self.subject.config(&self.site, settings))?;
        fs::rename(draft, self.site.config_file())?;
        self.process.as_ref().map_or(Ok(()), |process| process.signal(Signal::HUP))
    }

    pub fn ensure_running(&mut self) -> Result<()> {
        self.process.as_mut().map_or(Ok(()), Process::ensure_running)
    }
}

/// What happened during one measurement.
pub struct Window {
    cpu: Duration,
    length: Duration,
    requests: usize,
    delays: Vec<f64>,
}

impl Window {
    /// In microseconds, as are the next two.
    pub fn cpu_per_event(&self) -> f64 {
        self.cpu.as_secs_f64() * 1e6 / self.delays.len() as f64
    }

    pub fn cpu_per_request(&self) -> f64 {
        self.cpu.as_secs_f64() * 1e6 / self.requests as f64
    }

    pub fn delay(&self, share: f64) -> f64 {
        quantile(&self.delays, share)
    }

    pub fn events_per_second(&self) -> f64 {
        self.delays.len() as f64 / self.length.as_secs_f64()
    }

    pub fn requests_per_second(&self) -> f64 {
        self.requests as f64 / self.length.as_secs_f64()
    }
}

const WARM_UP: Duration = Duration::from_millis(500);
/// A scrape is no snapshot: it may show a request's verdict and not yet its tokens.
const PUBLISHING: Duration = Duration::from_millis(50);
