//! The gradient of an edit, for calibration. It shares the prefix cache, so a prompt is read once.

use std::sync::mpsc;

use game_core::{Edit, HeadEdit};
use game_kernels::{Batch, Pick, Picked, Pull, Row, Segment, Target};
use game_model::Model;

use crate::blocks::{Blocks, Table};
use crate::job::Work;
use crate::prefix::Root;
use crate::text::Encoded;
use crate::{Engine, Error, Request, Response};

/// Rows per step, where a prompt has left the cache.
const PIECE: usize = 512;

type Objective = Box<dyn FnOnce(Vec<Vec<f32>>) -> Vec<Pull> + Send>;

pub struct Gradient {
    prompt: Encoded,
    responses: Vec<Vec<u32>>,
    edit: Edit,
    root: Root,
    objective: Objective,
    reply_tx: mpsc::Sender<Result<Vec<HeadEdit>, Error>>,
}

impl Engine {
    /// Reads `responses` to the request's first prompt under `edit`. Given each one's
    /// log-probabilities, `objective` returns a pull for every token, in order. The result is the
    /// direction in which the edit raises that objective. It blocks, and other requests wait for it.
    pub fn gradient(
        &self,
        request: &Request,
        responses: &[Response],
        edit: Edit,
        objective: impl FnOnce(Vec<Vec<f32>>) -> Vec<Pull> + Send + 'static,
    ) -> Result<Vec<HeadEdit>, Error> {
        let (frontend, limit) = (&self.0.frontend, self.0.max_model_len);
        request.check(frontend.vocabulary().len())?;
        let prompt = frontend.encode(&request.prompts[0], request, limit)?;
        let responses = responses.iter().map(|response| self.response_tokens(response));
        let responses = responses.collect::<Result<Vec<_>, _>>()?;
        let longest =
            responses.iter().map(Vec::len).max().ok_or_else(|| Error::invalid("response", "is required"))?;
        self.check_length("prompt", prompt.tokens.len(), longest)?;
        if edit.len() != self.0.identity.all_heads() {
            return Err(Error::invalid("edit", "must have an entry for each head"));
        }
        let long_rope = self.0.short_rope_len.is_some_and(|limit| prompt.tokens.len() + longest - 1 > limit);
        let root = Root { tenant: request.tenant, long_rope };
        let (reply_tx, reply_rx) = mpsc::channel();
        let gradient = Gradient { prompt, responses, edit, root, objective: Box::new(objective), reply_tx };
        self.0.work_tx.send(Work::Gradient(Box::new(gradient))).map_err(|_| Error::Stopped)?;
        reply_rx.recv().unwrap_or(Err(Error::Stopped))
    }
}

impl Gradient {
    pub fn run(self, model: &mut dyn Model, blocks: &mut Blocks) {
        let (reply_tx, mut tables) = (self.reply_tx.clone(), Vec::new());
        let result = self.compute(model, blocks, &mut tables);
        tables.iter_mut().for_each(|table| blocks.truncate(table, 0));
        let _ = reply_tx.send(result);
    }

    fn compute(
        self,
        model: &mut dyn Model,
        blocks: &mut Blocks,
        tables: &mut Vec<Table>,
    ) -> Result<Vec<HeadEdit>, Error> {
        let Self { prompt: Encoded { tokens, context_len, .. }, responses, edit, root, objective, .. } = self;
        let failed = |error: game_model::Error| Error::Failed(error.to_string());
        let add =
            |batch: &mut Batch, blocks: &mut Blocks, table: &mut Table, start: usize, rows: Vec<Row>| {
                if !blocks.reserve(table, start..start + rows.len(), &mut batch.copies) {
                    return Err(Error::Failed(
                        "the KV cache cannot hold a prompt and its responses; raise --kv-memory".into(),
                    ));
                }
                batch.push(
                    Segment {
                        start,
                        context_len,
                        long_rope: root.long_rope,
                        blocks: table.blocks().to_vec(),
                        probe: None,
                    },
                    rows,
                );
                Ok(())
            };

        let (&last, settled) = tokens.split_last().expect("a prompt is never empty");
        let (table, cached) = blocks.find_prefix(settled, root);
        tables.push(table);
        for (start, piece) in (cached..).step_by(PIECE).zip(settled[cached..].chunks(PIECE)) {
            let (mut batch, rows) =
                (Batch::default(), piece.iter().map(|&token| Row { token, ..Row::default() }));
            add(&mut batch, blocks, &mut tables[0], start, rows.collect())?;
            model.step(&batch).map_err(failed)?;
        }

        let mut batch = Batch::default();
        for response in &responses {
            let rows = [last]
                .iter()
                .chain(response)
                .zip(response)
                .map(|(&token, &next)| Row {
                    token,
                    edit: Some(edit.clone()),
                    stats: false,
                    pick: Some(Pick { target: Target::Given(next), logprobs: Some(0) }),
                })
                .collect();
            let table = blocks.fork(&tables[0], settled.len());
            add(&mut batch, blocks, tables.push_mut(table), settled.len(), rows)?;
        }
        let by_response = |picked: Vec<Picked>| {
            let mut logprobs =
                picked.into_iter().map(|picked| picked.logprobs.map_or(f32::NAN, |all| all.chosen));
            objective(
                responses.iter().map(|response| logprobs.by_ref().take(response.len()).collect()).collect(),
            )
        };
        let gradient = model.gradient(&batch, Box::new(by_response)).map_err(failed)?;
        gradient.ok_or_else(|| Error::Failed("this device has no backward pass".into()))
    }
}
