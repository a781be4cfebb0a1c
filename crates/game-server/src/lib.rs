//! The OpenAI-compatible interface: wire types, routes and streaming. No other crate knows them.

mod api;
mod error;
mod reply;
mod request;
mod routes;
mod stream;
mod wire;

pub use api::Api;
pub use error::ApiError;
pub use reply::Reply;
pub use request::Endpoint;
pub use routes::serve;
