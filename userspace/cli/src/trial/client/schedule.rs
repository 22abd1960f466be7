//! The order of one mode's runs and of stock quinn's beside them.
//!
//! A machine's speed drifts, so each run is compared with one of the other side that is close in
//! time, and each side goes first as often as the other. Stock quinn is never measured while XDP is
//! attached, since its packets would pay for the program.

use crate::trial::control::Side;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Step {
    Start,
    /// The nth run of a load on one side is paired with the nth on the other.
    Measure {
        side: Side,
        load: usize,
    },
    Stop,
}

/// What a running mode does to the interface.
#[derive(Debug, Clone, Copy)]
pub(super) enum Footprint {
    /// Nothing, so both servers stay up.
    None,
    /// It attaches XDP, which can be done again and again.
    Xdp,
    /// It attaches XDP, which interrupts the host's traffic and is done only once.
    XdpOnce,
}

/// Each side runs each load `2 * half` times.
pub(super) fn steps(footprint: Footprint, loads: usize, half: usize) -> Vec<Step> {
    let measure = |side, load| Step::Measure { side, load };
    let rounds = |side, count| (0..count * loads).map(move |turn| measure(side, turn % loads));
    let visit = |count| {
        (rounds(Side::Stock, count).chain([Step::Start]))
            .chain(rounds(Side::Mode, 2 * count))
            .chain([Step::Stop])
            .chain(rounds(Side::Stock, count))
    };
    match footprint {
        Footprint::None => {
            let sides = [Side::Stock, Side::Mode, Side::Mode, Side::Stock];
            let runs = (0..half * loads).flat_map(|turn| sides.map(|it| measure(it, turn % loads)));
            ([Step::Start].into_iter().chain(runs).chain([Step::Stop])).collect()
        }
        Footprint::Xdp => (0..half).flat_map(|_| visit(1)).collect(),
        Footprint::XdpOnce => visit(half).collect(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Stock quinn's runs are in lower case, and the mode's in upper case.
    fn spelled(footprint: Footprint) -> String {
        let letter = |step| match step {
            Step::Start => '[',
            Step::Measure {
                side: Side::Stock,
                load,
            } => ['a', 'b'][load],
            Step::Measure {
                side: Side::Mode,
                load,
            } => ['A', 'B'][load],
            Step::Stop => ']',
        };
        steps(footprint, 2, 2).into_iter().map(letter).collect()
    }

    #[test]
    fn the_sides_alternate_and_stock_quinn_never_runs_under_xdp() {
        assert_eq!(spelled(Footprint::None), "[aAAabBBbaAAabBBb]");
        assert_eq!(spelled(Footprint::Xdp), "ab[ABAB]abab[ABAB]ab");
        assert_eq!(spelled(Footprint::XdpOnce), "abab[ABABABAB]abab");
    }
}
