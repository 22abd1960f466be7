//! A cursor over TLS's encoding (RFC 8446, section 3), whose reads give `None` at the end.

#[derive(Clone, Copy)]
pub(crate) struct Reader<'a>(pub(crate) &'a [u8]);

impl<'a> Reader<'a> {
    pub(crate) fn bytes(&mut self, count: usize) -> Option<&'a [u8]> {
        self.0.split_off(..count)
    }

    /// A big-endian number of `width` bytes.
    pub(crate) fn number(&mut self, width: usize) -> Option<usize> {
        let bytes = self.bytes(width)?.iter();
        Some(bytes.fold(0, |number, &byte| number << 8 | usize::from(byte)))
    }

    /// Bytes that follow their length, which has `width` bytes.
    pub(crate) fn vector(&mut self, width: usize) -> Option<Self> {
        let length = self.number(width)?;
        self.bytes(length).map(Self)
    }
}
