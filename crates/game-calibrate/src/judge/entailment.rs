//! The local judge: a sentence is supported if some premise from the document entails it.

use std::collections::{HashMap, VecDeque};
use std::ops::Range;

use anyhow::{Context, anyhow, ensure};
use game_core::sentences;
use game_engine::{Device, Options};
use game_model::{Classifier, ModelFiles, load_classifier, read_text};
use rayon::prelude::*;
use tokenizers::Tokenizer;

use super::Claim;
use super::premise::{Document, Piece, Scope};
use crate::label::{Label, code_points};
use crate::overlap;

pub struct Entailment {
    pub name: String,
    model: Box<dyn Classifier>,
    asker: Asker,
    entailed: usize,
    pool: rayon::ThreadPool,
}

/// Turns texts into the model's inputs.
struct Asker {
    tokenizer: Tokenizer,
    /// What stands before, between and after a premise and a hypothesis.
    separators: [u32; 3],
    /// The most tokens in a piece, so that a premise and a claim always fit.
    piece_len: usize,
    scope: Scope,
}

/// One sentence, and the inputs that may yet show it to be entailed.
struct Question {
    span: Range<usize>,
    inputs: VecDeque<Vec<u32>>,
}

impl Entailment {
    pub fn load(name: &str, options: &Options, scope: Scope) -> anyhow::Result<Self> {
        let files = ModelFiles::open(name, None).context("cannot load the judge")?;
        let pool = rayon::ThreadPoolBuilder::new().num_threads(options.threads).build()?;
        let model = load_classifier(&files, (options.device != Device::Cuda).then_some(options.isa))
            .context("cannot load the judge")?;
        let entailed = model.labels().iter().position(|label| label.eq_ignore_ascii_case("entailment"));
        let path = files.require("tokenizer.json")?;
        let in_file = |error| anyhow!("{}: {error}", path.display());
        let mut tokenizer: Tokenizer = read_text(&path)?.parse().map_err(in_file)?;
        tokenizer.with_truncation(None).map_err(in_file)?.with_padding(None).set_encode_special_tokens(true);
        ensure!(
            tokenizer.get_vocab_size(true) <= model.vocab_size(),
            "{} has more tokens than its model",
            path.display()
        );
        let separators = tokenizer.encode(("", ""), true).map_err(in_file)?.get_ids().try_into();
        Ok(Self {
            name: crate::calibrate::public_name(name),
            asker: Asker {
                tokenizer,
                separators: separators
                    .with_context(|| format!("{} does not mark a pair as DeBERTa's does", path.display()))?,
                piece_len: (model.max_len() / 5).max(1),
                scope,
            },
            entailed: entailed.with_context(|| format!("the judge {name} has no class named entailment"))?,
            model,
            pool,
        })
    }

    /// Works in rounds, each of which asks every claim's next question, so that no needless one is asked.
    pub fn judge(&mut self, claims: &[Claim]) -> anyhow::Result<Vec<Label>> {
        let by_case = claims.par_chunk_by(|a, b| std::ptr::eq(a.case, b.case));
        let open = by_case.map(|claims| self.asker.about(claims)).collect::<anyhow::Result<Vec<_>>>()?;
        let mut open: Vec<_> = open.into_iter().flatten().collect();

        let mut labels = vec![Label::default(); claims.len()];
        // Answers to one prompt often share sentences.
        let mut known = HashMap::<Vec<u32>, bool>::new();
        loop {
            let mut asked = Vec::new();
            for ((questions, label), claim) in open.iter_mut().zip(&mut labels).zip(claims) {
                while let Some(Question { span, inputs }) = questions.front_mut() {
                    match inputs.front().map(|input| (input, known.get(input))) {
                        Some((input, None)) => {
                            asked.push(input.clone());
                            break;
                        }
                        Some((_, Some(false))) => drop(inputs.pop_front()),
                        Some((_, Some(true))) => drop(questions.pop_front()),
                        None => {
                            let end = label.spans.push_mut(span.clone()).end;
                            questions.pop_front();
                            if !claim.whole && !questions.is_empty() {
                                label.unread = Some(end);
                                questions.clear();
                            }
                        }
                    }
                }
            }
            if asked.is_empty() {
                return Ok(labels);
            }
            asked.sort_unstable();
            asked.dedup();
            let entailed = self.probabilities(&asked)?.into_iter().map(|probability| probability > 0.5);
            known.extend(asked.into_iter().zip(entailed));
        }
    }

    /// That each input's premise entails its hypothesis.
    fn probabilities(&mut self, inputs: &[Vec<u32>]) -> anyhow::Result<Vec<f32>> {
        let logits = self.pool.install(|| self.model.classify(inputs))?;
        let probability = |logits: &Vec<f32>| {
            logits.iter().map(|logit| (logit - logits[self.entailed]).exp()).sum::<f32>().recip()
        };
        Ok(logits.iter().map(probability).collect())
    }
}

impl Asker {
    /// Sentences, with their bytes. A long one is cut.
    fn pieces(&self, text: &str) -> anyhow::Result<Vec<(Range<usize>, Piece)>> {
        let mut pieces = Vec::new();
        for range in sentences(text) {
            let sentence = &text[range.clone()];
            let encoding = self.tokenizer.encode_fast(sentence, false).map_err(|error| anyhow!("{error}"))?;
            let parts = encoding.get_ids().chunks(self.piece_len);
            pieces.extend(parts.map(|tokens| (range.clone(), Piece::new(sentence, tokens.to_vec()))));
        }
        Ok(pieces)
    }

    /// The sentence with the byte `invention` gets no premises, and so fails.
    fn questions(
        &self,
        document: &Document,
        text: &str,
        invention: Option<usize>,
    ) -> anyhow::Result<VecDeque<Question>> {
        let pieces = self.pieces(text)?.into_iter();
        let question = |(range, piece): (Range<usize>, Piece)| {
            let [first, between, last] = self.separators;
            let input =
                |premise: Vec<u32>| [&[first], &premise[..], &[between], &piece.tokens, &[last]].concat();
            let invents = invention.is_some_and(|at| range.contains(&at));
            let premises = if invents { Vec::new() } else { document.premises(&piece, self.scope) };
            Question { span: code_points(text, range), inputs: premises.into_iter().map(input).collect() }
        };
        // A stray mark or bullet claims nothing.
        Ok(pieces
            .filter(|(range, _)| overlap::raw_words(&text[range.clone()]).next().is_some())
            .map(question)
            .collect())
    }

    /// Each claim's questions. They are all of one case.
    fn about(&self, claims: &[Claim]) -> anyhow::Result<Vec<VecDeque<Question>>> {
        let case = claims[0].case;
        let document =
            Document::new(self.pieces(&case.document)?.into_iter().map(|(_, piece)| piece).collect());
        let questions = |&Claim { text, .. }: &Claim| {
            let invention = case.source.first_invention(text).filter(|_| self.scope != Scope::Thorough);
            self.questions(&document, text, invention)
        };
        claims.iter().map(questions).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[derive(serde::Deserialize)]
    struct Expected {
        document: String,
        claim: String,
        entailment: f32,
        rouge: [f32; 3],
    }

    #[test]
    fn it_matches_transformers_and_rouge_matches_its_reference() {
        let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/fixtures/judge.json");
        let cases: Vec<Expected> = serde_json::from_str(&read_text(path.as_ref()).unwrap()).unwrap();
        let mut judge = Entailment::load(crate::DEFAULT_JUDGE, &Options::default(), Scope::Thorough).unwrap();
        let log_odds = |p: f32| (p / (1.0 - p)).ln();
        for cases in cases.chunk_by(|a, b| a.document == b.document) {
            let [first, between, last] = judge.asker.separators;
            let tokens = |text: &str| {
                judge
                    .asker
                    .pieces(text)
                    .unwrap()
                    .into_iter()
                    .flat_map(|piece| piece.1.tokens)
                    .collect::<Vec<_>>()
            };
            let input = |case: &Expected| {
                [vec![first], tokens(&case.document), vec![between], tokens(&case.claim), vec![last]].concat()
            };
            let inputs: Vec<_> = cases.iter().map(input).collect();
            for (case, found) in cases.iter().zip(judge.probabilities(&inputs).unwrap()) {
                println!("{found} for {}", case.entailment);
                assert!((log_odds(found) - log_odds(case.entailment)).abs() < 0.05, "{}", case.claim);
                let rouge = overlap::rouge(&case.claim, &case.document);
                assert!(
                    rouge.iter().zip(case.rouge).all(|(ours, theirs)| (ours - theirs).abs() < 1e-6),
                    "{rouge:?}"
                );
            }
        }
    }

    #[test]
    fn every_sentence_of_a_long_document_is_supported_and_an_invention_is_not() {
        let document = "The council voted on Tuesday to close the Mill Street pool for two years. Engineers found that \
            its roof trusses had corroded. The repair is put at 3.2 million pounds. The swimming club will train in a \
            nearby school meanwhile. A petition against the closure gathered 1,900 names. \"We had no choice,\" the \
            mayor said. Parents fear that lessons will cost more. A bus will run twice a day to the coast. The pool \
            opened in 1932. It was last closed during a flood. Staff will be offered work at the library.";
        let source = overlap::Source::new(document, None);
        let request = game_engine::Request::new(game_engine::Prompt::Text(String::new()));
        let (truth, document) = (crate::case::Truth::Judged, document.to_owned());
        let case = &crate::case::Case {
            request,
            document,
            question: None,
            source,
            truth,
            prompt_tokens: 0,
            hint: None,
        };
        let texts = [&case.document, "The pool opened in 1932. Staff will be fired. The roof had corroded."];
        for scope in [Scope::Quick, Scope::Strict, Scope::Thorough] {
            let mut judge = Entailment::load(crate::DEFAULT_JUDGE, &Options::default(), scope).unwrap();
            let labels = judge.judge(&texts.map(|text| Claim { case, text, whole: true })).unwrap();
            let spans: Vec<_> = labels
                .iter()
                .map(|label| label.spans.iter().map(|span| (span.start, span.end)).collect::<Vec<_>>())
                .collect();
            assert_eq!(spans, [vec![], vec![(25, 45)]]);
        }
    }
}
