//! Tells by its name whether a header or a field holds what must never be shown.

/// Whether the name of a header, a field or a claim says that it holds a credential.
pub(super) fn is_credential(name: &str) -> bool {
    let name: String = name.to_ascii_lowercase().matches(char::is_alphanumeric).collect();
    // A gateway puts one claim of a JWT, such as the tenant, into such a header.
    let name = name.replace("jwtclaim", "");
    // These add nothing to what a name says, as in `x-token-v2` or `x-auth-header`.
    let name = name.trim_end_matches(char::is_numeric).trim_end_matches('v');
    let name = name.trim_end_matches("value").trim_end_matches("header");
    let ends_with = |endings: &[&str]| endings.iter().any(|ending| name.ends_with(ending));
    CREDENTIAL_WORDS.iter().any(|word| name.contains(word))
        || (ends_with(CREDENTIAL_ENDINGS) && !ends_with(HARMLESS_KEYS))
        || (name.contains("apikey") && !ends_with(&["id", "name", "alias", "hash"]))
}

/// Headers that are never shown as they are, whatever the file says.
pub(super) const CREDENTIAL_HEADERS: &[&str] =
    &["authorization", "proxy-authorization", "cookie", "x-api-key", "api-key", "x-goog-api-key"];
const CREDENTIAL_WORDS: &[&str] = &[
    "authorization",
    "authentication",
    "bearer",
    "cookie",
    "credential",
    "jwt",
    "passphrase",
    "passwd",
    "password",
    "secret",
    "signature",
    // These fetch a stored answer.
    "interactionid",
    "responseid",
];
/// Among them are where AWS's load balancer puts its JWT, where a browser puts its key for a
/// WebSocket, and Bifrost's virtual key.
const CREDENTIAL_ENDINGS: &[&str] =
    &["key", "token", "auth", "assertion", "oidcdata", "secwebsocketprotocol", "bfvk"];
const HARMLESS_KEYS: &[&str] =
    &["affinitykey", "cachekey", "idempotencykey", "partitionkey", "routingkey", "shardkey"];

/// Keys that hold a prompt at any depth.
pub(super) const NESTED_PROMPT_FIELDS: &[&str] =
    &["content", "input", "instructions", "prompt", "system", "system_prompt", "text"];

/// Top-level keys of a request that hold a prompt, or a part of one, in some API.
pub(super) const PROMPT_FIELDS: &[&str] = &[
    "chat_template",
    "content",
    "contents",
    "context",
    "data_1",
    "data_2",
    "document",
    "documents",
    "encoder_prompt",
    "functions",
    "image",
    "image_data",
    "images",
    "input",
    "inputText",
    "input_extra",
    "input_ids",
    "input_prefix",
    "input_suffix",
    "input_text",
    "inputs",
    "instances",
    "instruction",
    "instructions",
    "items",
    "message",
    "messages",
    "negative_prompt",
    "prediction",
    "prompt",
    "prompt_embeds",
    "queries",
    "query",
    "ref_text",
    "requests",
    "suffix",
    "system",
    "systemInstruction",
    "system_instruction",
    "system_prompt",
    "template",
    "text",
    "text_1",
    "text_2",
    "text_input",
    "texts",
    "token_ids",
    "toolConfig",
    "tools",
];
