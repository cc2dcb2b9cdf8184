//! Declares the types that kernels use, such as views, windows and tiles.
//!
//! Each such type is only a name for use in `#[cube]` code. Its `Expand` type does the work, which
//! CubeCL calls once, when it expands the kernel.

/// Declares a kernel type and its `Expand` type. `IntoMut` is left to the caller.
macro_rules! kernel_type {
    ($(#[$doc:meta])* $name:ident => $expand:ident { $($fields:tt)* }) => {
        $(#[$doc])*
        #[derive(Clone)]
        pub struct $name(());

        #[doc(hidden)]
        #[derive(Clone)]
        pub struct $expand { $($fields)* }

        impl CubeType for $name {
            type ExpandType = $expand;
        }

        impl IntoExpand for $expand {
            type Expand = Self;

            fn into_expand(self, _: &Scope) -> Self {
                self
            }
        }

        impl ExpandTypeClone for $expand {
            fn clone_unchecked(&self) -> Self {
                self.clone()
            }
        }

        impl AsRefExpand for $expand {
            fn __expand_ref_method(&self, _: &Scope) -> &Self {
                self
            }
        }

        impl AsMutExpand for $expand {
            fn __expand_ref_mut_method(&mut self, _: &Scope) -> &mut Self {
                self
            }
        }

        impl CubeDebug for $expand {}
    };
}

/// No type implements this trait, so a bound on it produces the message.
#[diagnostic::on_unimplemented(
    message = "a loop over tiles or steps cannot be unrolled, since its length is known only at run time",
    label = "remove the `#[unroll]` from that loop"
)]
pub trait Unrolled {}

/// Gives a clear error where `#[unroll]` is on a loop whose items expand to this type.
macro_rules! never_unrolled {
    ($expand:ty) => {
        #[doc(hidden)]
        impl $expand {
            pub fn __expand_into_lit_unchecked_method<'a, S>(self, _: &'a S) -> Self
            where
                &'a S: $crate::kernel_type::Unrolled,
            {
                self
            }
        }
    };
}
