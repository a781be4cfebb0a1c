//! Records launches and their data, and runs them, as a graph if the same launches have come before.
//!
//! A graph is looked up by the whole list of its launches, so a stale one cannot be replayed. What
//! differs from step to step is data, which is uploaded first.

use bytemuck::Pod;
use cudarc::driver::{CudaGraph, sys};

use super::kernel::{Arg, Kernels, Launch};
use super::memory::{Buffer, Output};
use crate::{Error, Result};

/// Larger steps keep the card busy for longer than they take to launch.
pub const MAX_GRAPH_ROWS: usize = 256;
/// How many lists of launches are remembered. The one that was used longest ago goes first.
const MAX_GRAPHS: usize = 128;

/// The size that `rows` are padded to, so that a few graphs serve all small steps.
pub fn bucket(rows: usize) -> usize {
    match rows {
        0 => 0,
        1..=16 => rows.next_power_of_two(),
        17..=MAX_GRAPH_ROWS => rows.next_multiple_of(16),
        _ => rows,
    }
}

/// How the launches so far have run.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct GraphCounts {
    pub captures: u64,
    pub replays: u64,
}

struct Graph(CudaGraph);

// SAFETY: a graph may be used from any thread, by one at a time, and it is not `Sync`.
unsafe impl Send for Graph {}

/// A step's data, on the host and on the card.
struct Staged {
    words: Vec<u32>,
    buffer: Buffer,
}

impl Staged {
    fn push<T: Pod>(&mut self, values: &[T]) -> usize {
        let at = self.words.len().next_multiple_of(4);
        self.words.resize(at, 0);
        self.words.extend_from_slice(bytemuck::cast_slice(values));
        at
    }
}

pub struct Queue {
    /// Latest first. A list has no graph until its second time, so that cuBLAS has loaded what it needs.
    seen: Vec<(Vec<Launch>, Option<Graph>)>,
    kernels: Kernels,
    tables: Staged,
    pool: Staged,
    launches: Vec<Launch>,
    /// Whether this step's launches are likely to come again.
    pub recurring: bool,
    pub counts: GraphCounts,
}

impl Queue {
    pub fn new(kernels: Kernels) -> Result<Self> {
        let staged = || {
            Buffer::zeroed(&kernels.gpu.stream, 1 << 20).map(|buffer| Staged { words: Vec::new(), buffer })
        };
        Ok(Self {
            seen: Vec::new(),
            tables: staged()?,
            pool: staged()?,
            kernels,
            launches: Vec::new(),
            recurring: false,
            counts: GraphCounts::default(),
        })
    }

    /// Starts a step, and drops any launches of the last one that no result needed.
    pub fn begin(&mut self, rows: usize) {
        self.tables.words.clear();
        self.pool.words.clear();
        self.launches.clear();
        self.recurring = rows <= MAX_GRAPH_ROWS;
    }

    /// Adds a table with `per_row` values for each row, padded to the bucket, so that its address and
    /// those of later tables depend only on buckets.
    pub fn table<T: Pod>(&mut self, mut values: Vec<T>, per_row: usize, padding: T) -> Arg {
        values.resize(bucket(values.len() / per_row) * per_row, padding);
        Arg::Table(self.tables.push(&values))
    }

    /// Adds data of any size, and returns the offset by which a table can name it.
    pub fn pool<T: Pod>(&mut self, values: &[T]) -> i32 {
        self.pool.push(values) as i32
    }

    pub fn push(&mut self, launch: Launch) {
        self.launches.push(launch);
    }

    /// Starts this launch at once, outside any graph.
    pub fn run_now(&mut self, launch: Launch) -> Result<()> {
        self.push(launch);
        let recurring = std::mem::replace(&mut self.recurring, false);
        self.run()?;
        self.recurring = recurring;
        Ok(())
    }

    /// Makes `buffer` hold at least `bytes`, and returns its address. What it held may be lost.
    pub fn fit(&mut self, buffer: &mut Buffer, bytes: usize) -> Result<u64> {
        if buffer.bytes() < bytes {
            self.release()?;
            *buffer = Buffer::zeroed(&self.kernels.gpu.stream, bytes + bytes / 2)?;
        }
        Ok(buffer.address())
    }

    pub fn fit_output(&mut self, output: &mut Output, words: usize) -> Result<u64> {
        if output.words() < words {
            self.release()?;
            *output = Output::new(&self.kernels.gpu.stream, words + words / 2)?;
        }
        Ok(output.device.address())
    }

    /// Lets go of every address, so that a buffer can be freed.
    fn release(&mut self) -> Result<()> {
        self.recurring = false;
        self.run()?;
        self.kernels.gpu.stream.synchronize()?;
        self.seen.clear();
        Ok(())
    }

    /// Starts all that has been recorded, and does not wait for it.
    pub fn run(&mut self) -> Result<()> {
        let launches = std::mem::take(&mut self.launches);
        if launches.is_empty() {
            return Ok(());
        }
        let stream = self.kernels.gpu.stream.clone();
        stream.context().bind_to_thread()?;
        for Staged { words, buffer } in [&mut self.tables, &mut self.pool] {
            if buffer.bytes() < size_of_val(&words[..]) {
                *buffer = Buffer::zeroed(&stream, 2 * size_of_val(&words[..]))?;
                self.seen.clear();
            }
            buffer.write(0, words)?;
        }
        if !self.recurring {
            return self.launch(&launches);
        }

        let Some(index) = self.seen.iter().position(|(known, _)| *known == launches) else {
            self.launch(&launches)?;
            self.seen.truncate(MAX_GRAPHS - 1);
            self.seen.insert(0, (launches, None));
            return Ok(());
        };
        self.seen[..=index].rotate_right(1);
        let graph = match self.seen[0].1.take() {
            Some(graph) => graph,
            None => self.capture(&launches)?,
        };
        self.counts.replays += 1;
        Ok(self.seen[0].1.insert(graph).0.launch()?)
    }

    fn capture(&mut self, launches: &[Launch]) -> Result<Graph> {
        let stream = &self.kernels.gpu.stream;
        stream.begin_capture(sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)?;
        let launched = self.launch(launches);
        // Ended even after a failure, or the stream would stay in capture.
        let graph = stream.end_capture(sys::CUgraphInstantiate_flags(0));
        launched?;
        self.counts.captures += 1;
        graph?.map(Graph).ok_or_else(|| Error::Cuda("the CUDA driver captured no graph".into()))
    }

    fn launch(&self, launches: &[Launch]) -> Result<()> {
        let addresses = [&self.tables, &self.pool].map(|staged| staged.buffer.address());
        // SAFETY: `run` made the context current. `Cuda` checks every shape, token and block that it
        // records, and its buffers are replaced only after `release`.
        launches.iter().try_for_each(|launch| unsafe { self.kernels.launch(launch, addresses) })
    }
}
