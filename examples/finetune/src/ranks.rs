//! What the ranks of a data-parallel run must settle before they start, and how they share a step.

use anyhow::Result;
use candle_fused::World;

use crate::console;
use crate::flags::Invocation;
use crate::options::Options;

/// Makes sure that all ranks mean the same run, and fixes the number of batches in its steps.
pub fn settle(
    Invocation {
        options,
        flags,
        resumed,
    }: &mut Invocation,
    world: &World,
) -> Result<()> {
    if world.size() > 1 {
        options.check_rereadable()?;
    }
    // The ranks' clocks differ.
    let date = world.on_first_rank(|| anyhow::Ok(options.date.map(|date| date.to_string())))?;
    options.date = date.map(|date| date.parse()).transpose()?;
    flags.set("date", options.date);

    let Options {
        until,
        resume,
        output,
        ..
    } = options;
    let unsaved = format!(
        "--until {until:?}\n--resume {resume}\n--output {}",
        output.is_some()
    );
    world.check_equal("their flags", &(flags.lines_without_paths() + &unsaved))?;

    let kept = resumed
        .as_ref()
        .and_then(|run| run.step_batches(options.accumulate.get()));
    options.step_batches = kept.unwrap_or(options.accumulate.get() * world.size());
    Ok(())
}

pub fn announce(options: &Options, world: &World) {
    let (batches, ranks) = (options.step_batches, world.size());
    if ranks > 1 {
        console::say(format!(
            "{ranks} ranks share the {batches} batches of each step"
        ));
    }
}

/// One of `parts` equal shares of the records of a step's batch number `batch`.
#[derive(Debug, PartialEq)]
pub struct Portion {
    pub batch: usize,
    pub part: usize,
    pub parts: usize,
}

/// What `rank` takes of a step's `batches`. Whole ones go round, and those left over are cut for as many ranks
/// as they evenly serve.
pub fn portions(batches: usize, rank: usize, ranks: usize) -> impl Iterator<Item = Portion> {
    let left = batches % ranks;
    let whole = (rank..batches - left).step_by(ranks).map(|batch| Portion {
        batch,
        part: 0,
        parts: 1,
    });
    let parts = ranks.checked_div(left).filter(|parts| rank / parts < left);
    whole.chain(parts.map(|parts| Portion {
        batch: batches - left + rank / parts,
        part: rank % parts,
        parts,
    }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_record_goes_to_one_rank() {
        for (batches, ranks) in
            (0..20).flat_map(|batches| (1..10).map(move |ranks| (batches, ranks)))
        {
            let mut takers = vec![[0; 12]; batches];
            for rank in 0..ranks {
                assert!(portions(batches, rank, ranks).count() <= batches.div_ceil(ranks));
                for Portion { batch, part, parts } in portions(batches, rank, ranks) {
                    takers[batch]
                        .iter_mut()
                        .skip(part)
                        .step_by(parts)
                        .for_each(|count| *count += 1);
                }
            }
            assert_eq!(
                takers,
                vec![[1; 12]; batches],
                "{batches} batches, {ranks} ranks"
            );
        }
        assert!((0..8).all(|rank| portions(2, rank, 8).count() == 1));
    }
}
