//! The histogram of round-trip times, which only `quicpath serve` has.

use prometheus::proto::{Bucket, Histogram, Metric, MetricFamily, MetricType};
use serde_json::Value;

/// `None` if the report has no such section.
pub(crate) fn round_trips(report: &Value) -> Option<MetricFamily> {
    let paths = &report["paths"];
    let (mut buckets, mut samples) = (Vec::new(), 0);
    for (bound, count) in paths["rtt_samples_by_seconds"].as_object()? {
        samples += count.as_u64()?;
        // The encoder adds the bucket without an end.
        if let Some(bound) = bound.parse().ok().filter(|bound: &f64| bound.is_finite()) {
            let mut bucket = Bucket::default();
            bucket.set_upper_bound(bound);
            bucket.set_cumulative_count(samples);
            buckets.push(bucket);
        }
    }
    let mut histogram = Histogram::default();
    histogram.set_bucket(buckets);
    histogram.set_sample_count(samples);
    histogram.set_sample_sum(paths["rtt_sum_micros"].as_f64()? / 1e6);
    let mut metric = Metric::default();
    metric.set_histogram(histogram);

    let mut family = MetricFamily::default();
    family.set_name("quicpath_rtt_seconds".into());
    family.set_help(
        "Smoothed round-trip times of QUIC connections, sampled every 15 s and at their end."
            .into(),
    );
    family.set_field_type(MetricType::HISTOGRAM);
    family.set_metric(vec![metric]);
    Some(family)
}
