//! Numbers and tables, as the reports show them.

use comfy_table::{CellAlignment, ColumnConstraint, Table, presets};

/// How a table is drawn.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Style {
    /// Without lines.
    Plain,
    /// With Markdown's.
    Markdown,
}

/// Nothing if there are no rows. A column that is empty throughout is left out, and those with
/// their index in `numbers` are aligned to the right.
pub fn table(style: Style, head: &[&str], numbers: &[usize], rows: &[Vec<String>]) -> String {
    if rows.is_empty() {
        return String::new();
    }
    let mut table = Table::new();
    table.set_header(head).add_rows(rows);
    table.load_style(match style {
        Style::Plain => presets::NOTHING,
        Style::Markdown => presets::ASCII_MARKDOWN,
    });
    for column in table.column_iter_mut() {
        let mut cells = rows.iter().filter_map(|row| row.get(column.index));
        if cells.all(String::is_empty) {
            column.set_constraint(ColumnConstraint::Hidden);
        }
        if numbers.contains(&column.index) {
            column.set_cell_alignment(CellAlignment::Right);
        }
        if style == Style::Plain {
            column.set_padding((0, 2));
        }
    }
    table.trim_fmt()
}

/// Three significant digits, or a whole number with its thousands grouped.
pub fn plain(value: f64) -> String {
    if value.abs() < 99.95 && value.fract() != 0.0 {
        return three_digits(value);
    }
    let mut text = format!("{value:.0}");
    let first_digit = usize::from(value < 0.0);
    for at in (first_digit + 1..text.len()).rev().skip(2).step_by(3) {
        text.insert(at, ',');
    }
    text
}

/// With three digits, such as `1.25 GB` or `61.0 µs`.
pub fn with_prefix(value: f64, unit: &str) -> String {
    let factors = [1e9, 1e6, 1e3, 1.0, 1e-3, 1e-6];
    let mut prefixes = factors.into_iter().zip(["G", "M", "k", "", "m", "µ"]);
    let fitting = prefixes.find(|(factor, _)| value >= 0.9995 * factor);
    let (factor, prefix) = fitting.unwrap_or((1e-9, "n"));
    format!("{} {prefix}{unit}", three_digits(value / factor))
}

fn three_digits(value: f64) -> String {
    let decimals = usize::from(value.abs() < 99.95) + usize::from(value.abs() < 9.995);
    format!("{value:.decimals$}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_keep_three_digits() {
        let texts = [0.0, 2.0, 1.234, 12.34, 123.4].map(plain);
        assert_eq!(texts, ["0", "2", "1.23", "12.3", "123"]);
        let texts = [1234.5678, -123_456.0, 1_234_567.0].map(plain);
        assert_eq!(texts, ["1,235", "-123,456", "1,234,567"]);
        assert_eq!(with_prefix(2.5e9, "bit/s"), "2.50 Gbit/s");
        assert_eq!(with_prefix(61.2e-6, "s"), "61.2 µs");
    }

    #[test]
    fn an_empty_column_is_left_out() {
        let rows = [["x", "", "1"].map(String::from).into()];
        let text = table(Style::Markdown, &["a", "b", "ccc"], &[2], &rows);
        assert_eq!(text, "| a | ccc |\n|---|-----|\n| x |   1 |");
    }
}
