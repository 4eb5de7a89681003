//! What the tap says of a file that is wrong, or hardly meant.

use super::*;

#[test]
fn an_error_has_the_line_the_key_and_the_fix() {
    let class = |line: &str| format!("[[slo]]\nname = \"s\"\n{line}");
    let field = |value: &str| format!("[labels.fields]\na = {value}");
    for (tail, expected) in [
        (class("ttfb = \"1s\""), "6: slo.ttfb: unknown key; did you mean `ttft`?"),
        (
            class("ttft = 500"),
            "6: slo.ttft: a duration needs a unit: \"500ms\" or \"500s\", or \"off\"",
        ),
        (
            class("tpot = \"0s\""),
            "6: slo.tpot: write a duration that is more than zero, or \"off\"",
        ),
        (class("e2e = \"-1s\""), "6: slo.e2e: this is no duration"),
        (class("e2e = \"99999h\""), "6: slo.e2e: this is more than a year"),
        (class("ttft = 2s"), "6: ttft: invalid TOML"),
        (class("target = 99"), "6: slo.target: 99 is not between 0 and 1; write 99% as 0.99"),
        (class("target = nan"), "6: slo.target: NaN is not between 0 and 1"),
        (class("target = \"0.9\""), "6: slo.target: write a number, without quotes"),
        (
            class("preset = \"mlperf_server\""),
            "6: slo.preset: \"mlperf_server\" is unknown; did you mean \"mlperf-server\"?",
        ),
        (
            class("match = { modle = \"m\" }"),
            "6: slo.match.modle: unknown key; did you mean `model`?",
        ),
        (
            class("match = { upstream = \"far\" }"),
            "6: slo.match.upstream: this is unknown; write one of a",
        ),
        (
            class("match = { operation = \"embeddings\" }"),
            "6: slo.match.operation: \"embeddings\" is unknown; did you",
        ),
        (class("match.model = []"), "6: slo.match.model: write a list of 1 to 1000 items"),
        (class("match.upstream = [\"a\", \"far\"]"), "6: slo.match.upstream: this is unknown"),
        (class("match.stream = \"true\""), "6: slo.match.stream: write true or false"),
        (
            class("match.min_body_size = 32768"),
            "6: slo.match.min_body_size: write a whole number with its unit",
        ),
        (class("match.label.user = \"a\""), "6: slo.match.label.user: no label has this name"),
        (
            class("match.label.usr = \"a\"\n[labels.fields]\nuser = \"user\""),
            "6: slo.match.label.usr: \"usr\" is unknown; did you mean \"user\"?",
        ),
        (field("\"prompt\""), "5: labels.fields.a: `prompt` holds the prompt"),
        (field("\"messages[0].content\""), "5: labels.fields.a: `messages` holds the prompt"),
        (field("{ field = \"system.text\", hash = true }"), "5: labels.fields.a.field: `system`"),
        (field("\"request.prompt\""), "5: labels.fields.a: `prompt` holds the prompt"),
        (field("\"$.user\""), "5: labels.fields.a: write the keys of nested objects"),
        (field("\"tags[0]\""), "5: labels.fields.a: write the keys of nested objects"),
        (field("\"metadata.\""), "5: labels.fields.a: write the keys of nested objects"),
        (
            field("\"user\"\n[labels.headers]\na = \"x-a\""),
            "5: labels.fields.a: a label in `headers` has this name too",
        ),
        (field("{ header = 'x' }"), "5: labels.fields.a: give it a `field`"),
        (field("{ field = 'x', claim = 'y' }"), "5: labels.fields.a: give it a `field`"),
        ("[labels.headers]\na.hash = true".into(), "5: labels.headers.a: give it a `header`"),
        (class("threads = 2"), "6: slo.threads: unknown key in this table, which takes name,"),
        (class("match.model = 'a, b'"), "6: slo.match.model: write several patterns as a list"),
        (class("match.model = ['a', 'b ']"), "6: slo.match.model: the text begins or ends"),
        (class("match.header.x = 'a\u{200b}'"), "6: slo.match.header.x: the text has a no-break"),
        ("path_prefix = '/v1/*'".into(), "4: upstream.path_prefix: a prefix is no pattern"),
        ("info.pod = '${POD}'".into(), "4: upstream.info.pod: variables are not expanded"),
        ("[[limits]]".into(), "4: limits: write a"),
        (class(&class("")), "7: slo.name: \"s\" is taken"),
        ("[[slo]]\nttft = \"1s\"".into(), "4: slo.name: it is missing; add `name`"),
        (
            "[[slo]]\nname = \"default\"\nmatch = {}".into(),
            "6: slo.match: the default class takes what matches no other",
        ),
        ("[slo]\nname = \"s\"".into(), "4: slo: write a table in double brackets: [[slo]]"),
        (UPSTREAM.into(), "5: upstream.name: \"a\" is taken"),
        ("http2 = \"yes\"".into(), "4: upstream.http2: write true or false"),
        (
            "ca_file = \"ca.pem\"".into(),
            "4: upstream.ca_file: it needs a url that starts with https://",
        ),
        ("path_prefix = \"v1\"".into(), "4: upstream.path_prefix: a path starts with a slash"),
        (
            "accelerators = 0".into(),
            "4: upstream.accelerators: write a number that is more than zero",
        ),
        (
            "info = { gpu-type = \"x\" }".into(),
            "4: upstream.info.gpu-type: a label's name starts with a letter",
        ),
        ("listen = \"127.0.0.1:8401\"".into(), "4: upstream.listen: this is the admin port"),
        ("listen = \"8400\"".into(), "4: upstream.listen: this is no address; write IP:PORT"),
        (
            "[labels]\nheaders = { outcome = \"x-a\" }".into(),
            "5: labels.headers.outcome: the label `outcome` already has a meaning",
        ),
        (
            "[labels]\nheaders = { key = \"Authorization\" }".into(),
            "5: labels.headers.key: authorization holds a credential",
        ),
        (
            "[labels]\nmax_models = -1".into(),
            "5: labels.max_models: write a whole number from 0 to 100000",
        ),
        ("[buckets]\nttft = []".into(), "5: buckets.ttft: write a list of 1 to 100 items"),
        (
            "[limits]\nhead_size = 32768".into(),
            "5: limits.head_size: write a whole number with its unit",
        ),
        ("[tls]\ncert = \"c.pem\"".into(), "4: tls.key: it is missing"),
        (
            "[[tokenizer]]\nsource = \"t\"\nprefer = \"x\"".into(),
            "6: tokenizer.prefer: this is unknown; write one of usage, tokenizer",
        ),
    ] {
        let error = read(&format!("{UPSTREAM}{tail}"), &Flags::default()).unwrap_err();
        assert!(
            error.starts_with(&format!("dir/t.toml:{expected}")) && !error.contains('\n'),
            "{error}"
        );
    }
    for (top, expected) in [
        ("windows = [\"1m\", \"1m\"]", ":1: windows: \"1m\" is there twice"),
        ("windows = [\"10ms\"]", ":1: windows: a window lasts at least \"1s\""),
        (
            "admin_listen = \"127.0.0.1:8400\"",
            ":1: admin_listen: 127.0.0.1:8400 is also the address for traffic",
        ),
        (r#"request_log = "logs\new""#, ":1: request_log: the text has a control character"),
        ("", ": there is no upstream; give --upstream"),
    ] {
        let upstream = if top.is_empty() { "" } else { UPSTREAM };
        let error = read(&format!("{top}\n{upstream}"), &Flags::default()).unwrap_err();
        assert!(error.starts_with(&format!("dir/t.toml{expected}")), "{error}");
    }
}

#[test]
fn a_warning_has_the_line_the_key_and_the_fix() {
    let class = |lines: &str| format!("[[slo]]\nname = \"s\"\n{lines}\n");
    let default = "[[slo]]\nname = \"default\"\n";
    for (tail, expected) in [
        (
            UPSTREAM.replace("\"a\"", "\"b\""),
            "5: upstream.name: \"b\" gets no request, since all that it matches goes to \"a\" \
             first; put the narrower entry first, or remove one",
        ),
        (
            format!("{default}ttft = \"1s\"\n{}", class("e2e = \"1s\"")),
            "5: slo.name: \"default\" gets no request, since all that it matches goes to \"s\"",
        ),
        (class("match.model = \"m\""), "5: slo.name: \"s\" has no objective"),
        (class("ttft = \"off\""), "5: slo.name: \"s\" has no objective"),
        (format!("{default}target = 0.9"), "5: slo.name: \"default\" has no objective"),
        (
            class("ttft = \"500m\""),
            "6: slo.ttft: \"500m\" is in minutes; write \"500ms\", or \"500min\" if that is meant",
        ),
        (class("tpot = \"7.5 m\""), "6: slo.tpot: \"7.5m\" is in minutes"),
        (class("max_gap = \"300m\""), "6: slo.max_gap: \"300m\" is in minutes"),
        (class("ttft_per_1k_input_tokens = \"20m\""), "6: slo.ttft_per_1k_input_tokens: \"20m\""),
    ] {
        let warnings = read(&format!("{UPSTREAM}{tail}"), &Flags::default()).unwrap().warnings;
        let [warning] = &warnings[..] else { panic!("{warnings:?}") };
        assert!(warning.starts_with(&format!("dir/t.toml:{expected}")), "{warning}");
    }
    for sound in [
        "preset = \"offline\"",
        "ttft = \"10m\"\nmax_gap = \"5m\"",
        "ttft = \"500min\"",
        "ttft = \"1h 40m\"",
        "e2e = \"500m\"",
        "ttft = '1.5s'\ntpot = ' 50ms '\ne2e = '1m, 30s'\nmatch.header.x = 'a, b'",
    ] {
        assert_eq!(Config::of("", &class(sound)).warnings, [""; 0]);
    }

    // The flag gives this class an objective.
    let slo = SloFlags { slo_ttft: "300m".parse().ok(), ..SloFlags::default() };
    let config = read(&format!("{UPSTREAM}{default}"), &Flags { slo, ..Flags::default() }).unwrap();
    let [warning] = &config.warnings[..] else { panic!("{:?}", config.warnings) };
    assert!(warning.starts_with("--slo-ttft: \"300m\" is in minutes"), "{warning}");
}

#[test]
fn a_credential_in_the_wrong_place_is_not_quoted() {
    let label = "[labels.headers.key]\nheader = 'authorization'\nhash = true";
    for tail in [
        format!("{label}\n[labels.headers.key.names]\nsk-SECRET = search"),
        format!("{label}\nsk-SECRET = 'search'"),
        format!("{label}\nnames = {{ sk-SECRET = 'search' }}"),
        format!("{label}\nplain = 'sk-SECRET'"),
        "sk-SECRET = 1".into(),
        "slots = 'sk-SECRET'".into(),
        "info = 'sk-SECRET'".into(),
        "head_timeout = 'sk-SECRET'".into(),
        "[[slo]]\nname = 's'\nmatch.header.authorization = 'Bearer SECRET '".into(),
        "[[slo]]\nname = 's'\nmatch.header = { 'Authorization: Bearer SECRET' = 'x' }".into(),
    ] {
        let error = read(&format!("{UPSTREAM}{tail}"), &Flags::default()).map(drop).unwrap_err();
        let line = 3 + tail.lines().count();
        assert!(error.starts_with(&format!("dir/t.toml:{line}:")), "{error}");
        assert!(!error.contains("SECRET"), "{error}");
    }
}

#[test]
fn no_number_is_read_with_a_comma() {
    for tail in [
        "head_timeout = '30,000ms'",
        "connect_timeout = '1,5s'",
        "cost_per_hour = 1,500",
        "kv_tokens = 65,536",
        "[[slo]]\nname = 's'\nttft = '1,500ms'",
        "[[slo]]\nname = 's'\ntarget = 0,99",
        "[[slo]]\nname = 's'\nmatch.min_body_size = '1,500kB'",
        "[limits]\nhead_size = '1,024KiB'",
        "[shutdown]\ndrain = '1m 1,500ms'",
        "[buckets]\nttft = ['1,500ms']",
        "[buckets]\ntokens = [500, 1,500]",
        "[buckets]\ntokens = [1,024]",
    ] {
        let error = read(&format!("{UPSTREAM}{tail}"), &Flags::default()).unwrap_err();
        assert!(error.contains("comma"), "{error}");
    }
    assert!("1,500ms".parse::<classes::Objective>().is_err());
    assert_eq!(parse_duration("1m, 30s"), Ok(Duration::from_secs(90)));
}

#[test]
fn a_configuration_too_large_to_serve_is_refused() {
    let file = |upstreams, classes, conditions: &str| {
        let upstream =
            |n| format!("[[upstream]]\nname = 'u{n}'\nurl = 'http://h'\nhost = 'h{n}'\n");
        let class = |n| format!("[[slo]]\nname = 'c{n}'\nttft = '1s'\n{conditions}\n");
        let text = String::from_iter((0..upstreams).map(upstream).chain((0..classes).map(class)));
        read(&text, &Flags::default()).map(drop)
    };
    assert!(file(1001, 0, "").unwrap_err().contains("upstream: keep at most 1000"));
    assert!(file(200, 100, "").unwrap_err().contains("20200 pairs"));
    assert_eq!(file(200, 100, "match.upstream = 'u0'"), Ok(()));
}

#[test]
fn a_file_that_is_not_text_is_refused_with_its_line_and_the_fix() {
    let error = |bytes: &[u8]| load(bytes, &Flags::default()).unwrap_err();
    for (bytes, line) in [
        (&b"\n# caf\xe9\n"[..], 2),
        // UTF-16 with half a character, with half a surrogate pair, and without its mark.
        (b"\xff\xfe\n\0#", 2),
        (b"\xfe\xff\0\n\0\n\xd8\0\0#", 3),
        (b"#\0\n\0", 1),
        (b"# a\rthreads = 1\r", 1),
    ] {
        let error = error(bytes);
        assert!(error.starts_with(&format!("dir/t.toml:{line}:")), "{error}");
        assert!(error.contains("save the file as UTF-8"), "{error}");
    }
    assert!(error(&[b'#'; (1 << 20) + 1]).contains("larger than 1 MiB"));
}

#[test]
fn a_syntax_error_names_what_a_copy_from_a_page_brought() {
    for (text, cause) in [
        ("```toml\nthreads = 1\n```", "Markdown fence"),
        ("threads =\u{a0}1", "no-break"),
        ("\u{3000}threads = 1", "special space"),
        ("instance = “a”", "curly quotes"),
        ("instance = a", "go in quotes"),
        ("ttft = 2 s", "go in quotes"),
        (r#"request_log = "C:\logs""#, "a backslash in double quotes"),
        ("// note", "a comment starts with #"),
        ("threads = 2 // two", "a comment starts with #"),
        ("target = 0,99", "without a comma"),
    ] {
        let error = read(text, &Flags::default()).unwrap_err();
        assert!(error.starts_with("dir/t.toml:1:") && error.contains(cause), "{error}");
    }
    for text in ["ttft = 1\nttft = 2", "reuse_port = True", "windows = ['1s' '1m']", "ttft = '1s"] {
        let error = read(text, &Flags::default()).unwrap_err();
        assert!(error.contains("invalid TOML") && !error.contains("in quotes"), "{error}");
    }
}

fn route(path: &str, api: &str) -> String {
    format!("[[route]]\npath = {path:?}\napi = {api:?}\n")
}

#[test]
fn a_mistake_in_a_route_names_its_line_and_the_fix() {
    for (path, api, line, fix) in [
        ("/a", "openai_chit", 6, "did you mean \"openai_chat\"?"),
        ("/a", "none", 6, "opaque"),
        ("http://host/a", "off", 5, "from its first slash"),
        ("/a?version=1", "off", 5, "sees no query"),
    ] {
        let text = format!("{UPSTREAM}{}", route(path, api));
        let error = read(&text, &Flags::default()).unwrap_err();
        assert!(error.contains(&format!("t.toml:{line}")) && error.contains(fix), "{error}");
    }
}

#[test]
fn a_route_that_earlier_ones_shadow_is_warned_of() {
    let (wide, narrow) = (route("/my/*", "opaque"), route("/my/ping", "off"));
    assert_eq!(Config::of("", &format!("{narrow}{wide}")).warnings, [""; 0]);
    let warnings = Config::of("", &format!("{wide}{narrow}")).warnings;
    let expected = r#""/my/ping" gets no request, since all that it matches goes to "/my/*" first"#;
    assert!(matches!(&warnings[..], [warning] if warning.contains(expected)), "{warnings:?}");
}
