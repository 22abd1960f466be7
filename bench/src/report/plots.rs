//! One SVG for each section.

use std::ops::Range;

use anyhow::Result;
use plotters::{
    coord::Shift,
    prelude::*,
    style::text_anchor::{HPos, Pos, VPos},
};

use crate::{
    contender::Contender,
    metric::{Metric, plain, with_prefix},
    observe::{RESIDENT, TOTAL_NANOS},
    results::{Comparison, Observation, Section, baseline_median, distinct},
    scenario::Scenario,
    server::Part,
};

type Area<'a> = DrawingArea<SVGBackend<'a>, Shift>;

const WIDTH: u32 = 880;
const ROW: u32 = 22;
const FRAME: u32 = 70;
const PANEL: u32 = 250;
const LEGEND: u32 = 30;
const FONT: (&str, u32) = ("sans-serif", 15);
const GREY: RGBColor = RGBColor(150, 150, 150);
/// Okabe and Ito's colours, which colour-blind readers can tell apart.
const COLOURS: [RGBColor; 8] = [
    RGBColor(0, 114, 178),
    RGBColor(0, 158, 115),
    RGBColor(86, 180, 233),
    RGBColor(213, 94, 0),
    RGBColor(230, 159, 0),
    RGBColor(240, 228, 66),
    RGBColor(204, 121, 167),
    GREY,
];

struct Bar {
    name: String,
    /// Stacked from the left.
    parts: Vec<(f64, RGBColor)>,
    whisker: Option<[f64; 2]>,
    note: String,
}

pub(super) fn draw(section: &Section) -> Result<Option<String>> {
    let (steps, observations) = (section.steps(), &section.observations);
    let metrics = section.scenario.metrics();
    let svg = match section.scenario {
        _ if steps.is_empty() && observations.is_empty() => return Ok(None),
        Scenario::Breakdown => {
            let legend = Part::NAMES
                .iter()
                .map(|(_, name)| name.to_string())
                .zip(COLOURS)
                .collect();
            bar_panels(
                observed(observations, "ns for each packet", profile_bar),
                legend,
                None,
            )?
        }
        Scenario::Memory => bar_panels(
            observed(observations, "resident MB", memory_bar),
            Vec::new(),
            None,
        )?,
        _ if steps.is_empty() => return Ok(None),
        _ if section.is_sweep() => sweep(section)?,
        _ => {
            let panel = |step: &Vec<&Comparison>| {
                let (case, baseline) = (&step[0].label.text, step[0].baseline);
                let better = if metrics[0].is_time() { "less" } else { "more" };
                let title = format!(
                    "{} against {baseline} ({better} is better)",
                    metrics[0].title()
                );
                let bars = step
                    .iter()
                    .filter_map(|comparison| ratio_bar(comparison, metrics[0]));
                (
                    format!(
                        "{}: {title}",
                        if case.is_empty() {
                            section.scenario.to_string()
                        } else {
                            case.clone()
                        }
                    ),
                    bars.collect(),
                )
            };
            bar_panels(steps.iter().map(panel).collect(), Vec::new(), Some(1.0))?
        }
    };
    Ok(Some(svg))
}

fn colour(contender: Contender) -> RGBColor {
    match contender {
        Contender::Xdp | Contender::XdpBoth => COLOURS[0],
        Contender::Uring => COLOURS[1],
        Contender::UringZc | Contender::UringSqpoll => COLOURS[6],
        Contender::NginxTcp => COLOURS[3],
        _ if contender.is_quicpath() => COLOURS[2],
        _ if contender.peer().is_some() => COLOURS[4],
        _ => GREY,
    }
}

fn ratio_bar(comparison: &Comparison, metric: Metric) -> Option<Bar> {
    let [low, median, high] = comparison.ratio(metric)?;
    Some(Bar {
        name: comparison.name(),
        parts: vec![(median, colour(comparison.contender))],
        whisker: Some([low, high]),
        note: format!("{median:.2}×"),
    })
}

fn profile_bar(observation: &Observation) -> Option<Bar> {
    Some(Bar {
        name: observation.contender.to_string(),
        parts: Part::NAMES
            .iter()
            .filter_map(|(_, name)| observation.get(name))
            .zip(COLOURS)
            .collect(),
        whisker: None,
        note: plain(observation.get(TOTAL_NANOS)?),
    })
}

fn memory_bar(observation: &Observation) -> Option<Bar> {
    let size = observation.get(RESIDENT)?;
    Some(Bar {
        name: observation.contender.to_string(),
        parts: vec![(size, colour(observation.contender))],
        whisker: None,
        note: plain(size),
    })
}

fn observed(
    observations: &[Observation],
    unit: &str,
    bar: fn(&Observation) -> Option<Bar>,
) -> Vec<(String, Vec<Bar>)> {
    let panel = |case: &String| {
        let of_case = observations.iter().filter(|it| it.label.text == *case);
        (format!("{case}: {unit}"), of_case.filter_map(bar).collect())
    };
    distinct(observations.iter().map(|it| &it.label.text))
        .into_iter()
        .map(panel)
        .collect()
}

/// Draws the legend, if there is one, and gives `draw` the rest.
fn canvas(
    height: u32,
    legend: &[(String, RGBColor)],
    draw: impl FnOnce(Area<'_>) -> Result<()>,
) -> Result<String> {
    let (mut svg, top) = (String::new(), if legend.is_empty() { 0 } else { LEGEND });
    let root = SVGBackend::with_string(&mut svg, (WIDTH, top + height)).into_drawing_area();
    root.fill(&WHITE)?;
    let mut x = 12;
    for (name, colour) in legend {
        root.draw(&Rectangle::new([(x, 10), (x + 11, 21)], colour.filled()))?;
        root.draw(&Text::new(name.as_str(), (x + 15, 11), FONT))?;
        x += 32 + 6 * name.len() as i32;
    }
    draw(root.split_vertically(top).1)?;
    root.present()?;
    drop(root);
    Ok(svg)
}

fn bar_panels(
    panels: Vec<(String, Vec<Bar>)>,
    legend: Vec<(String, RGBColor)>,
    parity: Option<f64>,
) -> Result<String> {
    let height = |bars: &[Bar]| FRAME + ROW * bars.len() as u32;
    canvas(
        panels.iter().map(|(_, bars)| height(bars)).sum(),
        &legend,
        |mut rest| {
            for (title, bars) in &panels {
                let panel;
                (panel, rest) = rest.split_vertically(height(bars));
                draw_bars(&panel, title, bars, parity)?;
            }
            Ok(())
        },
    )
}

fn draw_bars(area: &Area<'_>, title: &str, bars: &[Bar], parity: Option<f64>) -> Result<()> {
    let end = |bar: &Bar| {
        bar.whisker
            .map_or(bar.parts.iter().map(|part| part.0).sum(), |[_, high]| high)
    };
    let longest = bars
        .iter()
        .map(end)
        .filter(|end| end.is_finite())
        .fold(parity.unwrap_or(1.0), f64::max);
    let rows = bars.len() as f64;
    let mut chart = ChartBuilder::on(area)
        .caption(title, (FONT.0, 18))
        .margin(10)
        .margin_left(110)
        .x_label_area_size(24)
        .build_cartesian_2d(0.0..longest * 1.1, 0.0..rows.max(1.0))?;
    (chart.configure_mesh().disable_y_mesh().max_light_lines(0))
        .bold_line_style(GREY.mix(0.3))
        .label_style(FONT)
        .x_label_formatter(&|&x| plain((x * 100.0).round() / 100.0))
        .draw()?;
    let aligned = |side| TextStyle::from(FONT).pos(Pos::new(side, VPos::Center));
    let plot = chart.plotting_area();
    for (row, bar) in bars.iter().enumerate() {
        let (y, mut x) = (rows - 0.5 - row as f64, 0.0);
        for &(length, colour) in &bar.parts {
            plot.draw(&Rectangle::new(
                [(x, y - 0.36), (x + length, y + 0.36)],
                colour.filled(),
            ))?;
            x += length;
        }
        if let Some([low, high]) = bar.whisker {
            plot.draw(&PathElement::new(
                [(low, y), (high, y)],
                BLACK.stroke_width(2),
            ))?;
        }
        for (text, x, offset, side) in [
            (&bar.name, 0.0, -6, HPos::Right),
            (&bar.note, end(bar), 6, HPos::Left),
        ] {
            let (x, y) = plot.map_coordinate(&(x, y));
            let (left, top) = area.get_base_pixel();
            area.draw_text(text, &aligned(side), (x - left + offset, y - top))?;
        }
    }
    if let Some(x) = parity {
        plot.draw(&PathElement::new([(x, 0.0), (x, rows)], BLACK.mix(0.5)))?;
    }
    Ok(())
}

/// A row of panels for each metric, and a column for each curve.
fn sweep(section: &Section) -> Result<String> {
    let (steps, metrics) = (section.steps(), section.scenario.metrics());
    let curve_of = |step: &Vec<&Comparison>| step[0].label.point.clone().unwrap_or_default();
    let curves = distinct(steps.iter().map(|step| curve_of(step).0));
    let others = section
        .comparisons
        .iter()
        .filter(|it| !it.is_control())
        .map(|it| it.contender);
    let contenders = distinct([steps[0][0].baseline].into_iter().chain(others));
    let legend: Vec<_> = contenders
        .iter()
        .map(|&it| (it.to_string(), colour(it)))
        .collect();
    canvas(PANEL * metrics.len() as u32, &legend, |area| {
        let panels = area.split_evenly((metrics.len(), curves.len()));
        let subjects = metrics
            .iter()
            .flat_map(|&metric| curves.iter().map(move |curve| (metric, curve)));
        for (panel, (metric, curve)) in panels.iter().zip(subjects) {
            let line = |&contender| {
                let on_curve = steps.iter().filter(|step| curve_of(step).0 == *curve);
                let points = on_curve
                    .filter_map(|step| Some((curve_of(step).1, value(step, contender, metric)?)));
                (points.collect(), colour(contender))
            };
            let title = format!(
                "{curve}{}{}",
                if curve.is_empty() { "" } else { ": " },
                metric.title()
            );
            draw_lines(
                panel,
                &title,
                section.scenario.axis(),
                metric,
                contenders.iter().map(line).collect(),
            )?;
        }
        Ok(())
    })
}

/// The baseline's median times the paired ratio, since a contender's own median has the drift in it.
fn value(step: &[&Comparison], contender: Contender, metric: Metric) -> Option<f64> {
    let (baseline, own) = (
        baseline_median(step, metric),
        step.iter().find(|it| it.contender == contender),
    );
    let value = if contender == step[0].baseline {
        baseline
    } else if metric.is_count() {
        own?.median(metric)
    } else {
        baseline * own?.ratio(metric)?[1]
    };
    Some(value).filter(|value| value.is_finite() && *value > 0.0)
}

type Line = (Vec<(f64, f64)>, RGBColor);

fn draw_lines(
    area: &Area<'_>,
    title: &str,
    axis: &str,
    metric: Metric,
    lines: Vec<Line>,
) -> Result<()> {
    let points = || lines.iter().flat_map(|(points, _)| points);
    let (Some(xs), Some(ys)) = (
        span(points().map(|point| point.0)),
        span(points().map(|point| point.1)),
    ) else {
        return Ok(());
    };
    let x_ticks = distinct(points().map(|point| point.0));
    let steps: &[f64] = match ys.end / ys.start {
        ..4.0 => &[1.0, 1.5, 2.0, 3.0, 4.0, 5.0, 7.0],
        ..200.0 => &[1.0, 2.0, 5.0],
        _ => &[1.0],
    };
    let y_ticks = (-9..12).flat_map(|power| steps.iter().map(move |step| step * 10f64.powi(power)));
    let y_ticks = y_ticks.filter(|tick| ys.contains(tick)).collect();
    let mut chart = ChartBuilder::on(area)
        .caption(title, (FONT.0, 17))
        .margin(8)
        .margin_right(18)
        .x_label_area_size(38)
        .y_label_area_size(if metric == Metric::Goodput { 84 } else { 60 })
        .build_cartesian_2d(
            xs.log_scale().with_key_points(x_ticks),
            ys.log_scale().with_key_points(y_ticks),
        )?;
    (chart
        .configure_mesh()
        .max_light_lines(0)
        .bold_line_style(GREY.mix(0.3)))
    .label_style(FONT)
    .x_desc(axis)
    .x_label_formatter(&|&x| {
        if axis == "bytes" {
            with_prefix(x, "B")
        } else {
            plain(x)
        }
    })
    .y_label_formatter(&|&y| {
        if metric == Metric::PerServerCpu {
            plain(y)
        } else {
            metric.format(y)
        }
    })
    .draw()?;
    for (points, colour) in lines {
        chart
            .draw_series(LineSeries::new(points, colour.filled().stroke_width(2)).point_size(3))?;
    }
    Ok(())
}

/// With a margin, on a logarithmic axis.
fn span(values: impl Iterator<Item = f64> + Clone) -> Option<Range<f64>> {
    Some(values.clone().reduce(f64::min)? / 1.25..values.reduce(f64::max)? * 1.25)
}
