//! Attention mass per span. The card sums over each span, and the host scales those sums to the
//! head's mass on the context, which its statistics hold.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use game_core::HeadStats;

use super::Gpu;
use super::kernel::{Arg, Kernel, Launch, WARP};
use super::memory::Output;
use super::plan::RowData;
use super::queue::Queue;
use crate::{Batch, Geometry, Result};

/// Blocks of four warps that share one probe's spans.
const BLOCKS_PER_PROBE: usize = 8;

/// One head of one row, as in `cuda/probe.cuh`.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Record {
    row: i32,
    head: i32,
    table: i32,
    edit: i32,
    /// The keys that it sees.
    first_key: i32,
    end_key: i32,
    /// Where its spans' edges are in the pool.
    edges: i32,
    spans: i32,
    /// Where its sums go.
    out: i32,
}

pub struct Probes {
    columns: usize,
    /// For each layer, where its records are, if it has any.
    lists: Vec<Option<Arg>>,
    /// For each record, its head's place among the step's statistics, and its masses.
    places: Vec<(usize, Range<usize>)>,
    sums: Output,
    pub masses: Vec<f32>,
}

impl Probes {
    pub fn new(gpu: &Gpu) -> Result<Self> {
        Ok(Self {
            columns: gpu.multiprocessors,
            lists: Vec::new(),
            places: Vec::new(),
            sums: Output::new(&gpu.stream, 1 << 16)?,
            masses: Vec::new(),
        })
    }

    /// Adds the batch's probes to the step's data.
    pub fn begin(
        &mut self,
        queue: &mut Queue,
        geometry: &Geometry,
        batch: &Batch,
        data: &[RowData],
    ) -> Result<()> {
        let mut layers = vec![Vec::new(); geometry.layers()];
        self.places.clear();
        for (segment, rows) in batch.segments() {
            let Some(probe) = &segment.probe else { continue };
            let edges = queue.pool(&probe.edges.iter().map(|&edge| edge as i32).collect::<Vec<_>>());
            for (row, &head) in rows.clone().flat_map(|row| probe.heads.iter().map(move |head| (row, head))) {
                let Some((_, place)) = batch.probe(row, head) else { continue };
                let (layer, position) = (head / geometry.heads, batch.place(row).1);
                let RowData { table, edit, stats } = data[row];
                layers[layer].push(Record {
                    row: row as i32,
                    head: (head % geometry.heads) as i32,
                    table,
                    edit,
                    first_key: geometry.first_visible(layer, position) as i32,
                    end_key: position as i32 + 1,
                    edges,
                    spans: place.len() as i32,
                    out: place.start as i32,
                });
                self.places.push((stats as usize * geometry.layers() * geometry.heads + head, place));
            }
        }
        let list = |records: Vec<Record>| {
            (!records.is_empty()).then(|| {
                let list = vec![[queue.pool(&records), records.len() as i32]];
                queue.table(list, 1, [0; 2])
            })
        };
        self.lists = layers.into_iter().map(list).collect();
        self.masses.resize(batch.masses_len(), 0.0);
        queue.fit_output(&mut self.sums, self.masses.len()).map(drop)
    }

    /// `shared` are the arguments that every attention kernel starts with.
    pub fn launch(&mut self, queue: &mut Queue, layer: usize, shared: &[Arg]) {
        let Some(list) = self.lists[layer] else { return };
        let (grid, args) =
            ([self.columns, BLOCKS_PER_PROBE], [shared, &[list, Arg::from(&self.sums.device)]].concat());
        queue.push(Launch::Kernel { kernel: Kernel::Probe, grid, threads: 4 * WARP, args });
    }

    /// Goes with each fetch of the step's `stats`.
    pub fn fetch(&mut self, stats: &[HeadStats]) -> Result<()> {
        self.sums.owed = self.masses.len();
        self.sums.fetch()?;
        let sums: &[f32] = bytemuck::cast_slice(self.sums.host());
        for (head, place) in &self.places {
            let (sums, masses) = (&sums[place.clone()], &mut self.masses[place.clone()]);
            // A window may hide every span.
            let highest = sums.iter().copied().fold(f32::MIN, f32::max);
            masses.iter_mut().zip(sums).for_each(|(mass, sum)| *mass = (sum - highest).exp());
            let factor = stats[*head].context / masses.iter().sum::<f32>().max(1.0);
            masses.iter_mut().for_each(|mass| *mass *= factor);
        }
        Ok(())
    }
}
