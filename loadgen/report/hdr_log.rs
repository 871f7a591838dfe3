//! Latencies in HdrHistogram's interval log format, written as they come so that a long run keeps
//! none in memory.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::Path;
use std::time::{Duration, SystemTime};

use anyhow::Result;
use hdrhistogram::serialization::V2DeflateSerializer;
use hdrhistogram::serialization::interval_log::{IntervalLogWriterBuilder, Tag};

use crate::engine::Sample;

pub struct HdrLog {
    file: BufWriter<File>,
    has_header: bool,
}

impl HdrLog {
    pub fn create(path: &Path) -> io::Result<Self> {
        Ok(Self {
            file: BufWriter::new(File::create(path)?),
            has_header: false,
        })
    }

    pub fn write(&mut self, sample: &Sample) -> Result<()> {
        let start = Duration::from_nanos(sample.start);
        let length = Duration::from_nanos(sample.length);
        let mut builder = IntervalLogWriterBuilder::new();
        builder.with_max_value_divisor(1e6);
        if !std::mem::replace(&mut self.has_header, true) {
            let began = SystemTime::now() - start - length;
            builder
                .add_comment("lepus-loadgen: values in nanoseconds")
                .with_start_time(began)
                .with_base_time(began);
        }
        let mut serializer = V2DeflateSerializer::new();
        let mut log = builder.begin_log_with(&mut self.file, &mut serializer)?;
        let load = if sample.load == 0 { "" } else { "background-" };
        for (kind, latencies) in [
            ("end-to-end", &sample.end_to_end),
            ("confirm", &sample.confirm),
        ] {
            let overall = latencies.overall();
            let levels = latencies
                .by_priority()
                .iter()
                .enumerate()
                .filter(|_| latencies.by_priority().len() > 1);
            let levels = levels.map(|(priority, histogram)| {
                (format!("{load}{kind}-priority-{priority}"), histogram)
            });
            for (tag, histogram) in [(format!("{load}{kind}"), &overall)]
                .into_iter()
                .chain(levels)
            {
                if !histogram.is_empty() {
                    log.write_histogram(histogram, start, length, Tag::new(&tag))?;
                }
            }
        }
        Ok(self.file.flush()?)
    }
}
