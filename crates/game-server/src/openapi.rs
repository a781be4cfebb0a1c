//! `/openapi.json`. Its schemas come from the very types that read and write bodies.

use std::sync::LazyLock;

use schemars::generate::SchemaSettings;
use serde_json::{Map, Value, json};

use crate::{fields, wire};

pub static DOCUMENT: LazyLock<Value> = LazyLock::new(document);

const ERRORS: [(&str, &str); 8] = [
    ("400", "A bad field, or a request past a limit"),
    ("401", "The API key is missing or wrong"),
    ("404", "Another model was named"),
    ("408", "The body was too slow to arrive"),
    ("413", "The body is too large"),
    ("429", "The queue is full. See Retry-After"),
    ("500", "A fault of the server's"),
    ("503", "The server is shutting down, or its engine has stopped"),
];

fn document() -> Value {
    let settings = SchemaSettings::draft2020_12()
        .with(|settings| settings.definitions_path = "/components/schemas".into());
    let (mut requests, mut replies) =
        (settings.clone().into_generator(), settings.for_serialize().into_generator());
    let (common, writing) =
        (requests.subschema_for::<fields::Common>(), requests.subschema_for::<fields::Writing>());
    let (reply, failure) = (replies.subschema_for::<wire::Body>(), replies.subschema_for::<wire::Failure>());

    let as_json = |schema| json!({"application/json": {"schema": schema}});
    let operation = |id: &str, summary: &str, content: Value| {
        let mut responses =
            Map::from_iter([("200".to_owned(), json!({"description": summary, "content": content}))]);
        for (status, description) in ERRORS {
            responses.insert(
                status.into(),
                json!({"description": description, "content": as_json(failure.clone())}),
            );
        }
        json!({"operationId": id, "summary": summary, "responses": responses})
    };
    let post = |id, summary, parts: Value, example: Value, streams: bool| {
        let mut content = as_json(reply.clone());
        if streams {
            content["text/event-stream"] =
                json!({"schema": {"description": "Each data line is a Completion, and the last is [DONE]"}});
        }
        let mut operation = operation(id, summary, content);
        operation["requestBody"] = json!({"required": true, "content": {"application/json": {"schema": {"allOf": parts}, "example": example}}});
        json!({"post": operation})
    };
    let open = |mut operation: Value| {
        operation["security"] = json!([]);
        json!({"get": operation})
    };

    let prompt = "Document: The tower is 41 metres tall.\n\nHow tall is the tower?";
    let paths = json!({
        "/v1/chat/completions": post(
            "createChatCompletion", "A chat completion", json!([common, writing, requests.subschema_for::<fields::Chat>()]),
            json!({"messages": [{"role": "user", "content": prompt}], "max_tokens": 32}), true,
        ),
        "/v1/completions": post(
            "createCompletion", "A text completion", json!([common, writing, requests.subschema_for::<fields::Completions>()]),
            json!({"prompt": prompt}), true,
        ),
        "/v1/score": post(
            "createScore", "Scores for a response that was written elsewhere", json!([common, requests.subschema_for::<fields::Score>()]),
            json!({"prompt": prompt, "response": "It is 41 metres tall."}), false,
        ),
        "/v1/models": {"get": operation("listModels", "The served model, in a list", as_json(replies.subschema_for::<wire::Models>()))},
        "/v1/models/{id}": {
            "parameters": [{"name": "id", "in": "path", "required": true, "schema": {"type": "string"}}],
            "get": operation("retrieveModel", "The served model", as_json(replies.subschema_for::<wire::Model>())),
        },
        "/health": open(operation("health", "The server is ready", as_json(replies.subschema_for::<wire::Health>()))),
        "/metrics": open(operation("metrics", "Prometheus metrics", json!({"text/plain": {"schema": {"type": "string"}}}))),
    });
    let mut schemas = requests.take_definitions(true);
    for (name, schema) in replies.take_definitions(true) {
        assert!(schemas.insert(name, schema).is_none(), "a request's type and a reply's share a name");
    }
    json!({
        "openapi": "3.1.0",
        "info": {"title": "game", "version": env!("CARGO_PKG_VERSION")},
        "paths": paths,
        "components": {"schemas": schemas, "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}}},
        "security": [{"key": []}, {}],
    })
}
