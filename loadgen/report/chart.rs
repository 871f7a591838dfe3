//! Line and bar charts in SVG, with no script, font or style sheet to fetch.

use maud::{Markup, html};

const WIDTH: f64 = 860.0;
const RIGHT: f64 = WIDTH - 40.0;
const LEGEND_COLUMNS: usize = 4;
const GRID: &str = "#d8dee4";
const COLOURS: [&str; 10] = [
    "#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#6f42c1", "#8c564b",
    "#7f7f7f", "#111111",
];

pub enum Chart {
    Line(LineChart),
    Bar(BarChart),
}

pub struct LineChart {
    pub title: String,
    pub x: Axis,
    pub y: Axis,
    pub series: Vec<Series>,
}

#[derive(Clone)]
pub struct Series {
    pub name: String,
    pub points: Vec<(f64, f64)>,
}

pub struct Axis {
    pub title: &'static str,
    pub is_logarithmic: bool,
    pub label: fn(f64) -> String,
}

/// Groups of bars, one of each colour.
pub struct BarChart {
    pub title: String,
    pub names: Vec<String>,
    pub groups: Vec<(String, Vec<Bar>)>,
}

/// A length and its caption.
pub type Bar = (f64, String);

impl Chart {
    pub fn to_svg(&self) -> Markup {
        match self {
            Self::Line(chart) => chart.to_svg(),
            Self::Bar(chart) => chart.to_svg(),
        }
    }
}

impl LineChart {
    fn to_svg(&self) -> Markup {
        let names: Vec<_> = self
            .series
            .iter()
            .map(|series| series.name.as_str())
            .collect();
        let left = 90.0;
        let top = plot_top(names.len());
        let bottom = top + 280.0;
        let points = || self.series.iter().flat_map(|series| &series.points);
        let x = Scale::fit(
            self.x.is_logarithmic,
            points().map(|point| point.0),
            left,
            RIGHT,
        );
        let y = Scale::fit(
            self.y.is_logarithmic,
            points().map(|point| point.1),
            bottom,
            top,
        );
        let plot = html! {
            @for &tick in &x.ticks {
                line x1=(x.place(tick)) x2=(x.place(tick)) y1=(top) y2=(bottom) stroke=(GRID) {}
                text x=(x.place(tick)) y=(bottom + 18.0) text-anchor="middle" { ((self.x.label)(tick)) }
            }
            @for &tick in &y.ticks {
                line x1=(left) x2=(RIGHT) y1=(y.place(tick)) y2=(y.place(tick)) stroke=(GRID) {}
                text x=(left - 8.0) y=(y.place(tick) + 4.0) text-anchor="end" { ((self.y.label)(tick)) }
            }
            text x=((left + RIGHT) / 2.0) y=(bottom + 40.0) text-anchor="middle" { (self.x.title) }
            text transform={ "translate(18," ((top + bottom) / 2.0) ") rotate(-90)" } text-anchor="middle" {
                (self.y.title)
            }
            @for (series, colour) in self.series.iter().zip(COLOURS.iter().cycle()) {
                polyline fill="none" stroke=(colour) stroke-width="2"
                    points={ @for point in &series.points { (x.place(point.0)) "," (y.place(point.1)) " " } } {}
                @for point in series.points.iter().filter(|_| series.points.len() <= 100) {
                    circle cx=(x.place(point.0)) cy=(y.place(point.1)) r="2.5" fill=(colour) {
                        title { (series.name) ": " ((self.x.label)(point.0)) ", " ((self.y.label)(point.1)) }
                    }
                }
            }
        };
        frame(&self.title, &names, bottom + 54.0, plot)
    }
}

impl BarChart {
    fn to_svg(&self) -> Markup {
        const BAR: f64 = 15.0;
        let names: Vec<_> = self.names.iter().map(String::as_str).collect();
        let left = 140.0;
        let top = plot_top(names.len());
        let group_height = BAR * names.len() as f64 + 10.0;
        let longest = self
            .groups
            .iter()
            .flat_map(|(_, bars)| bars)
            .map(|bar| bar.0)
            .fold(f64::MIN_POSITIVE, f64::max);
        let plot = html! {
            @for (row, (name, bars)) in self.groups.iter().enumerate() {
                @let y = top + row as f64 * group_height;
                text x=(left - 10.0) y=(y + group_height / 2.0 - 1.0) text-anchor="end" { (name) }
                @for (index, ((length, caption), colour)) in bars.iter().zip(COLOURS.iter().cycle()).enumerate() {
                    @let (y, width) = (y + index as f64 * BAR, (length / longest * (RIGHT - left - 120.0)).ceil());
                    rect x=(left) y=(y) width=(width) height=(BAR - 2.0) fill=(colour) {}
                    text x=(left + width + 6.0) y=(y + 11.0) font-size="12" { (caption) }
                }
            }
        };
        frame(
            &self.title,
            &names,
            top + self.groups.len() as f64 * group_height + 6.0,
            plot,
        )
    }
}

fn plot_top(legend_entries: usize) -> f64 {
    52.0 + 20.0 * legend_entries.div_ceil(LEGEND_COLUMNS) as f64
}

/// Puts a background, a title and a legend around a plot.
fn frame(title: &str, names: &[&str], height: f64, plot: Markup) -> Markup {
    html! {
        svg xmlns="http://www.w3.org/2000/svg" width=(WIDTH) height=(height) viewBox={ "0 0 " (WIDTH) " " (height) }
            role="img" aria-label=(title) font-family="system-ui, sans-serif" font-size="13" fill="#1f2328" {
            rect width="100%" height="100%" fill="#fff" {}
            text x="12" y="24" font-size="16" font-weight="600" { (title) }
            @for (index, (name, colour)) in names.iter().zip(COLOURS.iter().cycle()).enumerate() {
                @let (x, y) = (12 + index % LEGEND_COLUMNS * 210, 40 + index / LEGEND_COLUMNS * 20);
                rect x=(x) y=(y) width="12" height="12" fill=(colour) {}
                text x=(x + 18) y=(y + 11) { (name) }
            }
            (plot)
        }
    }
}

/// Maps values to pixels. It runs from its first tick to its last, which are round numbers.
struct Scale {
    is_logarithmic: bool,
    ticks: Vec<f64>,
    from: f64,
    to: f64,
}

impl Scale {
    fn fit(is_logarithmic: bool, values: impl Iterator<Item = f64>, from: f64, to: f64) -> Self {
        let range = values
            .filter(|&value| value > 0.0)
            .map(|value| (value, value));
        let (least, most) = range
            .reduce(|a, b| (a.0.min(b.0), a.1.max(b.1)))
            .unwrap_or((1.0, 1.0));
        let ticks = if is_logarithmic {
            let first = least.log10().floor() as i32;
            let last = ((most.log10() - 1e-6).ceil() as i32).max(first + 1);
            (first..=last).map(|power| 10f64.powi(power)).collect()
        } else {
            let unit = 10f64.powf((most / 6.0).log10().floor());
            let step = [1.0, 2.0, 5.0]
                .into_iter()
                .find(|step| most / (step * unit) <= 6.0)
                .unwrap_or(10.0)
                * unit;
            (0..=(most / step).ceil() as u32)
                .map(|index| f64::from(index) * step)
                .collect()
        };
        Self {
            is_logarithmic,
            ticks,
            from,
            to,
        }
    }

    fn place(&self, value: f64) -> f64 {
        let first = self.ticks[0];
        let last = self.ticks[self.ticks.len() - 1];
        let share = if self.is_logarithmic {
            (value.max(first) / first).log(last / first)
        } else {
            value / last
        };
        ((self.from + share * (self.to - self.from)) * 10.0).round() / 10.0
    }
}
