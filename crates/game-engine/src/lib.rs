//! Guarded text generation: tokenizing, scheduling, sampling and drafting around one model.
//!
//! ```no_run
//! use game_engine::{Engine, Event, Message, Options, Prompt, Request};
//!
//! let engine = Engine::start(Options::default())?;
//! let question = Message::new("user", "Document: The tower is 41 metres tall.\n\nHow tall is the tower?");
//! let mut generation = engine.submit(Request::new(Prompt::chat(vec![question])))?;
//! while let Some(event) = generation.blocking_next() {
//!     if let Event::Delta(delta) = event? {
//!         println!("{:?} scores {:?}", delta.text, delta.chunk.map(|chunk| chunk.score));
//!     }
//! }
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod backend;
mod blocks;
mod choice;
mod draft;
mod engine;
mod error;
mod event;
mod generation;
mod gradient;
mod job;
mod load;
mod pace;
mod pass;
mod prefix;
pub mod profiles;
mod request;
mod scheduler;
mod sequence;
mod sources;
mod stats;
mod text;

pub use engine::Engine;
pub use error::{Error, StartError};
pub use event::{Chunk, Delta, Echo, Event, Finish, FinishReason, Source, Token, Try};
pub use game_core::{Mode, OnFlag, Overrides, Prior, Profile, Settings};
pub use game_kernels::{BLOCK_SIZE, Isa, Logprobs, Precision, Pull};
pub use game_model::read_text;
pub use generation::Generation;
pub use load::{DEFAULT_MODEL, Device, Options};
pub use profiles::write_whole;
pub use request::{Message, Prompt, Request, Response, Sampling, Span};
pub use stats::Stats;
