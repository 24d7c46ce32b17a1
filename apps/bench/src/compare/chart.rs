//! The comparison as an SVG bar chart: one panel for each row, scaled to its fastest contender.

use super::{Contender, Row};

const COLUMNS: usize = 3;
const PANEL: (usize, usize) = (330, 140);
const LONGEST_BAR: f64 = 160.0;

pub(super) fn chart(rows: &[Row]) -> String {
    let panels: Vec<String> = rows.iter().filter_map(panel).collect();
    let width = COLUMNS * PANEL.0 + 20;
    let height = panels.len().div_ceil(COLUMNS) * PANEL.1 + 50;
    let mut svg = format!(
        "<svg xmlns='http://www.w3.org/2000/svg' width='{width}' height='{height}' \
         font-family='sans-serif' font-size='12' fill='#1f2937'>\n\
         <rect width='100%' height='100%' fill='white'/>\n\
         <text x='20' y='28' font-size='15'>Speed relative to Selvage (longer is faster)</text>\n"
    );
    for (index, panel) in panels.iter().enumerate() {
        let x = 20 + index % COLUMNS * PANEL.0;
        let y = 50 + index / COLUMNS * PANEL.1;
        svg += &format!("<g transform='translate({x} {y})'>{panel}</g>\n");
    }
    svg + "</svg>\n"
}

fn panel(row: &Row) -> Option<String> {
    let ours = row.speed(Contender::Selvage)?;
    let contenders = [Contender::Selvage].into_iter().chain(Contender::PEERS);
    let bars: Vec<_> = contenders
        .filter_map(|who| Some((who, row.speed(who)? / ours)))
        .collect();
    let fastest = bars.iter().map(|bar| bar.1).fold(1.0, f64::max);
    let mut panel = format!("<text y='12' font-weight='bold'>{}</text>", row.name);
    for (line, &(who, speed)) in bars.iter().enumerate() {
        let (top, length) = (22 + line * 20, LONGEST_BAR * speed / fastest);
        let colour = match who {
            Contender::Selvage => "#0f766e",
            _ => "#b6bec9",
        };
        panel += &format!(
            "<text y='{base}'>{}</text><rect x='90' y='{top}' width='{length:.0}' height='15' fill='{colour}'/>\
             <text x='{:.0}' y='{base}'>{speed:.2}</text>",
            who.label(),
            length + 96.0,
            base = top + 12,
        );
    }
    (bars.len() > 1).then_some(panel)
}
