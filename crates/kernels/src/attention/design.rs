//! The tiling of attention, and the products and LDS layouts that follow from it.

use std::ops::Deref;

use cubecl::prelude::*;
use wavetile::{
    Axis, Distribution, Error, Format, Lds, LdsLayout, Memo, Memoized, Operand, PendingProduct,
    Product, Staging, Target, Tile, View, lds::Boxes,
};

/// The most elements of the queries that a lane keeps in its registers.
const MOST_QUERIES_IN_LANE: usize = 64;
/// In a workgroup with more waves, a lane has too few registers to keep the queries.
const MOST_WAVES_WITH_QUERIES: usize = 8;

/// The tile size, the waves and the pipeline stages of [`Attention`](crate::Attention).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct AttentionTiling {
    /// The rows of a workgroup's tile: a multiple of 16 for each wave. A row is one head of one query.
    pub queries: usize,
    /// The keys in one step of the main loop. A multiple of 32 works on every device.
    pub keys: usize,
    /// The waves that share the rows.
    pub waves: usize,
    /// The pipeline stages, each of which holds one step in LDS. One stage is enough where
    /// registers hold the next step.
    pub stages: usize,
}

/// All that a [`Design`] depends on.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Class {
    pub target: Target,
    pub tiling: AttentionTiling,
    /// The depth of a tile of queries or keys, and that of a tile of values.
    pub depths: [usize; 2],
    /// The format and the contiguous axis of the queries, the transposed keys and the values.
    pub operands: [(Format, Axis); 3],
    /// Whether tensor copies can move all three tensors.
    pub can_copy: bool,
}

/// The two products, and how their operands reach LDS. Arrays of three are for the queries, the
/// transposed keys and the values.
#[derive(Debug, Hash)]
pub struct Design {
    pub tiling: AttentionTiling,
    pub depths: [usize; 2],
    pub products: [Product; 2],
    pub copiers: [Distribution; 3],
    pub layouts: [LdsLayout; 3],
    /// Whether the first product is `wgmma`.
    pub is_asynchronous: bool,
    /// Whether the queries stay in LDS, because they would need too many registers.
    pub has_queries_in_lds: bool,
    /// If tensor copies fill the stages, their boxes.
    pub boxes: Option<[Boxes; 3]>,
}

pub static DESIGNS: Memo<Class, Design> = Memo::new(Design::new);

impl Design {
    fn new(class: &Class) -> Result<Self, Error> {
        let Class {
            target,
            tiling,
            depths,
            operands: [q, k, v],
            can_copy,
        } = *class;
        let AttentionTiling {
            queries,
            keys,
            waves,
            ..
        } = tiling;
        let instruction = Product::instruction_for(&target, [q.0; 2]);
        let product =
            |columns| Product::with_instruction(instruction, [queries, columns], [waves, 1]);
        let products =
            (product(keys)?.with_depth(depths[0])?).chain(&product(depths[1])?, Operand::A)?;
        let first = Staging::of_formats(&target, products[0], [q, k], depths[0])?;
        let second = Staging::of_formats(&target, products[1], [q, v], keys)?;
        let copiers = [first.a(), first.b(), second.b()];
        let layouts = [
            products[0].lds_layout(&target, Operand::A, &copiers[0])?,
            products[0].lds_layout(&target, Operand::B, &copiers[1])?,
            products[1].lds_layout(&target, Operand::B, &copiers[2])?,
        ];
        let boxes = |operand: usize| {
            let (format, along) = class.operands[operand];
            let boxes = Boxes::new(format, copiers[operand].shape(), along)?;
            (boxes.layout().as_operand() == layouts[operand]).then_some(boxes)
        };
        let copies = can_copy && first.is_asynchronous() && second.is_asynchronous();
        Ok(Design {
            tiling,
            depths,
            products,
            copiers,
            layouts,
            is_asynchronous: first.is_asynchronous(),
            has_queries_in_lds: products[0].a().registers() > MOST_QUERIES_IN_LANE
                || waves > MOST_WAVES_WITH_QUERIES,
            boxes: copies
                .then(|| Some([boxes(0)?, boxes(1)?, boxes(2)?]))
                .flatten(),
        })
    }

    /// The stages of an operand in LDS.
    fn stages(&self, operand: usize) -> usize {
        match operand {
            0 => (self.has_queries_in_lds || self.boxes.is_some()).into(),
            _ => self.tiling.stages,
        }
    }

    /// Where the stages of an operand start in LDS.
    fn start(&self, operand: usize) -> usize {
        let bytes = |it: usize| self.stages(it).saturating_mul(self.layouts[it].bytes());
        (0..operand).map(bytes).fold(0, usize::saturating_add)
    }

    /// The LDS of all the stages.
    pub fn lds_bytes(&self) -> usize {
        self.start(self.layouts.len())
    }
}

/// The view of LDS that the `count`th tile of an operand takes.
#[cube]
pub fn in_lds(lds: &Lds, #[comptime] operand: usize, count: usize, #[comptime] form: Form) -> View {
    let (layout, stages) = (
        comptime!(form.layouts[operand]),
        comptime!(form.stages(operand)),
    );
    let start = count % stages * comptime!(layout.bytes());
    lds.view_at(layout, start + comptime!(form.start(operand)))
}

/// A tile of queries, in registers unless it [stays in LDS](Design::has_queries_in_lds).
#[derive(CubeType)]
pub struct Queries {
    pub held: ComptimeOption<Tile>,
    pub lds: Lds,
    #[cube(comptime)]
    pub form: Form,
}

#[cube]
impl Queries {
    /// Starts the product of the queries with the keys of the `count`th step.
    pub fn start(&self, count: usize) -> PendingProduct {
        let (form, first) = (comptime!(self.form), comptime!(self.form.products[0]));
        let (zeros, keys) = (
            Tile::splat(first.accumulators(), 0.0),
            in_lds(&self.lds, 1usize, count, form),
        );
        #[comptime]
        match &self.held {
            ComptimeOption::Some(tile) => zeros.start_product(tile, &keys, first),
            ComptimeOption::None => {
                zeros.start_product(&in_lds(&self.lds, 0usize, 0usize, form), &keys, first)
            }
        }
    }
}

/// Everything about an attention kernel that is known at compile time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Form {
    pub design: Memoized<Design>,
    /// The heads of one query that lie in consecutive rows of a tile, and so share one read of the keys.
    pub packed: usize,
    /// Whether a sliding window can mask keys before a query's position.
    pub has_window: bool,
    /// Each step starts at a multiple of this many keys, which tensor copies of pages need.
    pub key_multiple: usize,
    /// Whether a score is just the product Q K^T times a positive number. One multiply-add then
    /// scales the product and subtracts the row's maximum.
    pub folds_scale: bool,
}

impl Form {
    /// The queries of a tile.
    pub fn queries(&self) -> usize {
        self.tiling.queries / self.packed
    }
}

impl Deref for Form {
    type Target = Design;

    fn deref(&self) -> &Design {
        &self.design
    }
}
