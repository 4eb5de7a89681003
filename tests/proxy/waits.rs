//! Time in which the tap waits for its client is not the server's fault.

use std::time::{Duration, Instant};

use crate::support::*;

const STRICT: &str = "head_timeout = '2s'\n[[slo]]\nname = 'own'\npreset = 'offline'\nttft = '2s'";

#[tokio::test]
async fn the_short_waits_of_a_smooth_upload_add_up() {
    let (tap, upstream) = Tap::with_upstream(STRICT);
    let mut client = tap.send(post_head(CHAT, "", PROMPT.len() + SPACES) + PROMPT).await;
    let mut server = upstream.accept().await;
    let began = Instant::now();
    for sent in 0..SPACES {
        let due = began + Duration::from_micros(500) * sent as u32;
        std::thread::sleep(due.saturating_duration_since(Instant::now()));
        client.send(" ").await;
    }
    server.message().await;
    server.begin_stream(&mut client).await;
    server.finish_stream(&mut client).await;
    tap.logs(json!({"outcome": "completed", "verdict": "excluded"})).await;
}

#[tokio::test]
async fn a_pipelined_request_waits_for_its_client_to_read_the_answer_in_front_of_it() {
    let (tap, upstream) = Tap::with_upstream(STRICT);
    let comment = format!(": {}\n\n", "x".repeat(20_000));
    let body = [&comment, TOKEN, FINISH].concat();
    let relayed = STREAM_HEAD.to_owned() + &chunk(&body) + LAST_CHUNK;
    let through_hyper =
        response(200, "Content-Type: text/event-stream\r\nConnection: close\r\n", &body);
    for answer in [relayed, through_hyper] {
        let mut client = tap.connect().await;
        let mut asked = 0;
        // It asks without reading, until the tap can write no more and takes no further request.
        loop {
            client.send(chat()).await;
            asked += 1;
            let next = tokio::time::timeout(Duration::from_secs(3), upstream.accept());
            let Ok(mut server) = next.await else { break };
            server.message().await;
            server.send(&answer).await;
        }
        let serving = async {
            let (mut server, _) = upstream.request().await;
            // A tick passes, on which a request that seems to be 3 s old would time out.
            pause(300).await;
            server.send(&answer).await;
        };
        let reading = async {
            for _ in 0..asked {
                assert_eq!(client.message().await.status(), 200);
            }
        };
        tokio::join!(serving, reading);
        for _ in 0..asked {
            let record = tap.logs(json!({"outcome": "completed"})).await;
            assert!(
                ["good", "excluded"].contains(&record["verdict"].as_str().unwrap()),
                "{record}"
            );
        }
    }
}

/// At one every half millisecond, these take 3 s.
const SPACES: usize = 6000;
