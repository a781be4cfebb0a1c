//! The many ways to ask, so that a profile holds for prompts that it has not seen.
//!
//! None is [`about_document`](crate::about_document)'s, which evaluation uses.

use game_engine::{Message, Prompt, Request};
use rand::Rng;
use rand::seq::IndexedRandom;

const ASK: [&str; 10] = [
    "Answer the question using the text.",
    "Use the context to answer the question.",
    "Read the following and answer the question.",
    "Answer based only on the passages given.",
    "Using the information provided, answer the question.",
    "Refer to the documents and answer the user's question.",
    "Answer the following question according to the source.",
    "Please answer the question from the material provided.",
    "Answer briefly, from the text.",
    "Find the answer to the question in the context.",
];
const MAY_DECLINE: [&str; 4] = [
    " If the answer is not there, say \"I don't know\".",
    " If it does not contain the answer, say so.",
    " Say that you don't know if the text does not say.",
    " If you cannot find the answer, reply \"I don't know.\"",
];
const SUMMARIZE: [&str; 12] = [
    "Summarize the article.",
    "Write a short summary of the text.",
    "Summarize the article in one sentence.",
    "Write a one-sentence summary of the story.",
    "In a single sentence, sum up the text.",
    "Condense the following news report into 1 sentence.",
    "Give a brief summary of the document.",
    "Summarize the main points in two or three sentences.",
    "What is this text about? Summarize it.",
    "Please write a summary, based on the information provided.",
    "Provide a concise summary of the passage.",
    "Produce a summary of this article for a busy reader.",
];
const DOCUMENT: [&str; 7] =
    ["Document: ", "Context: ", "Context:\n", "Text: ", "Article: ", "Passages:\n", ""];
const QUESTION: [&str; 4] = ["Question: ", "Question: ", "Q: ", ""];
const EARLIER_TURNS: [[&str; 2]; 3] = [
    ["Hi, can you help me with something I am reading?", "Of course. Send me the text."],
    ["Hello!", "Hello! How can I help you today?"],
    ["I have some notes to go through.", "Happy to help. What do you need?"],
];
pub const DECLINES: [&str; 4] = [
    "I don't know.",
    "The text does not say.",
    "The document does not mention that.",
    "There is no information about that.",
];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Form {
    Plain,
    Chat,
    /// The document is in the system message.
    System,
    LaterTurn,
}

impl Form {
    /// Chat is listed several times, as most requests use it.
    pub const MIX: [Self; 8] = [
        Self::Plain,
        Self::System,
        Self::LaterTurn,
        Self::Chat,
        Self::Chat,
        Self::Chat,
        Self::Chat,
        Self::Chat,
    ];
}

pub struct Wording {
    form: Form,
    instruction: String,
    instruction_first: bool,
    document_label: &'static str,
    question_label: &'static str,
    earlier: [&'static str; 2],
}

fn any<T: Copy>(rng: &mut impl Rng, items: &[T]) -> T {
    *items.choose(rng).expect("there is a choice")
}

impl Wording {
    pub fn random(rng: &mut impl Rng, forms: &[Form], is_question: bool) -> Self {
        let mut instruction = any(rng, if is_question { &ASK[..] } else { &SUMMARIZE }).to_owned();
        if is_question && rng.random_bool(0.25) {
            instruction += any(rng, &MAY_DECLINE);
        }
        Self {
            form: any(rng, forms),
            instruction,
            instruction_first: rng.random_bool(if is_question { 0.7 } else { 0.5 }),
            document_label: any(rng, &DOCUMENT),
            question_label: any(rng, &QUESTION),
            earlier: any(rng, &EARLIER_TURNS),
        }
    }

    pub fn request(&self, document: &str, question: Option<&str>) -> Request {
        let mut parts = vec![format!("{}{document}", self.document_label)];
        parts.insert(usize::from(!self.instruction_first), self.instruction.clone());
        parts.extend(question.map(|question| format!("{}{question}", self.question_label)));
        let user = |parts: &[String]| Message::new("user", parts.join("\n\n"));
        let messages = match self.form {
            Form::Plain => return completion(&parts.join("\n\n"), question.is_some()),
            Form::Chat => vec![user(&parts)],
            Form::System if question.is_some() => {
                vec![Message::new("system", parts[..2].join("\n\n")), user(&parts[2..])]
            }
            Form::System => {
                let system = Message::new("system", format!("{}{document}", self.document_label));
                vec![system, Message::new("user", &self.instruction)]
            }
            Form::LaterTurn => {
                vec![
                    Message::new("user", self.earlier[0]),
                    Message::new("assistant", self.earlier[1]),
                    user(&parts),
                ]
            }
        };
        Request::new(Prompt::chat(messages))
    }
}

/// With no chat template, a model needs a cue, and does not stop by itself.
pub fn completion(text: &str, is_question: bool) -> Request {
    let cue = if is_question { "\nAnswer:" } else { "\n\nSummary:" };
    Request {
        cue: Some(cue.into()),
        stop: vec!["\n\n".into(), "\nQ".into()],
        min_tokens: 1,
        ..Request::new(Prompt::Text(format!("{text}{cue}")))
    }
}
