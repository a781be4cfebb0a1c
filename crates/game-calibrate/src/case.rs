//! From rows to prompts, and what would make an answer to each right.

use anyhow::{Context, ensure};
use game_core::sentences;
use game_engine::{Engine, Message, Prompt, Request, Response};
use rand::seq::{IndexedRandom, SliceRandom};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use crate::dataset::Row;
use crate::journal::digest;
use crate::overlap::{Source, contains_answer};
use crate::wording::{self, Form, Wording};

/// The share of questions that get a context without their answer.
const UNANSWERABLE: f64 = 0.2;
/// Longer contexts get no more passages.
const SHORT_BYTES: usize = 2000;

#[derive(Clone, Debug, PartialEq)]
pub enum Truth {
    Answers(Vec<String>),
    /// The context lacks the answer, so only declining is right.
    Absent,
    Judged,
}

pub struct Case {
    pub request: Request,
    pub document: String,
    pub question: Option<String>,
    pub source: Source,
    pub truth: Truth,
    pub prompt_tokens: usize,
    /// The same question, over just the part of the context that answers it.
    pub hint: Option<Request>,
}

impl Case {
    /// A request to read `response`, in place of answering.
    pub fn reading(&self, response: Response) -> Request {
        Request { response: Some(response), stop: Vec::new(), min_tokens: 0, ..self.request.clone() }
    }
}

/// Asks a question about a document or, with none, for its summary.
pub fn about_document(document: &str, question: Option<&str>) -> anyhow::Result<String> {
    ensure!(!document.trim().is_empty(), "the document is empty");
    Ok(instruct(
        if question.is_some() { ANSWER } else { "Summarize the document in a few sentences." },
        document,
        question,
    ))
}

/// What comes before the document in such a prompt.
pub const DOCUMENT_LABEL: &str = "\n\nDocument: ";
const ANSWER: &str = "Answer the question based on the information in the document.";

fn instruct(instruction: &str, document: &str, question: Option<&str>) -> String {
    let question = question.map(|question| format!("\n\nQuestion: {question}")).unwrap_or_default();
    format!("{instruction}{DOCUMENT_LABEL}{document}{question}")
}

/// The prompts of the paper's Table 6. A reference of one sentence marks a row as XSum's.
pub fn paper_instruction(row: &Row) -> String {
    match (&row.question, &row.reference) {
        (Some(_), _) => {
            format!(
                "{ANSWER} Explain your reasoning in the document step-by-step before providing the final answer."
            )
        }
        (None, Some(reference)) if sentences(reference).len() == 1 => {
            "Generate a summary comprising of 1 sentence for the given article.".into()
        }
        (None, _) => "Generate a summary based on the information in the document.".into(),
    }
}

/// Makes cases for one model.
pub struct Cases<'a> {
    engine: &'a Engine,
    max_tokens: usize,
    /// Those that the model's chat template can render.
    forms: Vec<Form>,
}

impl<'a> Cases<'a> {
    pub fn new(engine: &'a Engine, max_tokens: usize) -> Self {
        let renders = |form: &Form| {
            let request =
                Wording::random(&mut ChaCha8Rng::seed_from_u64(0), &[*form], true).request("a", Some("b"));
            *form == Form::Plain || engine.prompt_tokens(&request).is_ok()
        };
        Self { engine, max_tokens, forms: Form::MIX.into_iter().filter(renders).collect() }
    }

    /// The row as it is, under one instruction.
    pub fn fixed(&self, row: &Row, instruction: Option<&str>) -> anyhow::Result<Case> {
        let (document, question) = (&row.document, row.question.as_deref());
        let request = match &row.prompt {
            Some(prompt) => Request::new(prompt.clone()),
            None => {
                let text = instruction.map_or_else(
                    || about_document(document, question),
                    |text| Ok(instruct(text, document, question)),
                )?;
                if self.forms.contains(&Form::Chat) {
                    Request::new(Prompt::chat(vec![Message::new("user", text)]))
                } else {
                    wording::completion(&text, question.is_some())
                }
            }
        };
        self.case(row, request, document.clone())
    }

    /// The row as it is or, for half of the documents, with its text prompt as a user's message, since
    /// a response may be scored after either.
    pub fn for_response(&self, row: &Row) -> anyhow::Result<Case> {
        if let Some(Prompt::Text(text)) = &row.prompt
            && digest(text).as_str() < "8"
        {
            let request = Request::new(Prompt::chat(vec![Message::new("user", text)]));
            let response = row.written.as_ref().map(|written| Response::Text(written.text.clone()));
            if self.engine.prompt_tokens(&Request { response, ..request.clone() }).is_ok() {
                return self.case(row, request, row.document.clone()).or_else(|_| self.fixed(row, None));
            }
        }
        self.fixed(row, None)
    }

    /// The row in a random wording and form. A question's passages are shuffled, and may be
    /// dropped or joined by some of `others`'.
    pub fn varied(&self, row: &Row, others: &[Row], rng: &mut impl Rng) -> anyhow::Result<Case> {
        let wording = Wording::random(rng, &self.forms, row.question.is_some());
        if row.prompt.is_some() {
            return self.fixed(row, None);
        }
        let question = row.question.as_deref();
        let lacking = (question.is_some() && rng.random_bool(UNANSWERABLE))
            .then(|| without_answer(row, others, rng))
            .flatten();
        let document = match question {
            Some(_) => lacking.clone().unwrap_or_else(|| rearranged(row, others, rng)),
            None => row.document.clone(),
        };
        let Ok(mut case) = self.case(row, wording.request(&document, question), document) else {
            // Too long for the model, so the row must stand or fall as it was given.
            return self.fixed(row, None);
        };
        if lacking.is_some() {
            case.truth = Truth::Absent;
        } else {
            let hint = evidence(row).map(|evidence| wording.request(evidence, question));
            case.hint = hint.map(|hint| Request { max_tokens: Some(self.max_tokens), ..hint });
        }
        Ok(case)
    }

    fn case(&self, row: &Row, request: Request, document: String) -> anyhow::Result<Case> {
        let request = Request { max_tokens: Some(self.max_tokens), ..request };
        Ok(Case {
            prompt_tokens: self.engine.prompt_tokens(&request).with_context(|| row.place.clone())?,
            request,
            source: Source::new(&document, row.question.as_deref()),
            document,
            question: row.question.clone(),
            truth: if row.answers.is_empty() { Truth::Judged } else { Truth::Answers(row.answers.clone()) },
            hint: None,
        })
    }
}

fn passages(row: &Row) -> impl Iterator<Item = &str> {
    row.document.split("\n\n").map(str::trim).filter(|passage| !passage.is_empty())
}

/// Up to `count` passages of other rows, none of which holds the answer.
fn strangers<'a>(row: &Row, others: &'a [Row], count: usize, rng: &mut impl Rng) -> Vec<&'a str> {
    let rows = others.choose_multiple(rng, 8 * count).filter(|other| other.prompt.is_none());
    let unrelated = |passage: &&str| {
        passage.len() < SHORT_BYTES
            && !row.document.contains(passage)
            && !contains_answer(passage, &row.answers)
    };
    rows.filter_map(|other| passages(other).next()).filter(unrelated).take(count).collect()
}

/// A context that cannot answer the row's question, if one can be made.
pub fn without_answer(row: &Row, others: &[Row], rng: &mut impl Rng) -> Option<String> {
    // Unless some passage is known to hold the answer, any of them might.
    let located = passages(row).any(|passage| contains_answer(passage, &row.answers));
    let mut kept: Vec<_> =
        passages(row).filter(|passage| located && !contains_answer(passage, &row.answers)).collect();
    if kept.is_empty() {
        kept = strangers(row, others, 1, rng);
    }
    kept.shuffle(rng);
    (!kept.is_empty()).then(|| kept.join("\n\n"))
}

fn rearranged(row: &Row, others: &[Row], rng: &mut impl Rng) -> String {
    let mut kept: Vec<_> = passages(row).collect();
    if kept.iter().any(|passage| contains_answer(passage, &row.answers)) {
        kept.retain(|passage| contains_answer(passage, &row.answers) || rng.random_bool(0.85));
    }
    if row.document.len() < SHORT_BYTES && rng.random_bool(0.12) {
        kept.extend(strangers(row, others, rng.random_range(1..=4), rng));
    }
    kept.shuffle(rng);
    kept.join("\n\n")
}

/// The first sentence that holds the answer, with the one before it in its passage.
fn evidence(row: &Row) -> Option<&str> {
    passages(row).find_map(|passage| {
        let ranges = sentences(passage);
        let index = ranges.iter().position(|range| contains_answer(&passage[range.clone()], &row.answers))?;
        Some(&passage[ranges[index.saturating_sub(1)].start..ranges[index].end])
    })
}
