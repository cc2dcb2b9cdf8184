//! Makes a tensor from values on the host, and reads its values back.

use cubecl::{bytes::Bytes, client::Client, server::CopyDescriptor};

use super::Element;
use crate::{Descriptor, Error, Format, TensorView};

impl TensorView {
    /// A new row-major tensor that holds a copy of `values`, in the format of their type.
    pub fn from_slice<T: Element>(
        client: &Client,
        values: &[T],
        lengths: &[usize],
    ) -> Result<Self, Error> {
        let descriptor = Descriptor::dense(lengths)?;
        if values.len() != descriptor.elements() {
            return Err(Error::Lengths {
                what: "slice of values",
                found: vec![values.len()],
                expected: vec![descriptor.elements()],
            });
        }
        let size = T::FORMAT.bytes();
        let mut bytes = Vec::with_capacity(values.len() * size);
        for value in values {
            bytes.extend_from_slice(&value.into_word().to_le_bytes()[..size]);
        }
        let handle = client.create(Bytes::from_bytes_vec(bytes));
        Self::new(&handle, T::FORMAT, descriptor)
    }

    /// A new row-major tensor for a kernel to write. Until then, its elements may hold anything.
    pub fn empty(client: &Client, format: Format, lengths: &[usize]) -> Result<Self, Error> {
        let descriptor = Descriptor::dense(lengths)?;
        let handle = client.empty(format.bytes_for(descriptor.elements()));
        Self::new(&handle, format, descriptor)
    }

    /// Waits for the kernels that write the tensor, and returns its elements in row-major order of
    /// their indices, whatever its strides are. Padding reads as zero bits.
    ///
    /// `T` must be the Rust type of the tensor's format. A tensor of any float format can also be
    /// read as `f32`. Read i4 as `i8`, and u4 as `u8`.
    pub fn to_vec<T: Element>(&self, client: &Client) -> Result<Vec<T>, Error> {
        let (format, descriptor) = (self.format(), self.descriptor());
        let widens = T::FORMAT == Format::F32 && !format.is_integer();
        let own = match format {
            Format::I4 => Format::I8,
            Format::U4 => Format::U8,
            _ => format,
        };
        if own != T::FORMAT && !widens {
            return Err(Error::Read {
                view: self.to_string(),
                reason: format!(
                    "its elements are not {}; read them as their own type, or a float format as \
                     f32, or call `with_format` to read their bits as another format",
                    T::FORMAT
                ),
            });
        }
        if descriptor.span() == 0 {
            return Ok((0..descriptor.elements())
                .map(|_| T::from_word(0))
                .collect());
        }
        let (bytes, size) = (self.read_span(client)?, format.bytes());
        let bytes = &bytes[..];
        let element = |place: Option<usize>| {
            let mut word = [0; 8];
            if let Some(offset) = place {
                let [first, start] =
                    [offset, descriptor.start()].map(|it| it * size / format.per_byte());
                word[..size].copy_from_slice(&bytes[first - start..][..size]);
                if format.is_packed() {
                    let sign = if format == Format::I4 { 8 } else { 0 };
                    word[0] = ((word[0] >> (offset % 2 * 4) & 15) ^ sign).wrapping_sub(sign);
                }
            }
            let word = u64::from_le_bytes(word);
            let wide = widens.then(|| format.value_of(word as u32)).flatten();
            T::from_word(wide.map_or(word, Element::into_word))
        };
        Ok(descriptor.places().map(element).collect())
    }

    /// The bytes from its first element to the end of its last.
    fn read_span(&self, client: &Client) -> Result<Bytes, Error> {
        let span = self.span();
        let (shape, strides) = ([span.len()].into(), [1].into());
        let copy = CopyDescriptor::new(self.buffer().bytes(span), shape, strides, 1);
        let read = client.read_tensor(vec![copy]).map_err(|error| Error::Read {
            view: self.to_string(),
            reason: error.to_string(),
        });
        Ok(read?.remove(0))
    }
}
