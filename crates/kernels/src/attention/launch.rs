//! Plans the kernels of an attention, and queues them.

use cubecl::prelude::*;
use wavetile::{Assume, Error, Plan, TensorView, View, ViewArg, launch, lds::Boxes};

use super::{
    copies::{MapsLaunch, attend_by_copies},
    design::Form,
    parts::{self, Parts},
    problem::{Problem, pack},
    scores::ScoreFunction,
    sequences::SequencesLaunch,
    softmax::{OutputsLaunch, ScoringLaunch},
    windows::{CacheLaunch, attend},
    work::RulesLaunch,
};
use crate::gemm::workspace;

/// One launch of the main kernel, before it has its inputs.
struct Main<'a, F: ScoreFunction> {
    problem: &'a Problem<'a>,
    form: Form,
    splits: usize,
    plan: Plan,
    sequences: SequencesLaunch,
    scoring: ScoringLaunch<F>,
    result: ViewArg,
    log_sum_exp: Option<ViewArg>,
    peaks: Option<ViewArg>,
}

/// The argument for a tensor whose elements are loaded one at a time.
fn small(plan: &mut Plan, tensor: Option<&TensorView>) -> Result<ComptimeOptionArgs<View>, Error> {
    let argument = tensor.map(|it| plan.input(it)).transpose()?;
    Ok(argument.map(|it| it.assuming(Assume::Nothing)).into())
}

impl Problem<'_> {
    /// The bytes of workspace for this number of `splits` of the keys.
    pub fn workspace_bytes(&self, form: Form, splits: usize) -> Result<usize, Error> {
        match splits {
            1 => Ok(0),
            _ => Ok(Parts::new(self, form, splits)?.bytes()),
        }
    }

    /// The best number of splits, limited to what the workspace has room for.
    fn fitting_splits(&self, form: Form) -> Result<usize, Error> {
        let Some(workspace) = &self.attention.workspace else {
            return Ok(1);
        };
        let fitting = workspace::held(workspace)? / Parts::new(self, form, 1)?.bytes().max(1);
        Ok(self.splits(form).min(fitting).max(1))
    }

    /// Queues the kernels. `function` makes the argument for the score function, if there is one.
    pub fn launch<F: ScoreFunction>(
        &self,
        client: &Client,
        function: Option<impl FnOnce(&mut Plan) -> Result<F::RuntimeArg, Error>>,
    ) -> Result<(), Error> {
        let form = self.form(function.is_some())?;
        let splits = self.fitting_splits(form)?;
        let mut plan = Plan::new(
            client,
            [form.tiling.queries, form.depths[1]],
            form.tiling.waves,
        )?;
        if form.boxes.is_some() {
            plan = match self.page() {
                Some(_) => plan.with_four_producers(self.resident(form)),
                None => plan.with_producers(self.resident(form), [1; 2]),
            }?;
        }
        let result = pack(&self.result, form.packed)?;
        let log_sum_exp = self
            .log_sum_exp
            .as_ref()
            .map(|it| pack(it, form.packed))
            .transpose()?;
        let mut output =
            |tensor: &TensorView, assume| Ok::<_, Error>(plan.output(tensor)?.assuming(assume));
        // The plan checks these two against the inputs, even if only the second kernel writes them.
        let mut outputs = (
            output(&result, Assume::Vectors)?,
            log_sum_exp
                .as_ref()
                .map(|it| output(it, Assume::Nothing))
                .transpose()?,
        );
        let (mut peaks, mut join) = (None, None);
        if let Some(workspace) = self.attention.workspace.as_ref().filter(|_| splits > 1) {
            let parts = Parts::new(self, form, splits)?.within(workspace)?;
            outputs = (
                output(&parts[0].merge(3)?, Assume::Vectors)?,
                Some(output(&parts[1], Assume::Nothing)?),
            );
            peaks = Some(output(&parts[2], Assume::Nothing)?);
            let (targets, offsets) = (
                (&result, log_sum_exp.as_ref()),
                self.attention.query_offsets.as_ref(),
            );
            join = Some(parts::prepare(
                client,
                &parts,
                targets,
                offsets,
                form.packed,
            )?);
        }
        let function = function.map(|make| make(&mut plan)).transpose()?;
        let [before, after] = self
            .attention
            .window
            .map(|it| u32::try_from(it).unwrap_or(u32::MAX));
        let rules = RulesLaunch::new(before, after, self.group / form.packed, splits);
        let [a, b, c, d] = self.attention.vectors().map(|it| small(&mut plan, it));
        let main = Main::<F> {
            sequences: SequencesLaunch::new(a?, b?, c?, d?),
            problem: self,
            form,
            splits,
            plan,
            scoring: ScoringLaunch::new(rules, function.into()),
            result: outputs.0,
            log_sum_exp: outputs.1,
            peaks,
        };
        match form.boxes {
            Some(boxes) => main.by_copies(boxes),
            None => main.by_windows(),
        }?;
        join.map_or(Ok(()), |join| join())
    }
}

impl<F: ScoreFunction> Main<'_, F> {
    /// The lengths of a grid with this number of `tiles` of queries, and one tile of columns for
    /// each split.
    fn grid(&self, tiles: usize) -> [usize; 4] {
        let ([batch, heads, ..], tile) = (
            self.problem.packed_lengths(self.form.packed),
            self.plan.tile(),
        );
        [batch, heads, tiles * tile[0], self.splits * tile[1]]
    }

    fn by_windows(self) -> Result<(), Error> {
        let lengths = self.grid(self.problem.tiles(self.form));
        let Main {
            problem,
            form,
            mut plan,
            sequences,
            scoring,
            ..
        } = self;
        let [q, k, v] = &problem.operands;
        let [of_keys, of_values] = [0, 1].map(|it| {
            small(
                &mut plan,
                problem.cache_scales.as_ref().map(|both| &both[it]),
            )
        });
        // A depth that fills its tile needs no mask. The rows are masked whatever their number is.
        let mut input = |tensor: &TensorView, depth| plan.input_in_tiles(tensor, [1, depth]);
        let q = input(&pack(q, form.packed)?, form.depths[0])?;
        let k = CacheLaunch::new(input(&k.transpose()?, form.depths[0])?, of_keys?);
        let v = CacheLaunch::new(input(v, form.depths[1])?, of_values?);
        let outputs = OutputsLaunch::new(self.result, self.log_sum_exp.into(), self.peaks.into());
        let (lds, grid) = (
            plan.lds_block(form.lds_bytes())?,
            plan.grid_in_bands(lengths, 1)?,
        );
        launch!(
            plan,
            attend::<F>(
                q,
                k,
                v,
                sequences,
                problem.scale,
                scoring,
                outputs,
                lds,
                grid,
                form
            )
        )
    }

    fn by_copies(self, boxes: [Boxes; 3]) -> Result<(), Error> {
        let (problem, form) = (self.problem, self.form);
        let resident = problem.resident(form);
        let (schedule, slots) =
            problem.schedule(form, resident * problem.target.compute_units.unwrap_or(1));
        let [.., rows, columns] = self.grid(slots);
        let Main {
            mut plan,
            sequences,
            scoring,
            mut result,
            ..
        } = self;
        let [k, v] = [1, 2].map(|it| match problem.page() {
            Some(_) => plan.paged_tensor_map(&problem.operands[it], boxes[it]),
            None => plan.tensor_map(&problem.operands[it], boxes[it], false),
        });
        let q = plan.tensor_map(&pack(&problem.operands[0], form.packed)?, boxes[0], false)?;
        let (maps, lds) = (
            MapsLaunch::new(q, k?, v?),
            plan.lds_block(form.lds_bytes())?,
        );
        plan.stream(&mut result, usize::MAX);
        let outputs = OutputsLaunch::new(result, self.log_sum_exp.into(), self.peaks.into());
        let grid = plan.persistent_grid([rows, columns], 1, resident)?;
        launch!(
            plan,
            attend_by_copies::<F>(
                maps,
                sequences,
                schedule,
                problem.scale,
                scoring,
                outputs,
                lds,
                grid,
                form
            )
        )
    }
}
