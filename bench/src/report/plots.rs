//! One SVG for each section.

use std::ops::Range;

use anyhow::Result;
use plotters::{
    coord::Shift,
    prelude::*,
    style::text_anchor::{HPos, Pos, VPos},
};
use quicpath_app::measure::{
    pairs::{Better, Metric},
    text::{plain, with_prefix},
};

use crate::{
    catalog::{self, Scenario},
    probes::{RESIDENT, TOTAL_NANOS},
    results::{Comparison, Observation, Row, Section, distinct},
    server::PARTS,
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

/// A title, and its bars.
type Panel<'a> = (String, Vec<Bar<'a>>);

struct Bar<'a> {
    name: &'a str,
    /// Stacked from the left.
    parts: Vec<(f64, RGBColor)>,
    whisker: Option<[f64; 2]>,
    note: String,
}

pub(super) fn draw(scenario: &Scenario, section: &Section) -> Result<Option<String>> {
    let svg = if section.has_reading(TOTAL_NANOS) {
        let legend = Vec::from_iter(PARTS.into_iter().zip(COLOURS));
        let panels = observed(section, TOTAL_NANOS, "ns for each packet", &legend);
        bar_panels(&panels, &legend, None)
    } else if section.has_reading(RESIDENT) {
        bar_panels(&observed(section, RESIDENT, "resident MB", &[]), &[], None)
    } else if section.is_sweep() {
        sweep(scenario, section)
    } else if let (Some(&metric), [_, ..]) = (scenario.metrics.first(), &section.comparisons[..]) {
        let panels = section
            .rows()
            .into_iter()
            .map(|row| compared(scenario, &row, metric));
        bar_panels(&Vec::from_iter(panels), &[], Some(1.0))
    } else {
        return Ok(None);
    };
    svg.map(Some)
}

fn colour(contender: &str) -> RGBColor {
    match (contender, catalog::contender(contender)) {
        ("xdp" | "xdp-both", _) => COLOURS[0],
        ("uring", _) => COLOURS[1],
        ("uring-zc" | "uring-sqpoll", _) => COLOURS[6],
        ("nginx-tcp", _) => COLOURS[3],
        (_, Ok(it)) if it.is_quicpath() => COLOURS[2],
        (_, Ok(it)) if it.is_peer() => COLOURS[4],
        _ => GREY,
    }
}

fn compared<'a>(scenario: &Scenario, row: &Row<'a>, metric: Metric) -> Panel<'a> {
    let bar = |&comparison: &&'a Comparison| {
        let ratio = comparison.pairs.ratio(metric)?;
        Some(Bar {
            name: comparison.name(),
            parts: vec![(ratio.median, colour(&comparison.contender))],
            whisker: Some([ratio.q1, ratio.q3]),
            note: format!("{:.2}×", ratio.median),
        })
    };
    let case = Some(&row.label.text).filter(|text| !text.is_empty());
    let (case, baseline) = (case.unwrap_or(&scenario.name), row.baseline);
    let better = if metric.better() == Better::Less {
        "less"
    } else {
        "more"
    };
    let title = format!(
        "{case}: {} against {baseline} ({better} is better)",
        metric.title()
    );
    (title, row.comparisons.iter().filter_map(bar).collect())
}

/// A bar for each observation's `total`, which is made of these `parts` if there are any.
fn observed<'a>(
    section: &'a Section,
    total: &str,
    unit: &str,
    parts: &[(&str, RGBColor)],
) -> Vec<Panel<'a>> {
    let bar = |it: &'a Observation| {
        let (total, part) = (it.get(total)?, |&(name, colour)| {
            Some((it.get(name)?, colour))
        });
        Some(Bar {
            name: &it.contender,
            parts: match parts {
                [] => vec![(total, colour(&it.contender))],
                _ => parts.iter().filter_map(part).collect(),
            },
            whisker: None,
            note: plain(total),
        })
    };
    let panel = |case: &String| {
        let of_case = section
            .observations
            .iter()
            .filter(|it| it.label.text == *case);
        (format!("{case}: {unit}"), of_case.filter_map(bar).collect())
    };
    let cases = distinct(section.observations.iter().map(|it| &it.label.text));
    cases.into_iter().map(panel).collect()
}

/// Draws the legend, if there is one, and gives `draw` the rest.
fn canvas(
    height: u32,
    legend: &[(&str, RGBColor)],
    draw: impl FnOnce(Area<'_>) -> Result<()>,
) -> Result<String> {
    let (mut svg, top) = (String::new(), if legend.is_empty() { 0 } else { LEGEND });
    let root = SVGBackend::with_string(&mut svg, (WIDTH, top + height)).into_drawing_area();
    root.fill(&WHITE)?;
    let mut x = 12;
    for (name, colour) in legend {
        root.draw(&Rectangle::new([(x, 10), (x + 11, 21)], colour.filled()))?;
        root.draw(&Text::new(*name, (x + 15, 11), FONT))?;
        x += 32 + 6 * name.len() as i32;
    }
    draw(root.split_vertically(top).1)?;
    root.present()?;
    drop(root);
    Ok(svg)
}

fn bar_panels(
    panels: &[Panel<'_>],
    legend: &[(&str, RGBColor)],
    parity: Option<f64>,
) -> Result<String> {
    let height = |bars: &[Bar<'_>]| FRAME + ROW * bars.len() as u32;
    let whole = panels.iter().map(|(_, bars)| height(bars)).sum();
    canvas(whole, legend, |mut rest| {
        for (title, bars) in panels {
            let panel;
            (panel, rest) = rest.split_vertically(height(bars));
            draw_bars(&panel, title, bars, parity)?;
        }
        Ok(())
    })
}

fn draw_bars(area: &Area<'_>, title: &str, bars: &[Bar<'_>], parity: Option<f64>) -> Result<()> {
    let end = |bar: &Bar<'_>| match bar.whisker {
        Some([_, high]) => high,
        None => bar.parts.iter().map(|part| part.0).sum(),
    };
    let ends = bars.iter().map(end).filter(|end| end.is_finite());
    let longest = ends.fold(parity.unwrap_or(1.0), f64::max);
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
            let corners = [(x, y - 0.36), (x + length, y + 0.36)];
            plot.draw(&Rectangle::new(corners, colour.filled()))?;
            x += length;
        }
        if let Some([low, high]) = bar.whisker {
            let ends = [(low, y), (high, y)];
            plot.draw(&PathElement::new(ends, BLACK.stroke_width(2)))?;
        }
        for (text, x, offset, side) in [
            (bar.name, 0.0, -6, HPos::Right),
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
fn sweep(scenario: &Scenario, section: &Section) -> Result<String> {
    let (rows, metrics) = (section.rows(), &scenario.metrics);
    let points = Vec::from_iter(
        rows.iter()
            .filter_map(|row| Some((row.label.point.as_ref()?, row))),
    );
    let curves = distinct(points.iter().map(|((curve, _), _)| curve));
    let names = section
        .comparisons
        .iter()
        .flat_map(|it| [&*it.baseline, &it.contender]);
    let legend = Vec::from_iter(distinct(names).into_iter().map(|name| (name, colour(name))));
    canvas(PANEL * metrics.len() as u32, &legend, |area| {
        let mut panels = area.split_evenly((metrics.len(), curves.len())).into_iter();
        for &metric in metrics {
            for (&curve, panel) in curves.iter().zip(&mut panels) {
                let line = |&(name, colour)| {
                    let on_curve = points.iter().filter(|((other, _), _)| other == curve);
                    let values =
                        on_curve.filter_map(|((_, x), row)| Some((*x, value(row, name, metric)?)));
                    (values.collect(), colour)
                };
                let title = format!("{curve}: {}", metric.title());
                let (title, lines) = (
                    title.trim_start_matches(": "),
                    legend.iter().map(line).collect(),
                );
                draw_lines(&panel, title, &scenario.axis, metric, lines)?;
            }
        }
        Ok(())
    })
}

/// The baseline's median times the paired ratio, since a contender's own median has the drift in it.
fn value(row: &Row<'_>, contender: &str, metric: Metric) -> Option<f64> {
    let own = row.comparisons.iter().find(|it| it.contender == contender);
    let value = match metric.better() {
        _ if contender == row.baseline => row.of_baseline(metric)?,
        Better::Neither => metric.over(own?.pairs.contender())?,
        _ => row.of_baseline(metric)? * own?.pairs.ratio(metric)?.median,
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
    let Some((xs, ys)) = span(points().map(|it| it.0)).zip(span(points().map(|it| it.1))) else {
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
    (chart.configure_mesh().max_light_lines(0))
        .bold_line_style(GREY.mix(0.3))
        .label_style(FONT)
        .x_desc(axis)
        .x_label_formatter(&|&x| match axis {
            "bytes" => with_prefix(x, "B"),
            _ => plain(x),
        })
        .y_label_formatter(&|&y| match metric {
            Metric::PerServerCpu => plain(y),
            _ => metric.format(y),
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
