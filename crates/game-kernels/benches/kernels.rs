//! The tuned kernels beside candle's, on SmolLM2-360M's shapes. Product counters are in FLOP.

use candle_core::{DType, Device, Tensor};
use divan::Bencher;
use divan::counter::ItemsCount;
use game_kernels::{BLOCK_SIZE, Batch, Cpu, Geometry, Isa, Ops, Precision, Rope, Row, Segment, Weights};

const INPUTS: usize = 960;
const OUTPUTS: usize = 5120;
/// As in a model, the weights must outgrow the processor's caches.
const LAYERS: usize = 32;
const ROWS: [usize; 4] = [1, 8, 64, 512];

fn main() {
    divan::Divan::default().sample_count(7).sample_size(1).config_with_args().main();
}

fn fill(first: usize, values: &mut [f32]) {
    values.iter_mut().enumerate().for_each(|(i, x)| *x = ((first + i) * 37 % 101) as f32 / 101.0 - 0.5);
}

fn cpu(precision: Precision, blocks: usize) -> Cpu {
    let rope = Rope { frequencies: vec![0.5; 32], long_frequencies: None, scale: 1.0 };
    let geometry =
        Geometry { heads: 15, kv_heads: 5, head_dim: 64, windows: vec![None; LAYERS], rope, norm_eps: 1e-5 };
    Cpu::new(Isa::best(), precision, geometry, blocks).unwrap()
}

/// Measures from inside the thread pool, where the engine runs.
fn in_pool(bencher: Bencher, mut task: impl FnMut() + Send) {
    bencher.bench_local(|| rayon::scope(|_| task()));
}

fn product(bencher: Bencher, precision: Precision, rows: usize) {
    let mut cpu = cpu(precision, 1);
    let read = |first, values: &mut [f32]| {
        fill(first, values);
        Ok(())
    };
    let weights = Weights { rows: OUTPUTS, columns: INPUTS, bias: None, gated: false, read: &read };
    let matrices: Vec<_> = (0..LAYERS).map(|_| cpu.matrix(&weights).unwrap()).collect();
    let [mut x, mut out]: [<Cpu as Ops>::Rows; 2] = Default::default();
    fill(0, x.reshape(rows, INPUTS));
    in_pool(bencher.counter(flops(rows)), || {
        matrices.iter().for_each(|matrix| cpu.linear(&x, matrix, &mut out).unwrap())
    });
}

fn candle_product(bencher: Bencher, dtype: DType, rows: usize) {
    let tensor = |rows| {
        let mut values = vec![0.0; rows * INPUTS];
        fill(0, &mut values);
        Tensor::from_vec(values, (rows, INPUTS), &Device::Cpu).unwrap().to_dtype(dtype).unwrap()
    };
    let (x, matrices) = (tensor(rows), [OUTPUTS; LAYERS].map(|rows| tensor(rows).t().unwrap()));
    bencher
        .counter(flops(rows))
        .bench_local(|| matrices.iter().for_each(|matrix| drop(x.matmul(matrix).unwrap())));
}

fn flops(rows: usize) -> ItemsCount {
    ItemsCount::new(2 * rows * INPUTS * OUTPUTS * LAYERS)
}

#[divan::bench(args = ROWS)]
fn product_f32(bencher: Bencher, rows: usize) {
    product(bencher, Precision::F32, rows);
}

#[divan::bench(args = ROWS)]
fn product_bf16(bencher: Bencher, rows: usize) {
    product(bencher, Precision::Bf16, rows);
}

#[divan::bench(args = ROWS)]
fn product_int8(bencher: Bencher, rows: usize) {
    product(bencher, Precision::Int8, rows);
}

#[divan::bench(args = ROWS)]
fn candle_f32(bencher: Bencher, rows: usize) {
    candle_product(bencher, DType::F32, rows);
}

#[divan::bench(args = ROWS)]
fn candle_bf16(bencher: Bencher, rows: usize) {
    candle_product(bencher, DType::BF16, rows);
}

/// Arguments are (queries, keys).
#[divan::bench(args = [(1, 512), (1, 8000), (8, 512), (256, 512), (64, 8000)])]
fn attention(bencher: Bencher, (queries, keys): (usize, usize)) {
    let blocks: Vec<_> = (0..keys.div_ceil(BLOCK_SIZE) as u32).collect();
    let mut cpu = cpu(Precision::Bf16, blocks.len());
    let [mut qkv, mut out]: [<Cpu as Ops>::Rows; 2] = Default::default();
    let mut batch = Batch::default();
    for rows in [keys, queries] {
        batch.clear();
        let segment = Segment {
            start: keys - rows,
            context_len: keys - 8,
            blocks: blocks.clone(),
            ..Segment::default()
        };
        batch.push(segment, vec![Row { stats: rows <= 8, ..Row::default() }; rows]);
        fill(0, qkv.reshape(rows, 25 * 64));
        cpu.begin(&batch).unwrap();
        (0..LAYERS).for_each(|layer| cpu.store(layer, &batch, None, &mut qkv).unwrap());
    }
    let all: Vec<_> = (0..queries).collect();
    let flops = ItemsCount::new(4 * queries * (keys - queries / 2) * INPUTS * LAYERS);
    in_pool(bencher.counter(flops), || {
        (0..LAYERS).for_each(|layer| cpu.attend(layer, &batch, &all, &qkv, &mut out).unwrap())
    });
}
