//! From prompts to tokens, and from tokens to text.

mod output;
mod prompt;
mod template;
mod tokenizer;
mod vocabulary;

pub use output::{Detokenizer, Stops};
pub use prompt::{Encoded, Frontend};
pub use template::ChatTemplate;
pub use tokenizer::Tokenizer;
