//! An upstream may be a Unix socket.

use tokio::net::UnixListener;

use crate::support::*;

#[tokio::test]
async fn a_unix_socket_may_come_late_and_is_then_relayed_and_metered() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("llm.sock");
    let tap =
        Tap::start(format!("[[upstream]]\nname = 'a'\nurl = 'unix:{}'\nslots = 7", path.display()));
    let refusal = tap.ask(chat()).await;
    assert!(refusal.status() == 502 && !refusal.text().contains("llm.sock"));
    tap.logs(json!({"outcome": "unreachable"})).await;

    let listener = UnixListener::bind(&path).unwrap();
    let mut client = tap.send(chat()).await;
    let mut server = Peer::new(soon("a connection", listener.accept()).await.unwrap().0);
    assert_eq!(server.message().await.header("host"), Some("localhost"));
    server.begin_stream(&mut client).await;
    server.finish_stream(&mut client).await;
    tap.logs(json!({"outcome": "completed", "output_tokens": 3, "slots": 7})).await;
}
