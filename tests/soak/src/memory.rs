//! Decides whether memory is flat.

use anyhow::{Result, ensure};

/// With fewer rests, the server's caches are still filling.
const FEWEST_SAMPLES: usize = 18;
const ALLOWANCE_KIB: u64 = 2048;

/// The first third of the samples is warm-up. The median of the last third may exceed that of the
/// middle third by the allowance.
pub(crate) fn judge(resident_kib: &[u64]) -> Result<String> {
    if resident_kib.len() < FEWEST_SAMPLES {
        return Ok(format!(
            "memory is not judged: that takes {FEWEST_SAMPLES} rests, or about --time 10m"
        ));
    }
    let mut thirds = resident_kib.rchunks(resident_kib.len() / 3).map(median);
    let (last, middle) = (thirds.next().unwrap_or(0), thirds.next().unwrap_or(0));
    let medians = format!(
        "a median of {middle} KiB in the middle third and {last} KiB in the last, \
         where {ALLOWANCE_KIB} KiB more are allowed"
    );
    ensure!(last <= middle + ALLOWANCE_KIB, "memory grows: {medians}");
    Ok(format!("memory is flat: {medians}"))
}

fn median(samples: &[u64]) -> u64 {
    let mut sorted = samples.to_vec();
    sorted.sort_unstable();
    sorted[sorted.len() / 2]
}

#[cfg(test)]
mod tests {
    use super::judge;

    #[test]
    fn a_steady_rise_fails_and_warm_up_or_a_spike_does_not() {
        let is_flat = |sample: fn(u64) -> u64| judge(&Vec::from_iter((0..40).map(sample))).is_ok();
        assert!(!is_flat(|rest| 50_000 + 200 * rest));
        assert!(is_flat(|rest| 50_000 + 2000 * rest.min(12)));
        assert!(is_flat(|rest| if rest == 39 { 90_000 } else { 50_000 }));
    }
}
