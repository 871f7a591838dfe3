//! Prometheus's text format. The series of single objects are written only as the client reads
//! them, so a page for any number of queues is never whole in memory, and other requests are served
//! between its chunks.

use std::fmt::{Display, Write};
use std::sync::Arc;
use std::{iter, mem};

use crate::base::{Counter, LocalCounters};

const OBJECTS_PER_CHUNK: usize = 256;

/// Metrics that start with one of these keep their names on the detailed endpoint.
const NEVER_DETAILED: [&str; 3] = [
    "rabbitmq_build_info",
    "rabbitmq_identity_info",
    "rabbitmq_cluster_",
];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Endpoint {
    /// One series for each metric, summed over all objects.
    Aggregated,
    /// One series for each queue, exchange, connection or channel.
    PerObject,
    /// Per object too, but under other names, so that it can be scraped beside the aggregated one.
    Detailed,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Metric {
    kind: &'static str,
    name: &'static str,
    help: &'static str,
}

pub(crate) const fn gauge(name: &'static str, help: &'static str) -> Metric {
    Metric {
        kind: "gauge",
        name,
        help,
    }
}

pub(crate) const fn counter(name: &'static str, help: &'static str) -> Metric {
    Metric {
        kind: "counter",
        name,
        help,
    }
}

pub(crate) const fn histogram(name: &'static str, help: &'static str) -> Metric {
    Metric {
        kind: "histogram",
        name,
        help,
    }
}

/// A metric, and how to read it from one object.
pub(crate) type Level<T> = (Metric, fn(&T) -> u64);

pub(crate) type Labels<'a> = [(&'static str, &'a str)];

/// Something that has series of its own, such as a queue.
pub(crate) trait Object: Send + Sync + 'static {
    fn labels(&self) -> impl IntoIterator<Item = (&'static str, &str)>;
}

/// The answer to one scrape. Add metrics in the order in which they are to appear, and then call
/// [`into_chunks`](Self::into_chunks).
///
/// [`metric`](Self::metric) and [`single`](Self::single) write at once.
/// [`per_object`](Self::per_object) reads its objects only when their chunks are taken.
pub(crate) struct Page {
    pub(crate) endpoint: Endpoint,
    /// The start of the page, which is produced on demand.
    sections: Vec<Box<dyn Iterator<Item = String> + Send>>,
    /// What has been written since the last section.
    text: String,
    /// The metrics that the page has so far.
    declared: Vec<&'static str>,
}

impl Page {
    pub(crate) fn new(endpoint: Endpoint) -> Self {
        Self {
            endpoint,
            sections: Vec::new(),
            text: String::new(),
            declared: Vec::new(),
        }
    }

    pub(crate) fn is_aggregated(&self) -> bool {
        self.endpoint == Endpoint::Aggregated
    }

    /// Starts a metric, whose series must follow before the next.
    pub(crate) fn metric(&mut self, metric: Metric) -> Series<'_> {
        let name = self.declare(metric);
        Series {
            name,
            text: &mut self.text,
        }
    }

    /// A metric with one series and no labels.
    pub(crate) fn single(&mut self, metric: Metric, value: impl Display) {
        self.metric(metric).add(&[], value);
    }

    /// A series for each object that has a value. An aggregated page has none.
    pub(crate) fn per_object<T: Object, V: Display>(
        &mut self,
        metric: Metric,
        objects: &Arc<[T]>,
        read: impl Fn(&T) -> Option<V> + Send + 'static,
    ) {
        // RabbitMQ's families overlap, and Prometheus refuses a metric that comes twice.
        if self.is_aggregated() || self.declared.contains(&metric.name) {
            return;
        }
        let name = self.declare(metric);
        let objects = objects.clone();
        let chunks = (0..objects.len())
            .step_by(OBJECTS_PER_CHUNK)
            .map(move |start| {
                let mut text = String::new();
                for object in objects[start..].iter().take(OBJECTS_PER_CHUNK) {
                    if let Some(value) = read(object) {
                        write_series(&mut text, &name, object.labels(), value);
                    }
                }
                text
            });
        let text_so_far = mem::take(&mut self.text);
        self.sections
            .push(Box::new(iter::once(text_so_far).chain(chunks)));
    }

    /// Gauges for each object, or on an aggregated page their sums.
    pub(crate) fn levels<T: Object>(&mut self, objects: &Arc<[T]>, levels: &[Level<T>]) {
        for &(metric, read) in levels {
            if !self.is_aggregated() {
                self.per_object(metric, objects, move |object| Some(read(object)));
            } else if !self.declared.contains(&metric.name) {
                self.single(metric, objects.iter().map(read).sum::<u64>());
            }
        }
    }

    /// Counters for each object, or on an aggregated page those of `total`. A sum over the objects
    /// would fall when one was deleted, which a counter must not.
    pub(crate) fn counts<T: Object>(
        &mut self,
        objects: &Arc<[T]>,
        read_counters: fn(&T) -> LocalCounters,
        total: &LocalCounters,
        counts: &[(Metric, Counter)],
    ) {
        for &(metric, counter) in counts {
            if self.is_aggregated() {
                self.single(metric, total.get(counter));
            } else {
                self.per_object(metric, objects, move |object| {
                    Some(read_counters(object).get(counter))
                });
            }
        }
    }

    pub(crate) fn into_chunks(self) -> impl Iterator<Item = String> + Send {
        self.sections.into_iter().flatten().chain([self.text])
    }

    /// Writes a metric's `HELP` and `TYPE` lines, and returns its name on this page.
    fn declare(&mut self, Metric { kind, name, help }: Metric) -> String {
        self.declared.push(name);
        let is_renamed = self.endpoint == Endpoint::Detailed
            && !NEVER_DETAILED.iter().any(|prefix| name.starts_with(prefix));
        let name = if is_renamed {
            name.replacen('_', "_detailed_", 1)
        } else {
            name.to_owned()
        };
        _ = writeln!(self.text, "# HELP {name} {help}\n# TYPE {name} {kind}");
        name
    }
}

/// The series of one metric.
pub(crate) struct Series<'a> {
    name: String,
    text: &'a mut String,
}

impl Series<'_> {
    pub(crate) fn add(&mut self, labels: &Labels, value: impl Display) {
        write_series(self.text, &self.name, labels.iter().copied(), value);
    }

    /// `counts` has the observations of each bucket alone: one for each bound, then those above all
    /// of them.
    pub(crate) fn add_histogram(
        &mut self,
        labels: &Labels,
        bounds: &[impl Display],
        counts: &[u64],
        sum: impl Display,
    ) {
        let bounds = bounds
            .iter()
            .map(ToString::to_string)
            .chain(["+Inf".to_owned()]);
        let name = &self.name;
        let labels = || labels.iter().copied();
        let bucket_name = format!("{name}_bucket");
        let mut cumulative = 0;
        for (bound, count) in bounds.zip(counts) {
            cumulative += count;
            let bucket_labels = labels().chain([("le", &*bound)]);
            write_series(self.text, &bucket_name, bucket_labels, cumulative);
        }
        write_series(self.text, &format!("{name}_sum"), labels(), sum);
        write_series(self.text, &format!("{name}_count"), labels(), cumulative);
    }
}

fn write_series<'a>(
    text: &mut String,
    name: &str,
    labels: impl IntoIterator<Item = (&'static str, &'a str)>,
    value: impl Display,
) {
    text.push_str(name);
    let mut has_labels = false;
    for (label, value) in labels {
        text.push(if has_labels { ',' } else { '{' });
        has_labels = true;
        text.push_str(label);
        text.push_str("=\"");
        write_escaped(text, value);
        text.push('"');
    }
    if has_labels {
        text.push('}');
    }
    _ = writeln!(text, " {value}");
}

/// Writes a label's value, escaping backslashes, quotes and newlines.
fn write_escaped(text: &mut String, mut rest: &str) {
    while let Some(at) = memchr::memchr3(b'\\', b'"', b'\n', rest.as_bytes()) {
        text.push_str(&rest[..at]);
        text.push('\\');
        text.push(match rest.as_bytes()[at] {
            b'\n' => 'n',
            other => char::from(other),
        });
        rest = &rest[at + 1..];
    }
    text.push_str(rest);
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicUsize, Ordering};

    use super::*;

    const LENGTH: Level<String> = (gauge("rabbitmq_length", "Bytes"), |name| name.len() as u64);

    impl Object for String {
        fn labels(&self) -> impl IntoIterator<Item = (&'static str, &str)> {
            [("name", self.as_str())]
        }
    }

    fn series(page: Page) -> Vec<String> {
        page.into_chunks()
            .collect::<String>()
            .lines()
            .filter(|line| !line.starts_with('#'))
            .map(Into::into)
            .collect()
    }

    #[test]
    fn level_is_summed_labelled_or_renamed_and_comes_once() {
        let names = ["a".to_owned(), "é\"\\\n".to_owned()].into();
        let of = |endpoint| {
            let mut page = Page::new(endpoint);
            page.levels(&names, &[LENGTH, LENGTH]);
            series(page)
        };
        assert_eq!(of(Endpoint::Aggregated), ["rabbitmq_length 6"]);
        assert_eq!(
            of(Endpoint::PerObject),
            [
                r#"rabbitmq_length{name="a"} 1"#,
                r#"rabbitmq_length{name="é\"\\\n"} 5"#
            ]
        );
        assert_eq!(
            of(Endpoint::Detailed)[0],
            r#"rabbitmq_detailed_length{name="a"} 1"#
        );
    }

    #[test]
    fn histogram_is_cumulative() {
        let mut page = Page::new(Endpoint::Aggregated);
        page.metric(histogram("h", "Sizes"))
            .add_histogram(&[], &[0.5, 1.0], &[1, 0, 2], 9);
        let buckets = [
            r#"h_bucket{le="0.5"} 1"#,
            r#"h_bucket{le="1"} 1"#,
            r#"h_bucket{le="+Inf"} 3"#,
        ];
        assert_eq!(
            series(page),
            [&buckets[..], &["h_sum 9", "h_count 3"]].concat()
        );
    }

    #[test]
    fn objects_are_read_only_as_their_chunks_are_taken() {
        static READS: AtomicUsize = AtomicUsize::new(0);
        let names: Arc<[String]> = (0..1000).map(|number| number.to_string()).collect();
        let mut page = Page::new(Endpoint::PerObject);
        page.per_object(LENGTH.0, &names, |_| {
            Some(READS.fetch_add(1, Ordering::Relaxed))
        });
        let mut chunks = page.into_chunks();
        chunks.nth(1);
        assert_eq!(READS.load(Ordering::Relaxed), OBJECTS_PER_CHUNK);
        assert_eq!(
            chunks.collect::<String>().lines().count(),
            names.len() - OBJECTS_PER_CHUNK
        );
    }
}
