use plotters::prelude::*;

use super::report::{Figures, Set};

const COLOURS: [RGBColor; 4] =
    [RGBColor(0, 114, 178), RGBColor(213, 94, 0), RGBColor(0, 158, 115), RGBColor(204, 121, 167)];

/// Accuracy, or ROUGE-1 where nothing is labelled, against the swept setting, as SVG. `None` if there is neither.
pub fn sweep(set: &Set, key: &str) -> anyhow::Result<Option<String>> {
    let labelled = set.runs[0].accuracy.right.is_some();
    let value =
        |run: &Figures| Some(100.0 * f64::from(if labelled { run.accuracy.right? } else { run.rouge[0]? }));
    let Some(plain) = value(&set.runs[0]) else { return Ok(None) };
    let point = |run: &Figures| {
        let (name, x) = run.point.clone()?;
        Some((name, x, value(run)?, 100.0 * f64::from(run.accuracy.interval.unwrap_or(0.0))))
    };
    let points: Vec<_> = set.runs.iter().filter_map(point).collect();
    let range = |values: Vec<f64>| {
        let (low, high) =
            values.iter().fold((f64::MAX, f64::MIN), |(low, high), &x| (low.min(x), high.max(x)));
        let margin = ((high - low) * 0.08).max(0.01);
        low - margin..high + margin
    };
    let xs = range(points.iter().map(|point| point.1).collect());
    let ys =
        range(points.iter().flat_map(|&(_, _, y, error)| [y - error, y + error]).chain([plain]).collect());

    let mut svg = String::new();
    {
        let area = SVGBackend::with_string(&mut svg, (640, 400)).into_drawing_area();
        area.fill(&WHITE)?;
        let mut builder = ChartBuilder::on(&area);
        builder
            .caption(&set.file.name, ("sans-serif", 18))
            .margin(16)
            .x_label_area_size(44)
            .y_label_area_size(56);
        let mut chart = builder.build_cartesian_2d(xs.clone(), ys)?;
        let y_name = if labelled { "Right (%), with the 95% interval of the gain" } else { "ROUGE-1" };
        chart
            .configure_mesh()
            .max_light_lines(0)
            .bold_line_style(BLACK.mix(0.1))
            .label_style(("sans-serif", 14))
            .x_desc(key)
            .y_desc(y_name)
            .draw()?;
        let mut lines = vec![("off", vec![(xs.start, plain), (xs.end, plain)], RGBColor(110, 110, 110))];
        for (points, &colour) in points.chunk_by(|a, b| a.0 == b.0).zip(COLOURS.iter().cycle()) {
            let bar = |&(_, x, y, error): &(_, f64, f64, f64)| {
                ErrorBar::new_vertical(x, y - error, y, y + error, colour.filled(), 8)
            };
            chart.draw_series(points.iter().map(bar))?;
            lines.push((&points[0].0, points.iter().map(|point| (point.1, point.2)).collect(), colour));
        }
        for (name, line, colour) in lines {
            let style = colour.stroke_width(2);
            chart
                .draw_series(LineSeries::new(line, style))?
                .label(name)
                .legend(move |(x, y)| PathElement::new([(x, y), (x + 18, y)], style));
        }
        chart
            .configure_series_labels()
            .position(SeriesLabelPosition::LowerLeft)
            .label_font(("sans-serif", 14))
            .background_style(WHITE.mix(0.8))
            .draw()?;
        area.present()?;
    }
    Ok(Some(svg))
}
