"""Memory from before the window that no event describes.

Shapes show part of it. On an accelerator the allocator's total gives the rest, as `untraced`.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from memprof.categories.facts import ZERO_GRAD, Facts
from memprof.categories.layers import (
    Tensor,
    arguments,
    first_arguments,
    layer_weights,
    leaf_ops,
    weight_positions,
)
from memprof.categories.ledger import Rows, level_at
from memprof.graph.phases import BACKWARD, FORWARD, OPTIMIZER, OPTIMIZER_STEP
from memprof.graph.places import scopes_named
from memprof.trace import BEFORE, NEVER, NONE, Category, Evidence, Ints, Origin
from memprof.trace.columns import run_starts
from memprof.trace.shapes import dtype_name

# Tensors of state for each weight, in the optimizers of torch.optim.
_STATE = {"Adagrad": 1, "RMSprop": 1, "ASGD": 1, "Muon": 1, "Adadelta": 2, "Rprop": 2}
_ADAM = re.compile(r"(Fused|Sparse|N|R)?Adam(W|ax)?$")
_REASONS = {
    Category.PARAMETER: "inferred: sized by the shapes of gradients and of layers' weights",
    Category.GRADIENT: "inferred: an earlier gradient, which backward adds to or zero_grad frees",
    Category.OPTIMIZER_STATE: "inferred: what this optimizer keeps for a weight of this shape",
    Category.INPUT: "inferred: sized by the shape given to the first layer or the loss",
}


class Guess(NamedTuple):
    category: Category
    tensor: Tensor
    module: int = NONE
    end: int = NEVER


def add_earlier(facts: Facts, rows: Rows) -> Rows:
    """`rows`, and rows for what they leave unexplained."""
    totals, cpu = facts.trace.totals, facts.strings.find("cpu")
    totals = totals.take((totals.allocated >= 0) & (totals.device != cpu))
    devices = np.unique(np.append(totals.device, rows.device[rows.device != cpu]))
    # Shapes name no device. With several accelerators they cannot be placed, nor in a GPU run
    # that has only CPU events.
    if not len(devices) and Evidence.KERNELS not in facts.trace.evidence:
        return rows.concat(_from_shapes(facts, rows, cpu, NEVER))
    for device in np.unique(totals.device).tolist():
        own = totals.take(totals.device == device)
        rest = own.allocated - level_at(rows.take(rows.device == device), own.time)
        floor = max(int(rest.min()), 0)
        if len(devices) == 1:
            shown = _from_shapes(facts, rows.take(rows.device == device), device, floor)
            rows, rest = rows.concat(shown), rest - shown.bytes.sum()
        rows = rows.concat(_untraced(facts, device, own.time, rest.clip(0)))
    return rows


def _untraced(facts: Facts, device: int, time: Ints, level: Ints) -> Rows:
    """One row for what is always there, and one for each stretch with more."""
    floor, changes = level.min(), np.flatnonzero(run_starts(level))
    rows = _rows(
        device=device,
        bytes=np.append(floor, level[changes] - floor),
        start=np.append([BEFORE, BEFORE], time[changes[1:]]),
        end=np.concatenate([[NEVER], time[changes[1:]], [NEVER]]),
        category=facts.strings.code(Category.UNTRACED),
        reason=facts.strings.code("in the allocator's total, but in no event"),
    )
    return rows.take(rows.bytes > 0)


def _rows(**columns: ArrayLike) -> Rows:
    return Rows.of(origin=Origin.INFERRED, saved=0, made=0, last_use=BEFORE, **columns)


def _from_shapes(facts: Facts, known: Rows, device: int, room: int) -> Rows:
    """Guesses for as long as they fit in `room`, less those that `known` rows already cover."""
    if not (facts.ops.dtypes >= 0).any():
        return Rows.of()
    code, kept = facts.strings.code, []
    covered = {category: _covered(facts, known, category) for category in _REASONS}
    for guess in _guesses(facts):
        size = guess.tensor.bytes
        if covered[guess.category] >= size:
            covered[guess.category] -= size
        elif size <= room:
            kept.append(guess)
            room -= size
    return _rows(
        bytes=[guess.tensor.bytes for guess in kept],
        device=device,
        start=BEFORE,
        end=[guess.end for guess in kept],
        category=[code(guess.category) for guess in kept],
        reason=[code(_REASONS[guess.category]) for guess in kept],
        module=[guess.module for guess in kept],
        shape=[code(str(list(guess.tensor.shape))) for guess in kept],
        dtype=[code(dtype_name(guess.tensor.dtype)) for guess in kept],
    )


def _covered(facts: Facts, known: Rows, category: Category) -> int:
    own = known.take(known.category == facts.strings.find(category))
    if category == Category.GRADIENT:
        return int(own.bytes[own.start == BEFORE].sum())
    if category == Category.INPUT:
        first = facts.phases.runs.start[facts.phases.runs.name == FORWARD][:1]
        return int(level_at(own, first).sum())
    return int(own.bytes[own.end == NEVER].sum())


def _guesses(facts: Facts) -> Iterator[Guess]:
    leaves = leaf_ops(facts)
    run, trained = facts.phases.run_of_op[leaves], Counter[Tensor]()
    for rows in np.split(leaves, np.flatnonzero(np.diff(run)) + 1):
        trained |= first_arguments(facts, rows)
    weights = _weights(facts, trained)
    if not weights:
        return
    yield from weights
    # In the first backward pass, AccumulateGrad can add only to a gradient from before.
    first_pass = np.flatnonzero(facts.phases.runs.name == BACKWARD)[:1]
    adds = facts.autograd.accumulates & (facts.ops.name == facts.strings.find("aten::add_"))
    adds &= np.isin(facts.phases.run_of_op, first_pass)
    for tensor in first_arguments(facts, np.flatnonzero(adds)).elements():
        yield Guess(Category.GRADIENT, tensor)
    unclaimed = trained.copy()
    copies, cleared = _state_tensors(facts), _late_clearing(facts)
    for weight in weights:
        if unclaimed[weight.tensor] > 0:
            unclaimed[weight.tensor] -= 1
            yield from [weight._replace(category=Category.OPTIMIZER_STATE)] * copies
            if cleared is not None and not adds.any():
                yield weight._replace(category=Category.GRADIENT, end=cleared)
    yield from (Guess(Category.INPUT, tensor) for tensor in _batch(facts))


def _weights(facts: Facts, trained: Counter[Tensor]) -> list[Guess]:
    """What layers used, which includes frozen weights, and whatever else got a gradient."""
    modules: defaultdict[Tensor, list[int]] = defaultdict(list)
    embeddings = set()
    for tensor, module, is_embedding in layer_weights(facts):
        modules[tensor].append(module)
        embeddings |= {tensor} if is_embedding else set()
    for tensor in embeddings:  # layers of its shape may be tied to it, unless each gets a gradient
        del modules[tensor][max(trained[tensor], 1) :]
    # Compiled code shows layers the weights already cast or transposed.
    shapes = {shape for tensor in trained for shape in (tensor.shape, tensor.shape[::-1])}
    found = {t: m for t, m in modules.items() if t in trained or t.shape not in shapes}
    # Data can be a leaf too, as the input of a reentrant checkpoint is.
    is_layer = facts.strings.where(facts.ops.name, weight_positions)
    takes_data_first = is_layer & ~facts.strings.where(
        facts.ops.name, lambda n: 0 in weight_positions(n)
    )
    data = first_arguments(facts, np.flatnonzero(takes_data_first)) if modules else Counter()
    for tensor, count in trained.items():
        if tensor not in data:
            found[tensor] = found.get(tensor, []) + [NONE] * (count - len(found.get(tensor, [])))
    return [Guess(Category.PARAMETER, t, module) for t, each in found.items() for module in each]


def _late_clearing(facts: Facts) -> int | None:
    """When zero_grad first ran, if last step's gradients were alive through a forward pass.

    They were if the loop clears only after forward, and its optimizer has stepped before.
    """
    clears, updates, runs = (
        scopes_named(facts.trace, ZERO_GRAD),
        facts.phases.updates,
        facts.phases.runs,
    )
    forward, backward = (runs.start[runs.name == phase] for phase in (FORWARD, BACKWARD))
    if not (len(clears) and len(updates) and len(forward) and len(backward)):
        return None
    is_late = forward[0] < clears.end.min() < backward[0] and clears.end.max() < updates.end[-1]
    has_stepped = _state_tensors(facts) and not facts.labelled(Category.OPTIMIZER_STATE).any()
    return int(clears.end.min()) if is_late and has_stepped else None


def _state_tensors(facts: Facts) -> int:
    steps = scopes_named(facts.trace, OPTIMIZER_STEP)
    names = {
        text.partition("#")[2].removesuffix(".step")
        for text in facts.strings.decode(np.unique(steps.name))
    }
    stepping = facts.ops.name[facts.phases.of_op == OPTIMIZER]
    work = " ".join(filter(None, facts.strings.decode(np.unique(stepping))))
    counts = []
    for name in names - {"ZeroRedundancyOptimizer"}:
        if _ADAM.match(name):
            counts.append(2 + (name != "Adamax" and "maximum" in work))
        else:  # SGD scales a tensor in place only for momentum
            counts.append(int("mul_" in work) if name == "SGD" else _STATE.get(name, 0))
    return 0 if "ZeroRedundancyOptimizer" in names else min(counts, default=0)


def _batch(facts: Facts) -> Iterator[Tensor]:
    """The data of the first layer, and the target of the first loss."""
    ops, strings = facts.ops, facts.strings
    forward = (facts.phases.of_op == FORWARD) & (ops.dtypes >= 0)
    for row in np.flatnonzero(forward & strings.where(ops.name, weight_positions))[:1].tolist():
        weights = weight_positions(strings.text(ops.name[row]))
        given = arguments(strings, ops.shapes[row], ops.dtypes[row])
        data = [tensor for at, tensor in given.items() if at not in weights][:1]
        made = (facts.phase == FORWARD) & (facts.blocks.start < ops.start[row])
        made &= facts.made_by(strings.where(ops.name, lambda name: name.startswith("aten::")))
        yield from (tensor for tensor in data if tensor.bytes not in facts.blocks.bytes[made])
    is_loss = strings.where(ops.name, re.compile(r"aten::\w+_loss$").match) & (ops.call < 0)
    for row in np.flatnonzero(forward & is_loss)[:1].tolist():
        if target := arguments(strings, ops.shapes[row], ops.dtypes[row]).get(1):
            yield target
