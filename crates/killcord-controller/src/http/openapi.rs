//! Adds each route to the router and to `/openapi.json` in one step, so that the two cannot differ.

use std::sync::Arc;

use axum::Router;
use axum::handler::Handler;
use axum::http::{Method, header};
use axum::routing::{get, on};
use killcord_proto::api::ErrorBody;
use schemars::JsonSchema;
use schemars::generate::{SchemaGenerator, SchemaSettings};
use serde_json::{Value, json};

use crate::engine::Engine;

pub(super) struct Api {
    router: Router<Arc<Engine>>,
    schemas: SchemaGenerator,
    paths: Value,
}

pub(super) struct Operation<'a> {
    schemas: &'a mut SchemaGenerator,
    description: &'a mut Value,
}

fn content<T: JsonSchema>(schemas: &mut SchemaGenerator) -> Value {
    json!({"application/json": {"schema": schemas.subschema_for::<T>()}})
}

impl Api {
    pub fn new() -> Self {
        let settings = SchemaSettings::draft2020_12()
            .with(|settings| settings.definitions_path = "/components/schemas".into());
        Self { router: Router::new(), schemas: settings.into_generator(), paths: json!({}) }
    }

    /// `call` is such as `GET /v1/status`.
    pub fn route<T: 'static>(
        &mut self,
        call: &str,
        handler: impl Handler<T, Arc<Engine>>,
        summary: &str,
    ) -> Operation<'_> {
        let (method, path) = call.split_once(' ').expect("a call has a method and a path");
        let filter = method
            .parse::<Method>()
            .ok()
            .and_then(|method| method.try_into().ok())
            .expect("the method is an ordinary one");
        self.router = std::mem::take(&mut self.router).route(path, on(filter, handler));

        let in_path =
            path.split('/').filter_map(|segment| segment.strip_prefix('{')?.strip_suffix('}'));
        let schema = |name| {
            if name == "epoch" {
                json!({"type": "integer", "minimum": 0})
            } else {
                json!({"type": "string"})
            }
        };
        let parameters: Value = in_path.map(|name| json!({"name": name, "in": "path", "required": true, "schema": schema(name)})).collect();
        let error =
            json!({"description": "An error", "content": content::<ErrorBody>(&mut self.schemas)});
        let description = &mut self.paths[path][method.to_ascii_lowercase()];
        *description = json!({"summary": summary, "parameters": parameters, "responses": {"4XX": error, "503": error}});
        Operation { schemas: &mut self.schemas, description }
    }

    pub fn finish(mut self) -> Router<Arc<Engine>> {
        let document = json!({
            "openapi": "3.1.0",
            "info": {"title": "Killcord", "version": env!("CARGO_PKG_VERSION")},
            "security": [{"token": []}],
            "paths": self.paths,
            "components": {"securitySchemes": {"token": {"type": "http", "scheme": "bearer"}}, "schemas": self.schemas.take_definitions(true)},
        });
        let document = axum::body::Bytes::from(document.to_string());
        self.router.route(
            "/openapi.json",
            get(async || ([(header::CONTENT_TYPE, "application/json")], document)),
        )
    }
}

impl Operation<'_> {
    pub fn open_to_all(self) -> Self {
        self.description["security"] = json!([]);
        self
    }

    pub fn takes<T: JsonSchema>(self) -> Self {
        self.description["requestBody"] =
            json!({"required": true, "content": content::<T>(self.schemas)});
        self
    }

    pub fn query<T: JsonSchema>(self) -> Self {
        let (whole, parameters) = (
            T::json_schema(self.schemas),
            self.description["parameters"].as_array_mut().expect("it was made one"),
        );
        let fields = whole.get("properties").and_then(Value::as_object).into_iter().flatten();
        for (name, mut schema) in fields.map(|(name, schema)| (name, schema.clone())) {
            // A query has no null: a value that is not given is left out.
            if let Some(kind) =
                schema.get("type").and_then(Value::as_array).map(|kinds| kinds[0].clone())
            {
                schema["type"] = kind;
            }
            if let Some(keywords) = schema.as_object_mut() {
                keywords.remove("default");
            }
            let schema = schema.pointer("/anyOf/0").unwrap_or(&schema);
            parameters.push(json!({"name": name, "in": "query", "schema": schema}));
        }
        self
    }

    pub fn gives<T: JsonSchema>(self, status: u16, meaning: &str) -> Self {
        self.description["responses"][status.to_string()] =
            json!({"description": meaning, "content": content::<T>(self.schemas)});
        self
    }
}
