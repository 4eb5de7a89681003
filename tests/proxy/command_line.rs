//! Flags, variables, `check`, and one line for each mistake.

use crate::support::*;

#[tokio::test]
async fn a_mistake_gets_one_line_with_its_fix_and_exit_2() {
    let taken = Upstream::new();
    let (url, address) = (taken.url(), taken.address.to_string());
    let (with_path, with_password) = (format!("{url}/api"), format!("http://me:SECRET@{address}"));
    let elsewhere = Upstream::new();
    let other = elsewhere.url();
    for (args, words) in [
        (&[][..], "--upstream"),
        (&["--upstrem", &url], "--upstream"),
        (&["--upstream", &address], &format!("write {url}")),
        (&["--upstream", &with_path], "give /api to the clients"),
        (&["--upstream", &with_password], "without a user"),
        (&["--upstream", &url, "--slo-ttft", "500"], "500ms"),
        (&["--upstream", &url, "--slo-preset", "fast"], "mlperf-interactive"),
        (&["--upstream", &url, "--listen", &address], "own address"),
        (&["--upstream", &other, "--listen", &address], "another port with --listen"),
        (&["--upstream", &other, "--admin-listen", &address], "another port with --admin-listen"),
        (&["--upstream", &url, "--request-log", "no/folder"], "no/folder"),
        (&["--config", "missing.toml"], "missing.toml"),
    ] {
        let mut setup = Setup::of(binary());
        setup.command.args(args);
        let line = setup.refusal().await;
        assert!(line.contains(words) && !line.contains("SECRET"), "{args:?}: {line}");
    }
}

#[tokio::test]
async fn an_sdks_base_url_does_not_double_v1() {
    let upstream = Upstream::new();
    let tap = Setup::of(binary()).args(["--upstream", &format!("{}/v1/", upstream.url())]).start();
    let _client = tap.send(GET).await;
    assert_eq!(upstream.request().await.1.first_line(), "GET /v1/models HTTP/1.1");
}

#[tokio::test]
async fn a_flag_wins_over_a_variable_and_that_over_the_file_unless_it_is_empty() {
    let down = Down::new();
    let class = "[[slo]]\nname = 'default'\nttft = '1s'\ntpot = '1s'\ntarget = 0.5";
    let mut setup = Setup::new(format!("{down}{class}")).args(["--slo-ttft", "3s"]);
    setup
        .command
        .env_remove("TOKENTAP_SLO_PRESET")
        .env("TOKENTAP_UPSTREAM", Upstream::healthy().url());
    setup.command.envs([
        ("TOKENTAP_SLO_TTFT", "2s"),
        ("TOKENTAP_SLO_TPOT", "2s"),
        ("TOKENTAP_SLO_TARGET", ""),
    ]);
    let tap = setup.start();
    assert_eq!(tap.ask(chat()).await.status(), 200);
    let scrape = tap.scrape().await;
    let values = [
        "slo_objective_seconds objective=ttft",
        "slo_objective_seconds objective=tpot",
        "slo_target_ratio",
    ];
    assert_eq!(values.map(|selector| scrape.sum(selector)), [3.0, 2.0, 0.5]);
}

#[tokio::test]
async fn check_binds_and_writes_nothing() {
    let (upstream, taken) = (Upstream::new(), Upstream::new());
    let mut setup =
        Setup::of(binary()).file("a.toml", &upstream).args(["check", "--config", "a.toml"]);
    let output = setup.command.env("TOKENTAP_LISTEN", taken.address.to_string()).output().unwrap();
    assert!(output.status.success() && output.stderr.is_empty());
    assert!(String::from_utf8(output.stdout).unwrap().contains(" series"));
    assert!(!setup.folder.path().join("requests.jsonl").exists());
    for log in ["no/such/log", "."] {
        let noted = setup.command.env("TOKENTAP_REQUEST_LOG", log).output().unwrap().stderr;
        assert!(String::from_utf8(noted).unwrap().contains(&format!("{log} cannot be written")));
    }

    let wrong = setup.file("a.toml", format!("{upstream}head_timeout = 5")).refusal().await;
    assert!(wrong.contains("a.toml:5") && wrong.contains("head_timeout"), "{wrong}");
}

#[tokio::test]
async fn check_a_start_and_a_reload_warn_with_file_and_line() {
    let config = |ttft| format!("{}[[slo]]\nname = 's'\nttft = '{ttft}'", Upstream::new());
    let mut check = Setup::of(binary()).file("tokentap.toml", config("500m"));
    let output = check.command.args(["check", "--config", "tokentap.toml"]).output().unwrap();
    let warning = "tokentap.toml:7: slo.ttft: \"500m\" is in minutes";
    assert!(output.status.success() && output.stdout.starts_with(b"The configuration is valid"));
    assert!(output.stderr.starts_with(format!("warning: {warning}").as_bytes()), "{output:?}");

    let tap = Tap::start(config("500m"));
    assert!(tap.says(warning).await.contains("WARN"));
    tap.write("tokentap.toml", config("600m"));
    tap.says(&warning.replace("500", "600")).await;
}

/// The level and the message of a diagnostic in JSON.
fn diagnostic(line: &str) -> String {
    let object: Value = line.parse().unwrap_or_else(|_| panic!("no JSON: {line}"));
    let [time, level, message] =
        ["time", "level", "message"].map(|key| object[key].as_str().unwrap());
    time.parse::<jiff::Timestamp>().unwrap();
    format!("{level} {message}")
}

#[tokio::test]
async fn with_log_format_json_every_diagnostic_is_an_object() {
    let config = format!("{}[[slo]]\nname = 's'", Down::new());
    let mut tap = Setup::new(&config).args(["--log-format", "json"]).start();
    tap.write("tokentap.toml", "wrong");
    tap.says("stays as it was").await;
    tap.stop().await;
    let lines: Vec<_> = tap.said().lines().map(diagnostic).collect();
    for start in ["warn tokentap.toml:6: slo.name: \"s\"", "info admin on", "error the config"] {
        assert!(lines.iter().any(|line| line.starts_with(start)), "{start}: {lines:?}");
    }

    let mut check = Setup::of(binary()).file("a.toml", config).args(["check", "--config=a.toml"]);
    let output = check.command.env("TOKENTAP_LOG_FORMAT", "json").output().unwrap();
    assert!(diagnostic(str::from_utf8(&output.stderr).unwrap()).starts_with("warn a.toml:6"));

    for (args, variable, start) in [
        (&["--log-format", "json"][..], "text", "error there is no upstream"),
        (&["check", "--config", "a\u{1b}\""], "json", "error cannot read a\\u{1b}\""),
        (&["--threads", "0", "--log-format", "json"], "", "error invalid value"),
        (&["--wrong", "--log-format=json"], "text", "error unexpected argument"),
        (&["--wrong"], "json", "error unexpected argument"),
    ] {
        let mut setup = Setup::of(binary());
        setup.command.args(args).env("TOKENTAP_LOG_FORMAT", variable);
        let line = diagnostic(&setup.refusal().await);
        assert!(line.starts_with(start), "{line}");
    }
}

#[test]
fn help_version_and_completions_go_to_standard_output_even_if_that_is_closed() {
    for (args, words) in [
        (&["--help"][..], "TOKENTAP_UPSTREAM"),
        (&["--version"], env!("CARGO_PKG_VERSION")),
        (&["completions", "bash"], "--slo-preset"),
        (&["completions", "zsh"], "--slo-preset"),
        (&["completions", "fish"], "slo-preset"),
    ] {
        let output = binary().args(args).env("TOKENTAP_UPSTREAM", "SECRET").output().unwrap();
        let text = String::from_utf8(output.stdout).unwrap();
        assert!(
            output.status.success() && text.contains(words) && !text.contains("SECRET"),
            "{args:?}"
        );
        assert!(binary().args(args).stdout(std::io::pipe().unwrap().1).status().unwrap().success());
    }
}
