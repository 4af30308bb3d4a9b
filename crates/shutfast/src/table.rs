//! Prints rows in aligned columns.

use shutfast_api::Error;

use crate::output::print_line;

pub fn print_table<const N: usize>(titles: [&str; N], rows: &[[String; N]]) -> Result<(), Error> {
    let titles = titles.map(String::from);
    let lines = || std::iter::once(&titles).chain(rows);
    let width_of = |column: usize| lines().map(|line| line[column].chars().count()).max();
    let widths: [_; N] = std::array::from_fn(|column| width_of(column).unwrap_or(0));
    for line in lines() {
        let cells = line.iter().zip(widths);
        let padded: Vec<_> = cells
            .map(|(cell, width)| format!("{cell:<width$}"))
            .collect();
        print_line(padded.join("  ").trim_end())?;
    }
    Ok(())
}
