//! A freshly started proxy in front of a fresh upstream, and the ways to measure it.

use std::sync::Arc;
use std::time::Duration;
use std::{iter, mem};

use fastrand::Rng;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, sleep_until, timeout};

use crate::chat::{Delivery, MODEL, Prompt};
use crate::client::{Call, CallEnd, Client, Connector};
use crate::exchange::{Reply, Stream, StreamEnd};
use crate::http::Port;
use crate::instance::Instance;
use crate::load::{Load, Workload};
use crate::process::{Cores, stream_limit};
use crate::proxy::{Proxy, ProxyKind, Settings};
use crate::results::quantile;
use crate::tap_output::Metrics;
use crate::transport::{Certificate, Protocol};
use crate::upstream::Upstream;
use crate::{Result, TIMEOUT, wait_until};

/// One running proxy with its upstream and its files. Dropping it stops them.
pub struct Testbed {
    /// This field comes first, so that the process stops before its upstream is dropped.
    pub instance: Instance,
    pub upstream: Upstream,
    /// Every request made by this type's own methods.
    pub calls: Vec<Call>,
    proxy: Proxy,
    /// What the clients speak, unless they are told otherwise.
    protocol: Protocol,
    certificate: Certificate,
    listen: Port,
}

impl Testbed {
    /// Returns once the proxy has served a request.
    pub async fn start(proxy: &Proxy, settings: &Settings, cores: Option<Cores>) -> Result<Self> {
        let certificate = Certificate::generate()?;
        let upstream = Upstream::start(&settings.upstreams, &certificate)?;
        let listen = Port::reserve()?;
        let instance =
            Instance::start(proxy, settings, cores, &listen, &upstream, &certificate).await?;
        let mut testbed = Self {
            instance,
            upstream,
            calls: Vec::new(),
            proxy: proxy.clone(),
            protocol: settings.clients,
            certificate,
            listen,
        };
        testbed.call(MODEL).await?;
        Ok(testbed)
    }

    /// Starts the proxy once more on the same port, and returns the former one, which still runs.
    pub async fn start_successor(&mut self, settings: &Settings) -> Result<Instance> {
        let Self { proxy, listen, upstream, certificate, .. } = &*self;
        let next = Instance::start(proxy, settings, None, listen, upstream, certificate).await?;
        Ok(mem::replace(&mut self.instance, next))
    }

    /// Any number of clients. Over HTTP/2, they share their connections in groups.
    pub fn clients(&self, protocol: Protocol) -> Result<impl Iterator<Item = Client> + use<>> {
        let address = self.instance.endpoints.listen;
        let tls = self.certificate.connector(protocol)?;
        let control = self.upstream.control();
        Ok(iter::repeat_with(move || Arc::new(Connector::new(address, protocol, tls.clone())))
            .flat_map(|connector| iter::repeat_n(connector, CLIENTS_PER_CONNECTOR))
            .map(move |connector| Client::new(connector, control.clone())))
    }

    /// Makes one short streamed request.
    pub async fn call(&mut self, model: &str) -> Result<()> {
        let prompt = Prompt::new(200, model, Delivery::StreamWithUsage, &mut Rng::with_seed(0));
        let reply = Reply::Stream(Stream {
            first_token: Instant::now(),
            gap: Duration::from_millis(1),
            tokens: 3,
            ending: StreamEnd::Finish,
        });
        let mut client = self.clients(self.protocol)?.next().ok_or("no client")?;
        let call = timeout(TIMEOUT, client.call(prompt, reply, |_| {})).await??;
        if call.end != CallEnd::Whole {
            return Err(format!("a lone request ended as {:?}", call.end).into());
        }
        self.calls.push(call);
        Ok(())
    }

    /// Starts the workload and lets it warm up.
    pub async fn load(&self, workload: &Workload) -> Result<Load> {
        let load = self.start_load(workload).await?;
        sleep(WARM_UP).await;
        Ok(load)
    }

    async fn start_load(&self, workload: &Workload) -> Result<Load> {
        if workload.clients > stream_limit() {
            let clients = workload.clients;
            return Err(
                format!("{clients} streams need more descriptors: raise `ulimit -Hn`").into()
            );
        }
        Load::start(workload, self.clients(self.protocol)?).await
    }

    /// Measures a running load for `length`.
    pub async fn observe(&self, load: &Load, length: Duration) -> Result<Measurement> {
        let before = self.instance.processes.cpu()?;
        load.take_arrivals();
        sleep(length).await;
        let arrivals = load.take_arrivals();
        let cpu = self.instance.processes.cpu()?.since(&before)?;
        if arrivals.requests == 0 && arrivals.delays.is_empty() {
            return Err("nothing arrived during the measurement".into());
        }
        Ok(Measurement { cpu, length, requests: arrivals.requests, delays: arrivals.delays })
    }

    /// Lets every open answer come to its proper end.
    pub async fn stop_load(&mut self, load: Load) -> Result<()> {
        let control = self.upstream.control();
        control.set_stopping(true);
        self.calls.extend(load.join().await?);
        control.set_stopping(false);
        Ok(())
    }

    /// Runs the workload, observes it for `length`, and checks the counts.
    pub async fn measure(&mut self, workload: &Workload, length: Duration) -> Result<Measurement> {
        let load = self.load(workload).await?;
        let measurement = self.observe(&load, length).await?;
        self.stop_load(load).await?;
        self.check_counts().await?;
        Ok(measurement)
    }

    /// The proxy's peak in KiB for each stream, from their start until all have ended.
    pub async fn memory_per_stream(&mut self, workload: &Workload) -> Result<f64> {
        self.peak_for_each(workload.clients, async |testbed| {
            let load = testbed.load(workload).await?;
            testbed.stop_load(load).await
        })
        .await
    }

    /// The proxy's peak in KiB for each client that makes one request, and stays connected.
    pub async fn memory_per_client(&mut self, workload: &Workload, reply: Reply) -> Result<f64> {
        let prompt = Prompt::new(workload.prompt_bytes, MODEL, Delivery::Whole, &mut Rng::new());
        self.peak_for_each(workload.clients, async |testbed| {
            let (mut calling, epoch) = (JoinSet::new(), Instant::now());
            for (index, mut client) in (0..workload.clients).zip(testbed.clients(testbed.protocol)?)
            {
                let prompt = prompt.clone();
                sleep_until(epoch + workload.ramp * index / workload.clients).await;
                calling.spawn(async move { (client.call(prompt, reply, |_| {}).await, client) });
            }
            for (call, _) in timeout(TIMEOUT, calling.join_all()).await? {
                testbed.calls.push(call?);
            }
            Ok(())
        })
        .await
    }

    async fn peak_for_each(
        &mut self,
        clients: u32,
        work: impl AsyncFnOnce(&mut Self) -> Result<()>,
    ) -> Result<f64> {
        // The first call forgets the peak of the proxy's start.
        self.instance.processes.take_peak_memory()?;
        let before = self.instance.processes.take_peak_memory()?;
        work(self).await?;
        let grown = self.instance.processes.take_peak_memory()? - before;
        self.check_counts().await?;
        Ok(grown / f64::from(clients))
    }

    /// Measures the workload's start, until every stream has had a token.
    pub async fn measure_opening(&mut self, workload: &Workload) -> Result<Opening> {
        let earlier_calls = self.calls.len();
        let before = self.instance.processes.cpu()?;
        let load = self.start_load(workload).await?;
        let cpu = self.instance.processes.cpu()?.since(&before)?;
        self.stop_load(load).await?;
        self.check_counts().await?;
        let calls = &self.calls[earlier_calls..];
        let waits: Vec<_> = calls.iter().map(|call| call.head_wait.as_secs_f64() * 1e3).collect();
        Ok(Opening {
            cpu_micros_per_stream: cpu.as_secs_f64() * 1e6 / f64::from(workload.clients),
            median_first_byte_millis: quantile(&waits, 0.5),
        })
    }

    /// An error unless tokentap has counted exactly the requests and tokens that were sent.
    pub async fn check_counts(&self) -> Result<()> {
        if self.proxy.kind != ProxyKind::Tokentap {
            return Ok(());
        }
        let metrics = self.final_metrics().await?;
        let total = |tokens: fn(&Call) -> u64| self.calls.iter().map(tokens).sum();
        metrics.expect("input_tokens_total", &[], total(|call| call.input_tokens))?;
        metrics.expect("output_tokens_total", &[], total(|call| call.output_tokens))
    }

    /// The metrics once they show every request as completed and judged.
    pub async fn final_metrics(&self) -> Result<Metrics> {
        let requests = self.calls.len() as u64;
        wait_until("every request has an outcome and a verdict", async || {
            let metrics = Metrics::scrape(self.instance.endpoints.admin).await?;
            let counted = |name| metrics.sum(name, &[]) >= requests as f64;
            Ok(counted("requests_total") && counted("slo_verdicts_total"))
        })
        .await?;
        sleep(PUBLISH_DELAY).await;
        let metrics = Metrics::scrape(self.instance.endpoints.admin).await?;
        metrics.expect("requests_total", &[("outcome", "completed")], requests)?;
        Ok(metrics)
    }
}

/// An opening holds what it cost to open a workload's streams.
pub struct Opening {
    pub cpu_micros_per_stream: f64,
    pub median_first_byte_millis: f64,
}

/// A measurement holds what happened while a load was observed.
pub struct Measurement {
    cpu: Duration,
    length: Duration,
    requests: usize,
    delays: Vec<f64>,
}

impl Measurement {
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

const CLIENTS_PER_CONNECTOR: usize = 10;
const WARM_UP: Duration = Duration::from_millis(500);
/// A scrape is not atomic: it may show a request's verdict before its tokens.
const PUBLISH_DELAY: Duration = Duration::from_millis(50);
