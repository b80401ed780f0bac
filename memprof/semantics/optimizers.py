"""The optimizers that memprof knows: one `Optimizer` record for each, in `OPTIMIZERS`.

No other code may branch on an optimizer's name. Ask its record.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import NamedTuple

from memprof.semantics.frames import FramePattern

STEP = re.compile(r"Optimizer\.step#")
ZERO_GRAD = re.compile(r"Optimizer\.zero_grad#")
STEP_CODE = FramePattern(r"torch/optim/optimizer\.py$", "wrapper$")
TORCH_OPTIM_CODE = FramePattern(r"torch/optim/(?!optimizer|lr_scheduler)\w+\.py$", "")
STATE_INIT_CODE = FramePattern(TORCH_OPTIM_CODE.file, "_init_group$")
STATE_INIT_OPS = re.compile(r"aten::((new_)?(zeros|full|ones|empty)\w*|clone|to|lift_fresh)$")
# Outside forward, these show sparse gradients, which fused steps and most optimizers reject.
SPARSE_GRADIENT_OPS = re.compile(r"aten::(coalesce|sparse_mask|_?sparse_coo_tensor\w*|_values)$")

Shape = tuple[int, ...]
TICKS_PER_WEIGHT = 5  # the units of time that a predicted `step()` spends on each weight


class Size(IntEnum):
    """How large a temporary tensor is, given its weight."""

    WEIGHT = 0
    UPCAST = 1  # a float32 copy, which only a narrower weight needs
    COLUMN_SUMS = 2  # CUDA's partial sums, for a reduction over the axis before the last
    BLAS_WORKSPACE = 3  # if each matrix product takes its own, as from torch 2.15


class Scratch(NamedTuple):
    """A temporary tensor of `step()`, for one weight of a parameter group."""

    weight: int  # the index in the group
    start: int  # in ticks since the group's update began
    end: int
    size: Size = Size.WEIGHT


class OptionalState(NamedTuple):
    """One more weight-sized state tensor, which a constructor argument turns on."""

    operator: str  # a part of the name of an operator that `step()` runs only then
    what_if_name: str | None = None  # selects this variant in `what_if(optimizer=)`


class Replacement(NamedTuple):
    """What `suggest()` shows to switch to an optimizer."""

    effect: str  # how training changes, as whole sentences
    code: tuple[str, ...]  # lines that rebind `optimizer`. They may use `torch` and `model`
    trainer_name: str | None = None  # for `TrainingArguments(optim=)` in transformers


@dataclass(frozen=True)
class Optimizer:
    """An optimizer with its default arguments.

    Attributes:
        name: The class name.
        state: Returns the shapes of the state tensors for a weight of the given shape.
        file: A regular expression for the path of its source, by which subclasses and wrappers
            are recognised.
        name_pattern: A regular expression for other class names that keep the same state.
        operators: Recognises it in a trace without stacks, from the joined operator names.
        optional_state: State that only some runs have.
        has_step_count: Whether each weight has a float32 `step`, on the CPU unless it is fused.
        scratch: Yields the temporaries of one parameter group's update, given the weights' shapes
            and whether the foreach implementation runs. With this set, `what_if(optimizer=)`
            accepts the name in lower case.
        computes_in_float32: Whether the temporaries are float32 for narrower weights too.
        can_fuse: Whether it takes `fused=True`.
        trainer_fused_name: The fused version's name for `TrainingArguments(optim=)`.
        is_wrapper: Whether it delegates to another optimizer, which `suggest()` cannot reach.
        replacement: With this and `scratch` set, `suggest()` proposes switching to it.
        trainer_version_of: The name of the optimizer in whose place `suggest()` proposes this one
            for a run of transformers' `Trainer`.
    """

    name: str
    state: Callable[[Shape], list[Shape]]
    file: str | None = None
    name_pattern: str | None = None
    operators: Callable[[str], bool] | None = None
    optional_state: OptionalState | None = None
    has_step_count: bool = True
    scratch: Callable[[Sequence[Shape], bool], Iterator[Scratch]] | None = None
    computes_in_float32: bool = False
    can_fuse: bool = False
    trainer_fused_name: str | None = None
    is_wrapper: bool = False
    replacement: Replacement | None = None
    trainer_version_of: str | None = None

    @property
    def weight_sized_tensors(self) -> int:
        """The number of state tensors that are as large as a matrix weight."""
        matrix = (2, 3)
        return self.state(matrix).count(matrix)

    def with_optional_state(self) -> "Optimizer":
        return replace(self, state=lambda shape: [*self.state(shape), shape], replacement=None)


def like_weight(count: int) -> Callable[[Shape], list[Shape]]:
    """Returns the `state` of an optimizer that keeps `count` tensors of each weight's shape."""
    return lambda shape: [shape] * count


def _factored_state(shape: Shape) -> list[Shape]:
    return [(*shape[:-1], 1), (*shape[:-2], 1, shape[-1])] if len(shape) > 1 else [shape]


def _no_scratch(weights: Sequence[Shape], is_foreach: bool) -> Iterator[Scratch]:
    return iter(())


def _adam_scratch(weights: Sequence[Shape], is_foreach: bool) -> Iterator[Scratch]:
    """The square root of `exp_avg_sq`. The for-loop implementation divides it into a second
    tensor, `denom`, which lives until the next weight's is computed."""
    last = TICKS_PER_WEIGHT * len(weights) - 1
    for at in range(len(weights)):
        tick = TICKS_PER_WEIGHT * at
        if is_foreach:
            yield Scratch(at, tick, last)
        else:
            yield Scratch(at, tick, tick + 2)
            yield Scratch(at, tick + 1, min(tick + TICKS_PER_WEIGHT + 2, last))


def _adafactor_scratch(weights: Sequence[Shape], is_foreach: bool) -> Iterator[Scratch]:
    """Adafactor uses the for-loop implementation on every device. The variance estimate becomes
    the update, and lives until the next weight's is computed. The squared gradient of a 1-D weight
    lives until that of the next 1-D weight."""
    ticks = TICKS_PER_WEIGHT
    last = ticks * len(weights) - 1
    vectors = [at for at, shape in enumerate(weights) if len(shape) < 2]
    for at, following in zip(vectors, [*vectors[1:], len(weights)], strict=False):
        yield Scratch(at, ticks * at, min(ticks * following + 1, last))
    for at, shape in enumerate(weights):
        tick = ticks * at
        yield Scratch(at, tick + 2, min(tick + ticks + 3, last))
        if len(shape) > 1:
            yield Scratch(at, tick, tick + 1, Size.COLUMN_SUMS)
            yield Scratch(at, tick + 2, tick + 3, Size.BLAS_WORKSPACE)


def _transformers_adafactor_scratch(
    weights: Sequence[Shape], is_foreach: bool
) -> Iterator[Scratch]:
    """The squared gradient, its sum with `eps`, the update and the negated update. The update lives
    until the next weight's sum is computed."""
    last = TICKS_PER_WEIGHT * len(weights)
    for at in range(len(weights)):
        tick = TICKS_PER_WEIGHT * at
        end = tick + TICKS_PER_WEIGHT
        yield from [Scratch(at, tick, end, Size.UPCAST)] * 2  # the gradient and the weight
        yield Scratch(at, tick, tick + 2)
        yield Scratch(at, tick + 1, tick + 4)
        yield Scratch(at, tick + 3, min(end + 2, last))
        yield Scratch(at, tick + 4, end)
        if len(weights[at]) > 1:
            yield Scratch(at, tick + 2, tick + 3, Size.COLUMN_SUMS)


def _in_torch(module: str) -> str:
    return rf"torch/optim/_?{module}\.py$"


_AMSGRAD = OptionalState("maximum")
OPTIMIZERS = [
    Optimizer(
        "Adam",
        like_weight(2),
        _in_torch("adam"),
        operators=lambda ops: "_fused_adam" in ops or ("lerp_" in ops and "addcdiv_" in ops),
        optional_state=_AMSGRAD,
        scratch=_adam_scratch,
        can_fuse=True,
    ),
    Optimizer(
        "AdamW",
        like_weight(2),
        _in_torch("adamw"),
        optional_state=_AMSGRAD,
        scratch=_adam_scratch,
        can_fuse=True,
        trainer_fused_name="adamw_torch_fused",
    ),
    Optimizer(
        "SGD",
        like_weight(0),
        _in_torch("sgd"),
        optional_state=OptionalState("mul_", "sgd_momentum"),  # only momentum scales in place
        has_step_count=False,
        scratch=_no_scratch,
        can_fuse=True,
    ),
    Optimizer(
        "transformers_Adafactor",
        lambda shape: [*_factored_state(shape), ()],
        has_step_count=False,
        scratch=_transformers_adafactor_scratch,
        computes_in_float32=True,
        replacement=Replacement(
            "Adafactor has no momentum, so tune `lr` again.",
            (
                "from transformers.optimization import Adafactor",
                'kept = "params", "lr", "weight_decay"',
                "optimizer = Adafactor(",
                "    [{key: g[key] for key in kept if key in g} for g in optimizer.param_groups],",
                "    scale_parameter=False,",
                "    relative_step=False,",
                ")",
            ),
            trainer_name="adafactor",
        ),
        trainer_version_of="Adafactor",
    ),
    Optimizer(
        "Adafactor",
        _factored_state,
        scratch=_adafactor_scratch,
        replacement=Replacement(
            "Adafactor has no momentum for a scheduler to cycle, and its step size is relative "
            "to the weights, so tune `lr` again.",
            (
                'dropped = "eps", "foreach", "fused", "d"',
                "optimizer = torch.optim.Adafactor(",
                "    {key: value for key, value in group.items() if key not in dropped}",
                "    for group in optimizer.param_groups",
                ")",
            ),
        ),
    ),
    Optimizer("Adadelta", like_weight(2), _in_torch("adadelta")),
    Optimizer("Adagrad", like_weight(1), _in_torch("adagrad"), can_fuse=True),
    Optimizer("Adamax", like_weight(2), _in_torch("adamax")),
    Optimizer("ASGD", like_weight(1), _in_torch("asgd")),
    Optimizer("Muon", like_weight(1), _in_torch("muon"), has_step_count=False),
    Optimizer("NAdam", like_weight(2), _in_torch("nadam"), optional_state=_AMSGRAD),
    Optimizer("RAdam", like_weight(2), _in_torch("radam"), optional_state=_AMSGRAD),
    Optimizer("RMSprop", like_weight(1), _in_torch("rmsprop")),
    Optimizer("Rprop", like_weight(2), _in_torch("rprop")),
    Optimizer(
        "FusedAdam",
        like_weight(2),
        name_pattern=r"(Fused|Sparse|N|R)Adam(W|ax)?",
        optional_state=_AMSGRAD,
    ),
    # Each rank keeps the state of only some weights, so no weight is sure to have any.
    Optimizer("ZeroRedundancyOptimizer", like_weight(0), is_wrapper=True),
]
MAX_STATE_TENSORS = max(
    each.weight_sized_tensors + bool(each.optional_state) for each in OPTIMIZERS
)


def find_optimizer(name: str) -> Optimizer | None:
    """Returns the record for a class name. An exact name takes precedence over a pattern."""
    found = [each for each in OPTIMIZERS if each.name == name] or [
        each for each in OPTIMIZERS if each.name_pattern and re.fullmatch(each.name_pattern, name)
    ]
    return found[0] if found else None


def predictable_optimizers() -> dict[str, Optimizer]:
    """Returns the optimizers that `what_if(optimizer=)` accepts, by the names that it takes."""
    found = {}
    for each in OPTIMIZERS:
        if each.scratch:
            found[each.name.lower()] = each
            if each.optional_state and each.optional_state.what_if_name:
                found[each.optional_state.what_if_name] = each.with_optional_state()
    return found


def name_from_scope(step_scope: str) -> str:
    """Returns `AdamW` for `Optimizer.step#AdamW.step`."""
    return step_scope.partition("#")[2].removesuffix(".step")


def is_known(optimizer: str) -> bool:
    return find_optimizer(optimizer) is not None


def name_from_stacks_or_operators(files: list[str], operators: list[str]) -> str | None:
    """Returns the name of the known optimizer that a `step()` of an unknown class runs, judging by
    the files in its stacks, or else by its operators."""
    joined = " ".join(operators)
    names = [
        each.name
        for each in OPTIMIZERS
        if each.file and any(re.search(each.file, file) for file in files)
    ] or [each.name for each in OPTIMIZERS if each.operators and each.operators(joined)]
    return min(names, default=None)  # AdamW runs Adam's code too


def state_tensors(optimizer: str, operators: list[str]) -> int:
    """Returns the number of weight-sized state tensors for each weight, or 0 for an unknown
    optimizer. The `operators` of its `step()` show whether the optional state is on."""
    if (record := find_optimizer(optimizer)) is None:
        return 0
    optional = record.optional_state
    has_optional = optional is not None and any(optional.operator in name for name in operators)
    return record.weight_sized_tensors + has_optional


def shared_state_length(weights: Sequence[int]) -> int | None:
    """Returns the elements of a state tensor that is one vector over all of an optimizer's weights,
    given the elements of each. LBFGS keeps such vectors in the state of its first weight."""
    return sum(weights) if sum(weights) > max(weights, default=0) else None
