//! The operators, functions, comparisons and selection of tiles, each from a table.

use std::ops;

use cubecl::{prelude::*, unexpanded};

use super::{
    broadcast::{Aligned, TileOrScalar, TileOrScalarExpand},
    contents::{Contents, Tile, TileExpand},
    number::{self, Arithmetic, Comparison},
    place::Place,
};
use crate::{
    Axis, Format,
    algebra::{
        arch::{approximate_exp2, build::refuse},
        emit::emitter::Emitter,
        memory::placement::Placement,
    },
};

type Bits = NativeExpand<u32>;

macro_rules! operators {
    ($($name:ident $method:ident $expand:ident => $operation:ident,)*) => {$(
        impl<T: TileOrScalar> ops::$name<T> for Tile {
            type Output = Tile;

            fn $method(self, _: T) -> Tile {
                unexpanded!()
            }
        }

        impl<T: TileOrScalar> ops::$name<T> for &Tile {
            type Output = Tile;

            fn $method(self, _: T) -> Tile {
                unexpanded!()
            }
        }

        #[doc(hidden)]
        impl TileExpand {
            pub fn $expand(&self, scope: &Scope, other: impl Into<TileOrScalarExpand>) -> Self {
                self.arithmetic(scope, other.into(), Arithmetic::$operation)
            }
        }
    )*};
}

operators! {
    Add add __expand_add_method => Add,
    Sub sub __expand_sub_method => Subtract,
    Mul mul __expand_mul_method => Multiply,
    Div div __expand_div_method => Divide,
    BitAnd bitand __expand_bitand_method => And,
    BitOr bitor __expand_bitor_method => Or,
}

impl ops::Neg for Tile {
    type Output = Tile;

    fn neg(self) -> Tile {
        unexpanded!()
    }
}

impl ops::Neg for &Tile {
    type Output = Tile;

    fn neg(self) -> Tile {
        unexpanded!()
    }
}

/// Each row gives a method, its expanded name, and the function that it calls with that function's
/// last argument.
macro_rules! methods {
    ($($(#[$doc:meta])* $name:ident($($term:ident),*) $expand:ident => $call:ident($($how:expr)?);)*) => {
        #[allow(unused_variables, reason = "only the expanded forms run")]
        impl Tile {$(
            $(#[$doc])*
            pub fn $name(&self, $($term: impl TileOrScalar),*) -> Tile {
                unexpanded!()
            }
        )*}

        #[doc(hidden)]
        impl TileExpand {$(
            pub fn $expand(&self, scope: &Scope, $($term: TileOrScalarExpand),*) -> Self {
                self.$call(scope, $($term,)* $($how)?)
            }
        )*}
    };
}

methods! {
    /// e to the power of each element.
    exp() __expand_exp_method => __expand_map_method(f32::__expand_exp);
    /// 2 to the power of each element, by [`approximate_exp2`](crate::isa::approximate_exp2()). It
    /// is one instruction, where [`exp`](Self::exp) takes several.
    exp2() __expand_exp2_method => __expand_map_method(approximate_exp2::expand);
    /// The natural logarithm of each element. It is NaN below zero, and -inf at zero.
    ln() __expand_ln_method => __expand_map_method(f32::__expand_ln);
    /// The square root of each element. It is NaN below zero.
    sqrt() __expand_sqrt_method => __expand_map_method(f32::__expand_sqrt);
    /// The reciprocal of each element's square root. It is NaN below zero, and infinite at zero.
    rsqrt() __expand_rsqrt_method => __expand_map_method(f32::__expand_inverse_sqrt);
    /// 1 divided by each element.
    recip() __expand_recip_method => __expand_map_method(reciprocal::expand);
    /// The hyperbolic tangent of each element.
    tanh() __expand_tanh_method => __expand_map_method(f32::__expand_tanh);
    /// The sine of each element, which is in radians.
    sin() __expand_sin_method => __expand_map_method(f32::__expand_sin);
    /// The cosine of each element, which is in radians.
    cos() __expand_cos_method => __expand_map_method(f32::__expand_cos);
    /// The greatest whole number that is not above each element, as an f32.
    floor() __expand_floor_method => __expand_map_method(f32::__expand_floor);
    /// The absolute value of each element. Integers stay integers, and `i32::MIN` gives `i32::MAX`.
    abs() __expand_abs_method => unary(number::absolute::expand);

    /// The greater of each element and the matching element of `other`, or NaN if either is NaN.
    max(other) __expand_max_method => arithmetic(Arithmetic::Max);
    /// The lesser of each element and the matching element of `other`, or NaN if either is NaN.
    min(other) __expand_min_method => arithmetic(Arithmetic::Min);

    /// A mask: an i32 tile with 1 where the element is less than the matching element of `other`,
    /// and 0 elsewhere. Like every comparison but [`not_equal`](Self::not_equal), it gives 0 if
    /// either element is NaN.
    less(other) __expand_less_method => compare(Comparison::Less);
    /// The mask of the elements that are at most the matching elements of `other`.
    less_or_equal(other) __expand_less_or_equal_method => compare(Comparison::LessOrEqual);
    /// The mask of the elements that are greater than the matching elements of `other`.
    greater(other) __expand_greater_method => compare(Comparison::Greater);
    /// The mask of the elements that are at least the matching elements of `other`.
    greater_or_equal(other) __expand_greater_or_equal_method => compare(Comparison::GreaterOrEqual);
    /// The mask of the elements that equal the matching elements of `other`.
    equal(other) __expand_equal_method => compare(Comparison::Equal);
    /// The mask of the elements that differ from the matching elements of `other`. NaN differs from
    /// itself.
    not_equal(other) __expand_not_equal_method => compare(Comparison::NotEqual);

    /// `then` where this integer tile is not zero, and `otherwise` where it is zero.
    select(then, otherwise) __expand_select_method => select();
    /// The tile with `value` in place of each element beyond its edges. The result has no edges, so
    /// all of its elements count in reductions.
    fill(value) __expand_fill_method => fill();
}

#[cube]
fn reciprocal(x: f32) -> f32 {
    1.0 / x
}

impl TileExpand {
    #[doc(hidden)]
    pub fn __expand_neg_method(&self, scope: &Scope) -> Self {
        if self.format == Format::U32 {
            refuse(
                scope,
                "a tile of u32 cannot be negated; `convert` it to i32 first",
            );
        }
        self.unary(scope, number::negated::expand)
    }

    fn unary(&self, scope: &Scope, function: impl Fn(&Scope, Bits, Format) -> Bits) -> Self {
        let format = number::computed(self.format);
        Aligned::new(scope, [(&self.into(), format)])
            .map(scope, format, |[a]| function(scope, a, format))
            .tile(scope)
            .known_as(self.history)
    }

    /// This tile and `other` in a common distribution, and their common format. `join` is as for
    /// [`Aligned`].
    fn beside(
        &self,
        scope: &Scope,
        other: &TileOrScalarExpand,
        join: fn(Place, Place) -> Place,
    ) -> (Aligned<2>, Format) {
        let terms = [&self.into(), other];
        let format = TileOrScalarExpand::common_format(scope, &terms);
        (
            Aligned::placed_by(scope, terms.map(|term| (term, format)), join),
            format,
        )
    }

    fn arithmetic(&self, scope: &Scope, other: TileOrScalarExpand, how: Arithmetic) -> Self {
        let join = match how {
            Arithmetic::Multiply | Arithmetic::Divide | Arithmetic::And => Place::shared,
            _ => Place::folded,
        };
        let (pairs, format) = self.beside(scope, &other, join);
        if format == Format::F32 && matches!(how, Arithmetic::And | Arithmetic::Or) {
            refuse(
                scope,
                "`&` and `|` take integers, such as the masks that comparisons give, not floats",
            );
        }
        let apply = |[a, b]: [Bits; 2]| number::arithmetic::expand(scope, a, b, how, format);
        pairs.map(scope, format, apply).tile(scope)
    }

    fn compare(&self, scope: &Scope, other: TileOrScalarExpand, how: Comparison) -> Self {
        let (pairs, format) = self.beside(scope, &other, Place::shared);
        let test = |[a, b]: [Bits; 2]| {
            u32::__expand_cast_from(scope, number::compare::expand(scope, a, b, how, format))
        };
        pairs.map(scope, Format::I32, test).tile(scope)
    }

    fn select(
        &self,
        scope: &Scope,
        then: TileOrScalarExpand,
        otherwise: TileOrScalarExpand,
    ) -> Self {
        if !self.format.is_integer() {
            refuse(
                scope,
                format!(
                    "`select` is called on a tile of {}; call it on a mask, as in \
                     `x.greater(0.0).select(&x, 0.0)`",
                    self.format
                ),
            );
        }
        let format = TileOrScalarExpand::common_format(scope, &[&then, &otherwise]);
        let mask = (&self.into(), number::computed(self.format));
        Aligned::new(scope, [mask, (&then, format), (&otherwise, format)])
            .map(scope, format, |[mask, a, b]| {
                number::chosen::expand(scope, mask, a, b)
            })
            .tile(scope)
    }

    fn fill(&self, scope: &Scope, value: TileOrScalarExpand) -> Self {
        let (pairs, format) = self.beside(scope, &value, Place::shared);
        let this = self.read(scope);
        this.check_edges(scope, &Axis::BOTH, "`fill`");
        let (emitter, distribution) = (Emitter::new(scope), pairs.distribution);
        if distribution != self.distribution {
            refuse(
                scope,
                "`fill` takes a value that is no larger than the tile",
            );
        }
        let placement = Placement::new(&emitter, distribution);
        let words = pairs.registers.iter().enumerate().map(|(register, pair)| {
            let [element, value] = pair.map(|it| it.value(scope));
            emitter.select(
                placement.inside(&emitter, &this.edges, register),
                element,
                value,
            )
        });
        Contents::new(scope, distribution, format, words.collect()).tile(scope)
    }
}
