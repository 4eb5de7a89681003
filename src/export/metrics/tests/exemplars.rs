use super::*;
use crate::meter::record::Seconds;

const TRACE: &str = "0af7651916cd43dd8448eb211c80319c";

impl Fixture {
    fn count(&self, record: &Record) {
        self.end(self.start(), &self.labels("m", &[]), record);
    }

    /// Each exemplar, after its metric's name and its bucket's edge.
    fn exemplars(&self) -> Vec<String> {
        let exemplar = |line: &str| {
            let (series, exemplar) = line.strip_prefix("tokentap_")?.split_once(" # ")?;
            let name = series.split_once("_seconds_bucket")?.0;
            Some(format!("{name} {} {exemplar}", series.rsplit('"').nth(1)?))
        };
        self.text_in(Format::OpenMetrics).lines().filter_map(exemplar).collect()
    }
}

/// A stream that failed after its first output, so that it has a TTFT and nothing else.
fn failed(id: &str, ttft_ms: u64, elapsed_seconds: u64) -> Record {
    Record {
        request_id: Some(id.into()),
        ttft_seconds: Some(Seconds(Duration::from_millis(ttft_ms))),
        elapsed_seconds: Seconds(Duration::from_secs(elapsed_seconds)),
        ..record(Verdict::Failed, 1)
    }
}

#[test]
fn a_completed_request_is_an_exemplar_of_its_three_times() {
    let fixture = Fixture::new("");
    fixture.count(&Record { request_id: Some("r".into()), ..record(Verdict::Good, 1) });
    fixture.count(&record(Verdict::Good, 1));
    assert_eq!(
        fixture.exemplars(),
        [
            r#"time_to_first_token 0.5 {request_id="r"} 0.437 1767225603"#,
            r#"time_per_output_token 0.025 {request_id="r"} 0.025 1767225603"#,
            r#"request_duration 3 {request_id="r"} 2.8 1767225603"#,
        ]
    );
}

#[test]
fn each_bucket_keeps_the_request_that_ended_last() {
    let fixture = Fixture::new("");
    for (id, ttft_ms, elapsed) in
        [("a", 999, 1), ("b", 1000, 3), ("c", 998, 2), ("d", 700_000, 701)]
    {
        fixture.count(&failed(id, ttft_ms, elapsed));
    }
    assert_eq!(
        fixture.exemplars(),
        [
            r#"time_to_first_token 1 {request_id="b"} 1 1767225603"#,
            r#"time_to_first_token +Inf {request_id="d"} 700 1767226301"#,
        ]
    );
}

#[test]
fn an_id_that_does_not_fit_is_left_out() {
    for (id, trace_id, expected) in [
        ("é".repeat(78), Some(TRACE), &["trace_id", "request_id"][..]),
        ("x".repeat(79), Some(TRACE), &["trace_id"]),
        ("x".repeat(118), None, &["request_id"]),
        ("x".repeat(119), None, &[]),
        ("\"".repeat(60), None, &[]),
        ("\n".repeat(30), None, &[]),
    ] {
        let fixture = Fixture::new("");
        fixture.count(&Record { trace_id: trace_id.map(String::from), ..failed(&id, 1, 1) });
        let exemplars = fixture.exemplars().concat();
        let names = ["trace_id", "request_id"].into_iter().filter(|name| exemplars.contains(name));
        assert_eq!(names.collect::<Vec<_>>(), expected, "{id}");
        assert_eq!(exemplars.is_empty(), expected.is_empty(), "{id}");
    }
}

#[test]
fn an_exemplar_cannot_fetch_a_stored_answer() {
    let fixture = Fixture::new("");
    fixture.count(&failed("resp_0123456789abcdef", 1, 1));
    assert!(fixture.exemplars()[0].contains(r#"{request_id="resp_01234567"}"#));
}
