//! From prompts to tokens, and from tokens to text.

mod chat;
mod output;
mod prompt;
mod sentences;
mod template;
mod tokenizer;
mod vocabulary;

pub use output::{Detokenizer, Stops};
pub use prompt::{Encoded, Forced, Frontend};
pub use template::ChatTemplate;
pub use tokenizer::Tokenizer;
