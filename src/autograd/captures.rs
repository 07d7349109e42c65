//! Ends a checkpointed function's graph where one of this crate's operators reads an activation from
//! outside it.

use candle_core::{Result, Tensor};

use crate::backend::clock::{Time, created_at};
use crate::backend::task_local::task_local;

/// Makes what takes an activation's place in the graph.
pub(crate) type MakeStandIn = fn(&Tensor) -> Result<Tensor>;

pub(crate) struct Capture {
    pub activation: Tensor,
    pub stand_in: Tensor,
}

struct Scope {
    start: Time,
    make_stand_in: MakeStandIn,
    captures: Vec<Capture>,
}

task_local!(static INNERMOST: Option<Scope>);

/// Runs `function`, for which tensors from before `start` are outside, and returns what it captured.
pub(crate) fn within<R>(
    start: Time,
    make_stand_in: MakeStandIn,
    function: impl FnOnce() -> R,
) -> (R, Vec<Capture>) {
    let scope = Scope {
        start,
        make_stand_in,
        captures: Vec::new(),
    };
    INNERMOST.scoped(Some(scope), || {
        let result = function();
        let captures = INNERMOST.replace(None).map(|scope| scope.captures);
        (result, captures.unwrap_or_default())
    })
}

/// When the innermost checkpoint began, or 0 outside any.
pub(super) fn start() -> Time {
    INNERMOST.with(|scope| scope.as_ref().map_or(0, |scope| scope.start))
}

/// What a node that reads the tracked `input` has its edge to.
pub(super) fn edge_to(input: &Tensor) -> Result<Tensor> {
    INNERMOST.with(|scope| {
        let is_outside = |scope: &&mut Scope| created_at(input) < scope.start;
        let Some(scope) = scope.as_mut().filter(is_outside) else {
            return Ok(input.clone());
        };
        if input.is_variable() {
            return Ok(input.clone());
        }
        let is_same = |capture: &&Capture| capture.activation.id() == input.id();
        if let Some(capture) = scope.captures.iter().find(is_same) {
            return Ok(capture.stand_in.clone());
        }
        let stand_in = (scope.make_stand_in)(input)?;
        scope.captures.push(Capture {
            activation: input.clone(),
            stand_in: stand_in.clone(),
        });
        Ok(stand_in)
    })
}
