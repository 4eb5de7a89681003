//! Keeps the ids that can fetch a stored answer off the admin port, which asks for no credentials.

/// The part of a request's id that the admin port may show.
///
/// Whoever knows the id of a stored answer can fetch it from the server. Such an id is cut to a
/// prefix, which still finds its line in the request log. Any other id is returned whole.
pub fn public_id(id: &str) -> &str {
    let Some(secret) = STORED_ANSWERS.iter().find_map(|marker| id.strip_prefix(marker)) else {
        return id;
    };
    let shown = (secret.len() / 2).min(MAX_SHOWN);
    &id[..id.floor_char_boundary(id.len() - secret.len() + shown)]
}

/// How the ids of Responses, OpenAI's stored chats, Gemini's Interactions and OpenRouter's
/// generations begin.
const STORED_ANSWERS: [&str; 5] = ["resp_", "resp-", "chatcmpl-", "v1_", "gen-"];
/// Half would be too much of a long id, since Gemini's hold the same secret twice.
const MAX_SHOWN: usize = 16;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_id_of_a_stored_answer_is_cut() {
        for (id, shown) in [
            ("resp_0123456789abcdef", "resp_01234567"),
            (&format!("resp_{}", "a".repeat(50)), "resp_aaaaaaaaaaaaaaaa"),
            ("chatcmpl-0123456789", "chatcmpl-01234"),
            ("resp_ééé", "resp_é"),
            ("job-7-resp_0123456789", "job-7-resp_0123456789"),
            ("msg_0123456789", "msg_0123456789"),
        ] {
            assert_eq!(public_id(id), shown);
        }
    }
}
