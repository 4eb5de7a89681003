mod mistakes;

use std::collections::BTreeSet;
use std::fs;
use std::time::Duration;

use toml::de::{DeTable, DeValue, Deserializer};

use super::*;
use crate::meter::slo::{Objectives, Preset};

const UPSTREAM: &str = "[[upstream]]\nname = \"a\"\nurl = \"http://127.0.0.1:1\"\n";

impl Config {
    /// Reads a file that consists of `top`, one upstream named `a`, and `tables`.
    pub fn of(top: &str, tables: &str) -> Self {
        read(&format!("{top}\n{UPSTREAM}{tables}"), &Flags::default()).unwrap()
    }
}

fn read(text: &str, flags: &Flags) -> Result<Config, String> {
    load(text.as_bytes(), flags)
}

fn load(bytes: &[u8], flags: &Flags) -> Result<Config, String> {
    Ok(Config::read(&Source::new(Path::new("dir/t.toml"), bytes)?, flags)?)
}

fn objectives(config: &Config, class: &str) -> Objectives {
    config.classes.iter().find(|it| &*it.name == class).unwrap().objectives
}

fn ms(milliseconds: u64) -> Option<Duration> {
    Some(Duration::from_millis(milliseconds))
}

fn project_file(path: &str) -> String {
    fs::read_to_string(Path::new(env!("CARGO_MANIFEST_DIR")).join(path)).unwrap()
}

#[test]
fn a_replicas_limits_come_from_its_keys_and_a_flag_wins() {
    let replica = ReplicaFlags { slots: Some(8), kv_tokens: None };
    let flags = Flags { replica, ..Flags::default() };
    let config = read(&format!("{UPSTREAM}slots = 4\nkv_tokens = 9000"), &flags).unwrap();
    let limits = config.upstreams[0].limits;
    assert_eq!((limits.slots, limits.kv_tokens), (Some(8), Some(9000)));
    for (keys, problem) in [("host = \"x\"", "on each upstream"), ("slots = 0", "from 1 to")] {
        let error = read(&format!("{UPSTREAM}{keys}"), &flags).unwrap_err();
        assert!(error.contains(problem), "{error}");
    }
}

#[test]
fn one_flag_is_a_whole_configuration() {
    let flags = Flags { upstream: Some("http://127.0.0.1:8000".into()), ..Flags::default() };
    let config = Config::load(&flags).unwrap();
    assert_eq!(
        [config.listen, config.admin_listen].map(|at| at.to_string()),
        ["127.0.0.1:8400", "127.0.0.1:8401"]
    );
    let [upstream] = &config.upstreams[..] else { panic!() };
    assert_eq!(
        (&*upstream.name, upstream.connect_timeout, upstream.head_timeout),
        ("default", ms(5000), None)
    );
    assert_eq!(objectives(&config, "default"), Preset::MlperfServer.objectives());
    assert_eq!(
        config.windows.iter().map(|window| &*window.label).collect::<Vec<_>>(),
        ["10s", "1m", "5m"]
    );
    assert_eq!(
        (config.threads, config.labels.max_models, config.labels.max_header_sets),
        (1, 20, 500)
    );
    assert_eq!(
        config.limits,
        Limits { max_connections: 20_000, head_size: 32_768, client_timeout: ms(120_000) }
    );
    assert_eq!((config.shutdown.delay, Some(config.shutdown.drain)), (Duration::ZERO, ms(25_000)));
    assert!(config.warnings.is_empty() && config.request_log.is_none() && config.tls.is_none());
}

#[test]
fn a_class_cannot_match_what_a_hashed_label_never_shows() {
    let label = "key = { header = 'authorization', hash = true, names = { 3f1c0a9b7e21 = 'a' } }";
    for (value, is_valid) in [
        ("a", true),
        ("0123456789ab", true),
        ("3f*", true),
        ("3f1c0a9b7e21", false),
        ("sk-SECRET", false),
    ] {
        let class = format!("[[slo]]\nname = 's'\nttft = '1s'\nmatch.label.key = '{value}'");
        let text = format!("{UPSTREAM}{class}\n[labels.headers]\n{label}");
        let error = read(&text, &Flags::default()).err();
        assert_eq!(error.is_none(), is_valid, "{value}");
        assert!(!error.unwrap_or_default().contains("SECRET"));
    }
}

#[test]
fn a_label_whose_name_tells_of_a_credential_is_hashed_unasked() {
    let is_hashed = |name: &str| {
        let config = Config::of("", &format!("[labels.headers]\na = '{name}'"));
        config.labels.custom[0].form != LabelForm::Plain
    };
    for name in [
        "X-Forwarded-Authorization",
        "Ocp-Apim-Subscription-Key",
        "x-functions-key",
        "helicone-auth",
        "x-authentication",
        "x-goog-iap-jwt-assertion",
        "x-amzn-oidc-data",
        "x-amz-security-token",
        "cf-access-client-secret",
        "x_api_key_v2",
        "x-token-v2",
        "x-access-token-value",
        "x-auth-header",
        "previous_response_id",
        "sec-websocket-protocol",
    ] {
        assert!(is_hashed(name), "{name}");
    }
    for name in [
        "x-tenant-id",
        "x-auth-request-user",
        "x-api-key-alias",
        "x-routing-key",
        "x-author",
        "x-jwt-claim-org",
        "x-token-budget",
    ] {
        assert!(!is_hashed(name), "{name}");
    }
}

#[test]
fn the_default_instance_has_the_port_that_the_tap_started_on() {
    let on = |port| Config::of(&format!("listen = '127.0.0.1:{port}'"), "");
    let host = on(8400).instance;
    assert_eq!(*on(9000).instance, format!("{host}:9000"));
    let mut reloaded = on(9000);
    reloaded.keep_startup_settings(&on(8400));
    assert_eq!(reloaded.instance, host);
}

#[test]
fn an_upstream_can_be_named_after_the_workload_of_its_pod() {
    let name = |instance: &str| {
        let upstream = UPSTREAM.replace("\"a\"", "'{workload}'");
        let config = read(&format!("instance = '{instance}'\n{upstream}"), &Flags::default());
        config.unwrap().upstreams[0].name.to_string()
    };
    for (instance, workload) in [
        ("llama-8b-7d9f86c5b4-x2kqz", "llama-8b"),
        ("llama-8b-55cdf8b6-24567:9000", "llama-8b"),
        ("llama-8b-x2kqz", "llama-8b"),
        ("qwen-3-12", "qwen-3"),
        ("my-laptop", "my-laptop"),
        ("é", "é"),
    ] {
        assert_eq!(name(instance), workload);
    }
    // Kubernetes keeps 58 characters in front of the random ones.
    for length in 40..70 {
        let workload = "a".repeat(length);
        assert_eq!(
            name(&format!("{:.58}x2kqz", format!("{workload}-7d9f86c5b4-"))),
            format!("{workload:.58}")
        );
    }
}

#[test]
fn the_images_addresses_rank_below_the_files() {
    let [default_listen, default_admin_listen] = [1, 2].map(|port| Some(([0; 4], port).into()));
    let defaults = DefaultAddresses { default_listen, default_admin_listen };
    let text = format!("admin_listen = '127.0.0.1:3'\n{}", UPSTREAM.replace(":1", ":9"));
    let config = read(&text, &Flags { defaults, ..Flags::default() }).unwrap();
    let addresses = [config.listen, config.admin_listen].map(|at| at.to_string());
    assert_eq!(addresses, ["0.0.0.0:1", "127.0.0.1:3"]);
}

#[test]
fn only_a_local_upstream_is_asked_unless_a_key_or_the_flag_says_otherwise() {
    for (url, keys, flag, expected) in [
        ("http://127.1.2.3", "", None, true),
        ("http://LOCALHOST:8000", "", None, true),
        ("http://[::1]:8000", "", None, true),
        ("http://0.0.0.0:8000", "", None, true),
        ("unix:/run/llm.sock", "", None, true),
        ("http://10.0.0.1", "", None, false),
        ("http://localhost.example", "", None, false),
        ("https://localhost", "proxy = 'http://proxy:3128'", None, false),
        ("http://llm.example", "discover = true", None, true),
        ("http://127.0.0.1", "discover = false", None, false),
        ("http://127.0.0.1", "discover = true", Some(false), false),
    ] {
        let text = format!("[[upstream]]\nname = 'a'\nurl = '{url}'\n{keys}");
        let config = read(&text, &Flags { discover: flag, ..Flags::default() }).unwrap();
        assert_eq!(config.upstreams[0].discover, expected, "{url} {keys}");
    }
    let flags = Flags { upstream: Some("http://llm.example".into()), ..Flags::default() };
    assert!(!read(UPSTREAM, &flags).unwrap().upstreams[0].discover);
}

#[test]
fn an_entry_is_shadowed_only_by_one_that_takes_all_of_it() {
    for (earlier, later, is_shadowed) in [
        ("", "model = 'a'", true),
        ("model = 'a*'", "model = ['ab', 'ac*']", true),
        ("model = 'a?'", "model = 'a?'", true),
        ("header.x = '*'", "header.X = 'a', stream = true", true),
        ("min_body_size = '1kB'", "min_body_size = '2kB'", true),
        ("model = 'a*'", "model = ['ab', 'b']", false),
        ("model = 'a?'", "model = 'a*'", false),
        ("model = '*'", "stream = true", false),
        ("operation = 'chat'", "operation = ['chat', 'image']", false),
        ("stream = true", "stream = false", false),
    ] {
        let class =
            |name, it| format!("[[slo]]\nname = '{name}'\nttft = '1s'\nmatch = {{ {it} }}\n");
        let config = Config::of("", &(class("a", earlier) + &class("b", later)));
        assert_eq!(config.warnings.len(), usize::from(is_shadowed), "{earlier}; {later}");
    }
}

#[test]
fn an_upstream_is_an_origin() {
    for (url, expected) in [
        ("http://host", Ok(("http://host", "host", 80))),
        ("HTTPS://host/", Ok(("https://host", "host", 443))),
        ("http://[::1]:8000/v1/", Ok(("http://[::1]:8000", "::1", 8000))),
        ("unix:///run/a.sock", Ok(("unix:/run/a.sock", "localhost", 80))),
        ("unix:a.sock", Err("write the socket's whole path, such as unix:/run/vllm.sock")),
        ("host:8000", Err("the URL has no scheme; write http://host:8000")),
        ("ftp://host", Err("the scheme must be http or https: http://host")),
        (
            "http://host/api",
            Err("paths pass unchanged, so write http://host and give /api to the clients"),
        ),
        ("http://host:99999", Err("this is no URL; write one such as http://127.0.0.1:8000")),
        (
            "http://me:secret@host",
            Err("write the URL without a user, password or query; clients send their own"),
        ),
    ] {
        let origin = url
            .parse::<Origin>()
            .map(|origin| (origin.to_string(), origin.host().to_owned(), origin.port()));
        assert_eq!(
            origin,
            expected.map(|(url, host, port)| (url.into(), host.into(), port)).map_err(String::from)
        );
    }
    let flagged = |url: &str| read("", &Flags { upstream: Some(url.into()), ..Flags::default() });
    assert!(flagged(&format!("unix:/{}", "a".repeat(107))).unwrap_err().contains("107 bytes"));
    assert!(flagged("http://localhost:8400").unwrap_err().contains("the tap's own address"));
}

#[test]
fn a_class_builds_on_its_preset_and_a_tpot_brings_a_max_gap() {
    let none = Objectives::default();
    let interactive = Objectives { ttft: ms(500), tpot: ms(30), max_gap: ms(10_000), ..none };
    for (lines, expected) in [
        ("", none),
        ("preset = \"mlperf-interactive\"", interactive),
        (
            "preset = \"mlperf-interactive\"\nttft = \"1m 30s\"",
            Objectives { ttft: ms(90_000), ..interactive },
        ),
        ("preset = \"mlperf-interactive\"\ntpot = \"off\"", Objectives { ttft: ms(500), ..none }),
        ("tpot = \"0.05s\"", Objectives { tpot: ms(50), max_gap: ms(10_000), ..none }),
        ("tpot = \"50ms\"\nmax_gap = \"off\"", Objectives { tpot: ms(50), ..none }),
        (
            "e2e = \"2s\"\nttft_per_1k_input_tokens = \"9ms\"",
            Objectives { e2e: ms(2000), ttft_per_1k_input_tokens: ms(9), ..none },
        ),
    ] {
        for name in ["default", "s"] {
            let config = Config::of("", &format!("[[slo]]\nname = \"{name}\"\n{lines}"));
            assert_eq!(objectives(&config, name), expected, "{lines}");
        }
    }
}

#[test]
fn flags_win_over_the_file() {
    let file = format!(
        "listen = \"127.0.0.1:1000\"\nrequest_log = \"log\"\ninstance = \"i\"\nthreads = 3\n{UPSTREAM}http2 = true\n\
         [[slo]]\nname = \"default\"\nttft = \"1s\"\ne2e = \"9s\"\ntarget = 0.9\n\
         [[tokenizer]]\nmodel = \"*\"\nsource = \"all\"\nprefer = \"tokenizer\"\n\
         [[tokenizer]]\nmodel = \"m\"\nsource = \"one\"\n"
    );
    let config = read(&file, &Flags::default()).unwrap();
    assert_eq!((config.listen.port(), config.threads, &*config.instance), (1000, 3, "i"));
    assert_eq!(config.request_log.unwrap().value, LogTarget::File("dir/log".into()));

    let mut flags = Flags {
        upstream: Some("http://other".into()),
        listen: Some(([127, 0, 0, 1], 2000).into()),
        tokenizer: Some("flag".into()),
        request_log: Some(LogTarget::Stdout),
        threads: Some(2),
        instance: "j".parse().ok(),
        slo: SloFlags { slo_tpot: "7ms".parse().ok(), ..SloFlags::default() },
        ..Flags::default()
    };
    let config = read(&file, &flags).unwrap();
    assert_eq!((config.listen.port(), config.threads, &*config.instance), (2000, 2, "j"));
    let [upstream] = &config.upstreams[..] else { panic!() };
    assert_eq!(
        (&*upstream.name, upstream.origin.value.host(), upstream.http2),
        ("a", "other", true)
    );
    let tokenizers: Vec<_> =
        config.tokenizers.iter().map(|entry| (&*entry.source.value, entry.is_preferred)).collect();
    assert_eq!(tokenizers, [("one", false), ("flag", true)]);
    let expected = Objectives {
        ttft: ms(1000),
        tpot: ms(7),
        max_gap: ms(10_000),
        e2e: ms(9000),
        ..Objectives::default()
    };
    assert_eq!(objectives(&config, "default"), expected);
    assert_eq!(config.request_log.unwrap().value, LogTarget::Stdout);

    flags.slo = SloFlags { slo_preset: Some(Preset::Offline), ..SloFlags::default() };
    let default = read(&file, &flags)
        .unwrap()
        .classes
        .iter()
        .find(|it| &*it.name == "default")
        .unwrap()
        .clone();
    assert_eq!((default.objectives, default.target), (Objectives::default(), 0.9));
}

#[test]
fn a_reload_keeps_what_is_fixed_and_names_it() {
    let running = Config::of("", "[labels]\nheaders = { tenant = \"x-a\" }");
    let mut new = Config::of("", "[labels]\nheaders = { tenant = \"x-b\" }\nmax_models = 5");
    assert!(new.keep_startup_settings(&running).is_empty());
    assert_eq!(new.labels.custom[0].source, LabelSource::Header("x-b".parse().unwrap()));
    assert_eq!(new.labels.max_models, 5);

    let top =
        "listen = \"127.0.0.1:2\"\nadmin_listen = \"127.0.0.1:3\"\nthreads = 2\nwindows = [\"1h\"]";
    let mut new = Config::of(
        top,
        "listen = \"127.0.0.1:4\"\n[buckets]\ntokens = [1]\n[metrics]\nnative_histograms = true",
    );
    let keys = [
        "listen",
        "admin_listen",
        "upstream.listen",
        "threads",
        "windows",
        "buckets",
        "metrics.native_histograms",
        "labels.headers",
    ];
    assert_eq!(new.keep_startup_settings(&running), keys);
    assert!(new.keep_startup_settings(&running).is_empty());
    assert_eq!((new.upstreams[0].listen, new.labels.custom.len()), (None, 1));
}

#[test]
fn a_reload_may_move_a_label_to_a_field_but_not_add_one() {
    let running = Config::of("", "[labels]\nheaders = { tenant = \"x-a\" }");
    let mut new = Config::of("", "[labels]\nfields = { tenant = \"a.b\", user = \"user\" }");
    assert_eq!(new.keep_startup_settings(&running), ["labels.fields"]);
    let [label] = &new.labels.custom[..] else { panic!() };
    assert_eq!(label.source, LabelSource::Field(vec!["a".into(), "b".into()]));
}

#[test]
fn a_report_takes_classes_that_name_labels_and_upstreams_which_its_file_lacks() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let class = "[[slo]]\nname = 's'\nttft = '1s'\n\
                 match = { label.user = ['a'], upstream = ['b'], stream = true, min_body_size = '1kB' }";
    fs::write(&file, class).unwrap();
    let config = ReportConfig::load(Some(file.path()), &SloFlags::default()).unwrap();
    let [class] = &config.defined[..] else { panic!("{:?}", config.defined) };
    assert_eq!((&*class.name, class.objectives.ttft), ("s", ms(1000)));
}

#[test]
fn an_upstream_does_not_leave_its_own_port_for_the_main_one() {
    let started = Config::of("", "listen = \"127.0.0.1:4\"");
    let mut new = Config::of("", "");
    assert_eq!(new.keep_startup_settings(&started), ["upstream.listen"]);
    assert_eq!(new.upstreams[0].listen, started.upstreams[0].listen);
}

#[test]
fn the_examples_load_the_same_however_they_are_saved() {
    for example in ["config/minimal.toml", "config/classes.toml", "config/full.toml"] {
        let text = project_file(example);
        // Blank lines change the line numbers, so those are left out of the comparison.
        let meaning = |bytes: &[u8]| {
            let shown = format!("{:?}", load(bytes, &Flags::default()).unwrap());
            let parts =
                shown.split("t.toml:").map(|part| part.trim_start_matches(char::is_numeric));
            parts.collect::<String>()
        };
        let utf16 =
            |text: &str, unit: fn(u16) -> [u8; 2]| text.encode_utf16().flat_map(unit).collect();
        let saved: [Vec<u8>; 7] = [
            format!("\u{feff}\u{feff}{text}").into(),
            format!("\u{feff}{text}").into(),
            text.replace('\n', "\r\n").into(),
            text.replace('\n', "\n \t\n").into(),
            text.trim_end().into(),
            utf16(&format!("\u{feff}{text}").replace('\n', "\r\n"), u16::to_le_bytes),
            utf16(&format!("\u{feff}{text}"), u16::to_be_bytes),
        ];
        for (index, bytes) in saved.iter().enumerate() {
            assert_eq!(meaning(bytes), meaning(text.as_bytes()), "{example}, variant {index}");
        }
        assert_eq!(read(&text, &Flags::default()).unwrap().warnings, [""; 0]);
    }
}

#[test]
fn the_reference_has_every_key_and_no_other() {
    let mut table = None;
    let mut documented = BTreeSet::new();
    for line in project_file("docs/configuration.md").lines() {
        if let Some(heading) = line.strip_prefix("## ") {
            let named = heading
                .strip_prefix("`[")
                .map(|name| format!("{}.", name.trim_matches(['[', ']', '`'])));
            table = named.or((heading == "Top level").then(String::new));
        } else if line.starts_with("### ") {
            table = None;
        } else if let (Some(table), Some(row)) = (&table, line.strip_prefix("| `")) {
            documented.insert(format!("{table}{}", row.split('`').next().unwrap()));
        }
    }
    assert_eq!(documented, keys_of_full_example().1);
}

#[test]
fn the_full_example_sets_every_key() {
    let (set, taken) = keys_of_full_example();
    assert_eq!(taken.difference(&set).collect::<Vec<_>>(), [""; 0]);
}

/// The dotted names of the keys that the full example sets, and of those that its tables take.
/// A `*` stands for a label's name. A table with keys of its own is left out.
fn keys_of_full_example() -> (BTreeSet<String>, BTreeSet<String>) {
    fn collect(path: &[&str], value: &DeValue<'_>, set: &mut BTreeSet<Vec<String>>) {
        set.insert(path.iter().map(ToString::to_string).collect());
        for item in value.as_array().into_iter().flat_map(|items| items.iter()) {
            collect(path, item.get_ref(), set);
        }
        for (key, value) in value.as_table().into_iter().flatten() {
            let key = if matches!(path, ["labels", _]) { "*" } else { key.get_ref() };
            collect(&[path, &[key]].concat(), value.get_ref(), set);
        }
    }
    let text = project_file("config/full.toml");
    let mut set = BTreeSet::new();
    collect(&[], &DeValue::Table(DeTable::parse(&text).unwrap().into_inner()), &mut set);

    // serde lists a table's keys when it meets an unknown one.
    let (mut taken, mut tables) = (BTreeSet::new(), BTreeSet::new());
    for path in &set {
        let text = path.iter().rev().fold("unknown = 0".to_owned(), |inner, key| match &**key {
            "upstream" | "route" | "slo" | "tokenizer" => format!("{key} = [{{ {inner} }}]"),
            _ => format!("{key:?} = {{ {inner} }}"),
        });
        let error = File::deserialize(Deserializer::parse(&text).unwrap()).err();
        let message = error.as_ref().map_or("", |error| error.message());
        if let Some(keys) = message.strip_prefix("unknown field `unknown`") {
            let prefix: String = path.iter().map(|key| format!("{key}.")).collect();
            taken.extend(keys.split('`').skip(1).step_by(2).map(|key| format!("{prefix}{key}")));
            tables.insert(path.join("."));
        }
    }
    // Both kinds of label share one struct, and each refuses the other's keys itself.
    tables.extend(
        ["headers.*.field", "fields.*.header", "fields.*.claim"].map(|it| format!("labels.{it}")),
    );
    (set.iter().map(|path| path.join(".")).collect(), &taken - &tables)
}
