//! Results for people and for other programs. Each command makes one `Document`, which renders as
//! text, Markdown, SVG or a web page.

mod chart;
mod description;
mod document;
mod hdr_log;
mod origin;
mod progress;
mod summary;
mod trend;
pub mod units;

pub use chart::{Axis, BarChart, Chart, LineChart, Series};
pub use description::{describe, describe_rounds};
pub use document::{Document, Table};
pub use hdr_log::HdrLog;
pub use origin::Origin;
pub use progress::Progress;
pub use summary::summarise;
pub use trend::Trend;
