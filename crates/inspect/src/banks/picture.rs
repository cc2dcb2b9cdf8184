//! Draws a comparison: the bank of each element, and the bank that each lane accesses in each
//! cycle.

use std::collections::BTreeMap;

use wavetile::{Banks, Error, LdsAccess};

use super::{Candidate, Comparison, Cost};

const MARGIN: usize = 20;
/// The rows and columns of the tile that are drawn, and the side of each element.
const CORNER: [usize; 2] = [16, 32];
const ELEMENT: usize = 9;
/// Where the charts of the banks begin, their least width, and the height of a cycle in them.
const CHART_LEFT: usize = MARGIN + CORNER[1] * ELEMENT + 80;
const CHART_WIDTH: usize = 736;
const NARROWEST_BANK: usize = 18;
const CYCLE: usize = 18;
/// The styles of a lane's box and of its number.
const SERVED: [&str; 2] = ["fill='#e2e8f0'", ""];
const WAITING: [&str; 2] = ["fill='#b91c1c'", "fill='white'"];
const QUIET: &str = "fill='#555'";

/// The group of lanes that takes longest in an access.
struct Worst {
    banks: usize,
    width: usize,
    /// Each active lane with its address.
    lanes: Vec<(usize, usize)>,
}

#[derive(Default)]
struct Canvas {
    body: String,
    right: usize,
}

impl Comparison {
    /// An SVG picture under the heading `title`.
    pub fn svg(&self, title: &str) -> Result<String, Error> {
        let mut canvas = Canvas::default();
        canvas.text([MARGIN, 30], "font-size='17' font-weight='bold'", title);
        let mut y = 34;
        let assumed = "? marks a result that rests on an assumption about this chip's banks.";
        let legend = [
            "Left: the tile's first rows and columns, coloured by bank. The outlined elements are \
             stored together, by one group of lanes.",
            "Right: the numbered lanes of the slowest group, each under the banks that it uses. \
             3+ is lane 3 with others in the same word.",
            "A bank serves one 4-byte word in a cycle, so red lanes wait: that is a conflict.",
        ];
        for line in legend.into_iter().chain(self.assumed().then_some(assumed)) {
            y += 17;
            canvas.text([MARGIN, y], QUIET, line);
        }
        for (name, candidate) in self.candidates() {
            canvas.rect(
                [MARGIN, y + 16],
                [CHART_LEFT + CHART_WIDTH - MARGIN, 1],
                "fill='#ccc'",
            );
            y += 40;
            canvas.text([MARGIN, y], "font-size='15' font-weight='bold'", name);
            let summary = format!(
                "{} bytes; offset = {}",
                candidate.bytes,
                candidate.formula()
            );
            canvas.text([MARGIN + 76, y], "font-family='monospace'", &summary);
            let [store, load] = self.accesses.map(|access| self.worst(candidate, &access));
            let store = store?;
            let tile_end = canvas.tile(y + 14, candidate, &store);
            y = canvas.chart(y + 24, "Store", &candidate.store, &store, store.banks);
            y = canvas.chart(y + 24, "Load", &candidate.load, &load?, store.banks);
            y = y.max(tile_end);
        }
        let (width, height) = (canvas.right + MARGIN, y + MARGIN);
        Ok(format!(
            "<svg xmlns='http://www.w3.org/2000/svg' width='{width}' height='{height}' \
             viewBox='0 0 {width} {height}' font-family='sans-serif' font-size='12'>\n\
             <rect width='{width}' height='{height}' fill='white'/>\n{}</svg>\n",
            canvas.body
        ))
    }

    fn worst(&self, candidate: &Candidate, access: &LdsAccess) -> Result<Worst, Error> {
        let instructions = Banks::of(self.arch).instructions(&candidate.layout, access)?;
        let width = instructions.width;
        let rule = Banks::of(self.arch).rule(access.direction(), width);
        let groups = rule.groups(access.distribution().workgroup().wave_size);
        let (mut most, mut lanes) = (0, Vec::new());
        for addresses in &instructions.addresses {
            for group in &groups {
                let active = group
                    .iter()
                    .filter_map(|&lane| Some((lane, addresses[lane]?)));
                let ways = rule.ways(width, active.clone().map(|(_, address)| address));
                if ways > most {
                    (most, lanes) = (ways, active.collect());
                }
            }
        }
        Ok(Worst {
            banks: rule.banks,
            width,
            lanes,
        })
    }
}

/// The banks' colours go once round the colour wheel.
fn colour(bank: usize, banks: usize) -> String {
    let channel = |phase: f64| {
        let turn = bank as f64 / banks as f64 - phase / 3.0;
        (175.0 + 75.0 * (turn * std::f64::consts::TAU).cos()) as u8
    };
    let [red, green, blue] = [0.0, 1.0, 2.0].map(channel);
    format!("fill='#{red:02x}{green:02x}{blue:02x}'")
}

impl Canvas {
    fn text(&mut self, [x, y]: [usize; 2], style: &str, text: &str) {
        let text = text
            .replace('&', "&amp;")
            .replace('<', "&lt;")
            .replace('>', "&gt;");
        // XML has no way to write these.
        let forbidden = |it: char| it.is_control() || matches!(it, '\u{fffe}' | '\u{ffff}');
        let text = text.replace(forbidden, " ");
        self.body += &format!("<text x='{x}' y='{y}' {style}>{text}</text>\n");
    }

    fn rect(&mut self, [x, y]: [usize; 2], [width, height]: [usize; 2], style: &str) {
        self.right = self.right.max(x + width);
        self.body +=
            &format!("<rect x='{x}' y='{y}' width='{width}' height='{height}' {style}/>\n");
    }

    /// Draws the tile, and returns the y coordinate of its bottom edge.
    fn tile(&mut self, top: usize, candidate: &Candidate, store: &Worst) -> usize {
        let [rows, columns] = [0, 1].map(|axis| candidate.shape[axis].min(CORNER[axis]));
        let mut outlined = Vec::new();
        for row in 0..rows {
            let offsets = &candidate.offsets[row * candidate.shape[1]..][..columns];
            let bank = |offset: &usize| offset / Banks::WORD % store.banks;
            let mut x = MARGIN;
            for word in offsets.chunk_by(|a, b| bank(a) == bank(b)) {
                let size = [word.len() * ELEMENT, ELEMENT];
                self.rect(
                    [x, top + row * ELEMENT],
                    size,
                    &colour(bank(&word[0]), store.banks),
                );
                x += size[0];
            }
            for (column, offset) in offsets.iter().enumerate() {
                let stores =
                    |&(_, first): &(usize, usize)| (first..first + store.width).contains(offset);
                if store.lanes.iter().any(stores) {
                    outlined.push([MARGIN + column * ELEMENT, top + row * ELEMENT]);
                }
            }
        }
        for corner in outlined {
            self.rect(corner, [ELEMENT; 2], "fill='none' stroke='black'");
        }
        top + rows * ELEMENT
    }

    /// Draws one line of lanes for each cycle, and returns the y coordinate of the bottom edge.
    /// `coloured` is the number of banks that the tile's colours are for.
    fn chart(
        &mut self,
        top: usize,
        name: &str,
        cost: &Cost,
        worst: &Worst,
        coloured: usize,
    ) -> usize {
        let caption = format!(
            "{name} of {} B a lane, {} cycles for the whole tile; conflicts: {}",
            cost.width,
            cost.cycles,
            cost.verdict()
        );
        self.text([CHART_LEFT, top], "", &caption);
        let step = (CHART_WIDTH / worst.banks).max(NARROWEST_BANK);
        let centred = "font-size='9' text-anchor='middle'";
        let label = format!("font-size='10' text-anchor='end' {QUIET}");
        let line = |cycle: usize| top + 6 + cycle * CYCLE;
        self.text([CHART_LEFT - 6, line(0) + 12], &label, "bank");
        for bank in 0..worst.banks {
            let x = CHART_LEFT + bank * step;
            let fill = match worst.banks == coloured {
                true => colour(bank, coloured),
                false => "fill='#ddd'".to_owned(),
            };
            self.rect([x, line(0)], [step - 1, CYCLE - 2], &fill);
            self.text([x + step / 2, line(0) + 12], centred, &bank.to_string());
        }

        let mut sharing = BTreeMap::<_, Vec<_>>::new();
        for &(lane, address) in &worst.lanes {
            sharing.entry(address / Banks::WORD).or_default().push(lane);
        }
        let mut sharing: Vec<_> = sharing.into_iter().collect();
        sharing.sort_by_key(|(_, lanes)| lanes[0]);
        let (mut depths, width) = (
            vec![0; worst.banks],
            worst.width.div_ceil(Banks::WORD) * step,
        );
        for (word, lanes) in sharing {
            let bank = word % worst.banks;
            depths[bank] += 1;
            let [x, y] = [CHART_LEFT + bank * step, line(depths[bank])];
            let [fill, ink] = if depths[bank] == 1 { SERVED } else { WAITING };
            self.rect([x, y], [width - 1, CYCLE - 2], fill);
            let more = if lanes.len() > 1 { "+" } else { "" };
            let (style, lane) = (format!("{centred} {ink}"), format!("{}{more}", lanes[0]));
            self.text([x + width / 2, y + 12], &style, &lane);
        }
        let cycles = depths.into_iter().max().unwrap_or(0);
        for cycle in 1..=cycles {
            self.text(
                [CHART_LEFT - 6, line(cycle) + 12],
                &label,
                &format!("cycle {cycle}"),
            );
        }
        line(cycles + 1)
    }
}
