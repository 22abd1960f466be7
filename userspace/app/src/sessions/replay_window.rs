//! Prevents replay: one bit for each recent session ticket says whether it is still unused.

/// How many of the latest tickets are remembered. That takes 1 MiB, and with two tickets for each
/// handshake it lasts for 69 minutes at 1,000 handshakes a second.
const WINDOW: u64 = 1 << 23;

pub(super) struct ReplayWindow {
    issued: u64,
    /// A circular bitmap, in which a new number takes the bit of the one that leaves the window.
    unused: Box<[u8]>,
}

impl ReplayWindow {
    pub(super) fn new() -> Self {
        Self {
            issued: 0,
            unused: vec![0; WINDOW as usize / 8].into(),
        }
    }

    /// The number for a new ticket.
    pub(super) fn issue(&mut self) -> u64 {
        let number = self.issued;
        self.issued += 1;
        let (byte, bit) = self.place(number);
        *byte |= bit;
        number
    }

    /// True at most once for each number.
    pub(super) fn redeem(&mut self, number: u64) -> bool {
        if !(self.issued.saturating_sub(WINDOW)..self.issued).contains(&number) {
            return false;
        }
        let (byte, bit) = self.place(number);
        let was_unused = *byte & bit != 0;
        *byte &= !bit;
        was_unused
    }

    fn place(&mut self, number: u64) -> (&mut u8, u8) {
        let index = (number % WINDOW) as usize;
        (&mut self.unused[index / 8], 1 << (index % 8))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_number_outlasts_an_hour_of_handshakes_and_never_works_again() {
        let mut window = ReplayWindow::new();
        let [used, kept, late] = [(); 3].map(|()| window.issue());
        assert_eq!([used; 2].map(|it| window.redeem(it)), [true, false]);
        assert!(!window.redeem(late + 1), "it is yet to be issued");

        for _ in 0..2 * 1000 * 3600 {
            window.issue();
        }
        assert_eq!([kept; 2].map(|it| window.redeem(it)), [true, false]);

        while window.issue() < late + WINDOW {}
        for number in [used, kept, late] {
            assert!(!window.redeem(number), "its bit is another's by now");
            assert!(window.redeem(number + WINDOW));
        }
    }
}
