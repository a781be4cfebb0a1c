//! An answer, as a person reads it.

use std::io::{self, IsTerminal, Write};

use console::Style;
use game_engine::{Chunk, Event, FinishReason, Span};
use game_server::Reply;

/// Flagged text is underlined too, so that the cue does not rest on colour.
fn style(chunk: &Chunk) -> Style {
    match chunk {
        Chunk { flagged: true, .. } => Style::new().red().underlined(),
        Chunk { score: ..0.8, .. } => Style::new().yellow(),
        _ => Style::new().green(),
    }
}

/// Prints text as it is accepted, and then to standard error, its sources in `prompt` and a summary.
pub async fn show(mut reply: Reply, prompt: &str) -> anyhow::Result<()> {
    let mut out = io::stdout();
    let (mut chunks, mut finish) = (Vec::new(), None);
    while let Some(event) = reply.next_event().await.transpose()? {
        let (mut text, chunk) = match event {
            Event::Echo(echo) => (echo.text, None),
            Event::Delta(delta) => {
                finish = delta.finish;
                (delta.text, delta.chunk)
            }
        };
        if out.is_terminal() {
            text = printable(&text);
        }
        write!(out, "{}", chunk.as_ref().map_or_else(Style::new, style).apply_to(&text))?;
        out.flush()?;
        chunks.extend(chunk.map(|chunk| (text, chunk)));
    }
    writeln!(out)?;

    if chunks.iter().any(|(_, chunk)| chunk.sources.is_some()) {
        eprintln!();
        show_sources(&chunks, prompt);
        eprintln!();
    }
    if let Some(lowest) = chunks.iter().map(|(_, chunk)| chunk.score).reduce(f32::min) {
        let count = |test: fn(&Chunk) -> bool| chunks.iter().filter(|(_, chunk)| test(chunk)).count();
        eprintln!(
            "chunks: {}, retried: {}, flagged: {}, lowest score: {lowest:.2}{}",
            chunks.len(),
            count(|chunk| chunk.attempts > 1),
            count(|chunk| chunk.flagged),
            finish
                .and_then(|finish| finish.score)
                .map(|score| format!(", whole answer: {score:.2}"))
                .unwrap_or_default()
        );
    }
    reply.warnings(0).iter().for_each(|warning| eprintln!("Warning: {warning}."));
    match finish.map(|finish| finish.reason) {
        Some(FinishReason::Length) => eprintln!("The answer reached --max-tokens."),
        Some(FinishReason::ContentFilter) => eprintln!("The answer stopped before a flagged chunk."),
        _ => {}
    }
    Ok(())
}

/// A document could hold escape sequences, or make the model write them.
fn printable(text: &str) -> String {
    text.replace(|c: char| c.is_control() && c != '\n' && c != '\t', "\u{FFFD}")
}

/// Each stretch of the answer with one best source, and then that sentence of the prompt.
fn show_sources(chunks: &[(String, Chunk)], prompt: &str) {
    let best = |(_, chunk): &(String, Chunk)| Some(chunk.sources.as_ref()?.first()?.span);
    let line = |text: String| printable(&text.split_whitespace().collect::<Vec<_>>().join(" "));
    for stretch in chunks.chunk_by(|a, b| best(a) == best(b)) {
        let text = line(stretch.iter().map(|(text, _)| text.as_str()).collect());
        if let Some(Span { start, end, .. }) = best(&stretch[0]).filter(|_| !text.is_empty()) {
            let source = line(prompt.chars().skip(start).take(end - start).collect());
            eprintln!("{text}\n{}", Style::new().dim().for_stderr().apply_to(format!("  from: {source}")));
        }
    }
}
