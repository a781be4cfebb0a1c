//! The OpenAI-compatible interface: wire types, routes and streaming. No other crate knows them.

mod api;
mod auth;
mod error;
mod fields;
mod metrics;
mod openapi;
mod reply;
mod request;
mod routes;
mod server;
mod stream;
mod trace;
mod upload;
mod web;
mod wire;

pub use api::Api;
pub use auth::Keys;
pub use error::ApiError;
pub use reply::Reply;
pub use request::Endpoint;
pub use server::{Config, Origin, serve};
pub use upload::parse_json;
