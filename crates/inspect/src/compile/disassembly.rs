//! The instructions of a code object, as `llvm-objdump` reads them.

use std::{collections::HashSet, fmt, io::Write, ops::RangeInclusive, process::Command};

use super::{
    Cycle, Instruction, Kind,
    flow::{self, Flow},
    rocm,
};
use crate::{Error, binary};

/// A code object's instructions, in address order. All counts are static, so an instruction in a
/// loop counts once.
///
/// It prints as one instruction a line, with a label such as `L3:` at each branch target.
#[derive(Clone, Debug)]
pub struct Disassembly {
    instructions: Vec<Instruction>,
    flow: Flow,
}

impl Disassembly {
    /// Disassembles a code object. Fails if there is no instruction, or if a word cannot be
    /// decoded. LLVM emits such words for some intrinsics that the target lacks.
    pub fn new(code_object: &[u8]) -> Result<Self, Error> {
        if binary::is_container(code_object) {
            return Err(Error::NotACodeObject);
        }
        let mut file = tempfile::NamedTempFile::new()?;
        file.write_all(code_object)?;
        let mut objdump = Command::new(rocm::program("llvm-objdump")?);
        Self::read(&rocm::run(objdump.arg("--disassemble").arg(file.path()))?)
    }

    /// Each instruction of the listing is a line such as `\ts_branch 8 // 1AE0: BF820008`. A long
    /// instruction has no space before the slashes, and may itself end in one.
    fn read(listing: &str) -> Result<Self, Error> {
        let (mut instructions, mut words) = (Vec::new(), Vec::new());
        let lines = listing.lines();
        for (text, comment) in lines.filter_map(|line| line.strip_prefix('\t')?.split_once("// ")) {
            let text = text.trim();
            match flow::Word::read(comment).filter(|_| !text.starts_with(['.', '<'])) {
                Some(word) => words.push(word),
                None => return Err(Error::Undecodable(text.to_owned())),
            }
            instructions.push(Instruction::new(text));
        }
        if instructions.is_empty() {
            return Err(Error::NoKernels("llvm-objdump found no instruction"));
        }
        let flow = Flow::new(&instructions, &words);
        for (index, instruction) in instructions.iter_mut().enumerate() {
            if let Some(label) = flow.target(index).and_then(|target| flow.label(target)) {
                *instruction = instruction.branching_to(&label);
            }
        }
        Ok(Disassembly { instructions, flow })
    }

    /// Every instruction.
    pub fn instructions(&self) -> &[Instruction] {
        &self.instructions
    }

    /// The loops. An outer loop comes before the loops inside it.
    pub(crate) fn cycles(&self) -> Vec<Cycle> {
        self.flow.cycles()
    }

    /// The name of each instruction, such as `global_load_dwordx4`.
    pub fn mnemonics(&self) -> impl Iterator<Item = &str> {
        self.instructions.iter().map(Instruction::name)
    }

    /// How many instructions have a name that starts with `prefix`.
    pub fn count(&self, prefix: &str) -> usize {
        self.mnemonics()
            .filter(|name| name.starts_with(prefix))
            .count()
    }

    /// How many are vector ALU instructions. RDNA's dual-issue pair is one.
    pub fn vector_alu(&self) -> usize {
        self.count("v_")
    }

    /// The number of vector ALU instructions that compute the address of a load or a store whose
    /// name starts with one of `prefixes`, such as `ds_`. It traces registers backwards through the
    /// listing. It therefore misses an address update that comes after a loop's last access.
    pub fn addressing(&self, prefixes: &[&str]) -> usize {
        let mut wanted = HashSet::new();
        let mut count = 0;
        for line in self.instructions.iter().rev() {
            let mut read = Vec::new();
            let mut leads_there = false;
            for instruction in line.text().split(" :: ") {
                let (name, operands) = instruction.split_once(' ').unwrap_or((instruction, ""));
                let mut operands = operands.split(", ").map(vector_registers);
                let written = match line.kind() {
                    // A buffer store names its data before its address.
                    Kind::GlobalStore if name.starts_with("buffer_") => operands.next().and(None),
                    Kind::GlobalStore | Kind::LdsWrite | Kind::DirectLoad => None,
                    _ if name.starts_with("scratch_store") => None,
                    _ => operands.next().flatten(),
                };
                let before = wanted.len();
                wanted.retain(|register| !written.as_ref().is_some_and(|it| it.contains(register)));
                if prefixes.iter().any(|prefix| name.starts_with(prefix)) {
                    read.extend(operands.next().flatten());
                } else if name.starts_with("v_") && wanted.len() < before {
                    leads_there = true;
                    read.extend(operands.flatten());
                }
            }
            wanted.extend(read.into_iter().flatten());
            count += usize::from(leads_there);
        }
        count
    }

    /// The bytes per lane of each load from global memory, direct loads to LDS included.
    pub fn global_loads(&self) -> Vec<usize> {
        self.widths(&[Kind::GlobalLoad, Kind::DirectLoad])
    }

    /// The bytes per lane of each store to global memory.
    pub fn global_stores(&self) -> Vec<usize> {
        self.widths(&[Kind::GlobalStore])
    }

    fn widths(&self, kinds: &[Kind]) -> Vec<usize> {
        let chosen = (self.instructions.iter()).filter(|it| kinds.contains(&it.kind()));
        chosen.map(Instruction::bytes).collect()
    }
}

/// The registers of an operand such as `v3`, `v[4:7]` or `v2 offset:16`. gfx1250 has more
/// registers than an operand can name, so the listing adds the real one, as in `v5 /*v261*/`.
fn vector_registers(operand: &str) -> Option<RangeInclusive<usize>> {
    let real = operand.split_once("/*").map_or(operand, |(_, real)| real);
    let numbers = real
        .split([' ', '*'])
        .next()?
        .strip_prefix('v')?
        .trim_matches(['[', ']']);
    let (first, last) = numbers.split_once(':').unwrap_or((numbers, numbers));
    Some(first.parse().ok()?..=last.parse().ok()?)
}

impl fmt::Display for Disassembly {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (index, instruction) in self.instructions.iter().enumerate() {
            if let Some(label) = self.flow.label(index) {
                writeln!(f, "{label}:")?;
            }
            writeln!(f, "{instruction}")?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::Disassembly;

    /// The disassembly of code with no branch.
    fn straight(lines: &[&str]) -> Disassembly {
        let line = |(index, text)| format!("\t{text} // {:X}: 00000000\n", 4 * index);
        Disassembly::read(&String::from_iter(lines.iter().enumerate().map(line))).unwrap()
    }

    #[test]
    fn buffer_accesses_have_their_widths_and_addresses() {
        let code = straight(&[
            "v_lshlrev_b32_e32 v1, 4, v0", // address
            "buffer_load_dwordx4 v1, s[0:3], s8 offen lds",
            "v_add_u32_e32 v2, 64, v1", // address
            "buffer_load_ushort v4, v2, s[0:3], 0 offen",
            "v_add_f32_e32 v4, 1.0, v4", // data
            "v_mov_b32_e32 v5, 0",       // data
            "v_or_b32_e32 v3, 8, v0",    // address
            "buffer_store_b64 v[4:5], v3, s[4:7], null offen",
        ]);
        assert_eq!(code.global_loads(), [16, 2]);
        assert_eq!(code.global_stores(), [8]);
        assert_eq!(code.addressing(&["buffer_"]), 3);
    }

    #[test]
    fn a_register_above_255_is_read_from_its_comment() {
        let listing = "\tv_mov_b32_e32 v5 /*v261*/, 0 // 0: 00000000\n\
            \tv_mov_b32_e32 v5, 1 // 4: 00000000\n\
            \tv_add_nc_u32_e32 v5, 1, v5 // 8: 00000000\n\
            \tds_load_b32 v8, v5 /*v261*/// C: 00000000\n";
        let code = Disassembly::read(listing).unwrap();
        assert_eq!(code.instructions()[3].text(), "ds_load_b32 v8, v5 /*v261*/");
        assert_eq!(code.addressing(&["ds_"]), 1);
    }

    #[test]
    fn only_what_leads_to_an_address_counts_as_addressing() {
        let lines = [
            "v_dual_lshrrev_b32 v1, 5, v0 :: v_dual_and_b32 v0, 31, v0", // both
            "v_mov_b32_e32 v2, 7",                                       // overwritten
            "v_lshl_add_u64 v[2:3], v[0:1], 4, s[4:5]",                  // global
            "global_load_b128 v[4:7], v[2:3], off",
            "v_add_f32_e32 v4, 1.0, v4",       // data
            "v_mul_u32_u24_e32 v2, 0x210, v1", // LDS
            "ds_store_b128 v2, v[4:7] offset:16",
            "v_add_nc_u32_e32 v8, 4, v2", // LDS
            "ds_load_b32 v8, v8 offset:528",
            "s_endpgm",
        ];
        let code = straight(&lines);
        let counts =
            [&["ds_"][..], &["global_"], &["ds_", "global_"]].map(|it| code.addressing(it));
        assert_eq!((counts, code.vector_alu()), ([3, 2, 4], 6));
    }
}
