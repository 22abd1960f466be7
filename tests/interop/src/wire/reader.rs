//! A cursor over bytes, whose reads give `None` at the end.

pub(super) struct Reader<'a>(pub(super) &'a [u8]);

impl<'a> Reader<'a> {
    pub(super) fn bytes(&mut self, count: usize) -> Option<&'a [u8]> {
        self.0.split_off(..count)
    }

    /// A big-endian number of `width` bytes.
    pub(super) fn number(&mut self, width: usize) -> Option<u64> {
        let bytes = self.bytes(width)?.iter();
        Some(bytes.fold(0, |number, &byte| number << 8 | u64::from(byte)))
    }

    /// RFC 9000, section 16.
    pub(super) fn varint(&mut self) -> Option<u64> {
        let width = 1 << (self.0.first()? >> 6);
        Some(self.number(width)? & u64::MAX >> (66 - 8 * width))
    }

    pub(super) fn skip_varints(&mut self, count: usize) -> Option<()> {
        for _ in 0..count {
            self.varint()?;
        }
        Some(())
    }

    /// Bytes that follow their length, which has `width` bytes.
    pub(super) fn vector(&mut self, width: usize) -> Option<&'a [u8]> {
        let length = self.number(width)?;
        self.bytes(length as usize)
    }

    /// Bytes that follow their length, which is a varint.
    pub(super) fn varint_vector(&mut self) -> Option<&'a [u8]> {
        let length = self.varint()?;
        self.bytes(length as usize)
    }
}
