"""Which allocations grow with the batch."""

import re
from math import prod

import numpy as np

from memprof.categories import Ledger
from memprof.errors import EvidenceError
from memprof.graph.phases import BACKWARD, FORWARD, OPTIMIZER
from memprof.trace import Category, Ints, Mask, Phase, pick
from memprof.trace.columns import group_ids, join, marked, rank_in_group, total
from memprof.trace.shapes import LARGEST_NUMBER, item_size, parse_shape

_SELECTS = re.compile(
    r"aten::(select|slice|narrow|index|index_select|gather|split\w*|chunk|unbind)$"
)
# These carry a weight's gradient along without summing over the batch.
_PASSES_ON = re.compile(r"aten::(add_?|to|_to_copy|copy_|clone|contiguous|reshape|cat|stack)$")
_TRANSPOSES = re.compile(r"aten::(transpose|conj)$")


class Batch:
    """Columns over the rows of a whole run's ledger."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger, self._rows, self._uses = ledger, ledger.rows, ledger.trace.uses
        self._phase = ledger.structure.phases.of_op
        self._elements = ledger.strings.map(self._uses.shape, lambda text: prod(parse_shape(text)))

    def size(self) -> int:
        """The first dimension of the first input that the model reads."""
        uses = self._uses
        is_read = self._is(Category.INPUT)[uses.allocation] & (self._phase[uses.op] == FORWARD)
        is_read &= ~self._named(_SELECTS)[uses.op] | (self._ledger.trace.ops.call[uses.op] >= 0)
        for text in self._ledger.strings.decode(uses.shape[is_read][:64]):
            if shape := parse_shape(text or "[]"):
                return shape[0]
        raise EvidenceError(
            "batch_scale needs the batch, and no input of a model was found in this trace. "
            "Record a forward pass whose batch is made outside the model, with memprof.record()."
        )

    def scaling(self) -> Mask:
        rows, structure, size = self._rows, self._ledger.structure, self.size()
        where = self._ledger.strings.where
        is_input = self._is(Category.INPUT)
        is_input &= (
            (rows.made == 0)
            | (rows.shape < 0)
            | where(rows.shape, lambda s: size in parse_shape(s))
        )
        # Masks and first hidden states take only their shape from the batch.
        is_shaped = where(rows.shape, lambda text: _leads(parse_shape(text), size))
        is_shaped &= self._is(Category.ACTIVATION) & ~pick(self._model_ops(), rows.maker, True)
        # The optimizer makes the weights depend on the last batch, which is beside the point.
        ops = structure.flow.downstream(self._users(is_input | is_shaped), self._phase != OPTIMIZER)
        ops &= self._phase != OPTIMIZER
        forward = structure.autograd.forward
        ops = np.where((self._phase == BACKWARD) & (forward >= 0), pick(ops, forward, False), ops)
        computed = self._is(Category.ACTIVATION, Category.AUTOGRAD_DETAIL, Category.TEMPORARY)
        computed &= pick(ops, rows.maker, False) & (rows.bytes > LARGEST_NUMBER)
        computed &= ~self.weight_copies() & ~self._weight_gradients()
        return computed | is_shaped | (is_input & self._is_read_whole())

    def sizes(self, scale: float) -> Ints:
        """The bytes to scale from.

        A batch of one lets `matmul` fold batch and heads without a copy, so a slice of a fused
        projection keeps the whole of it alive. Any larger batch saves a copy of just the slice.
        """
        rows, uses = self._rows, self._uses
        if self.size() > 1 or scale <= 1:
            return rows.bytes
        in_backward = self._phase[uses.op] == BACKWARD
        in_product = (self._ledger.trace.ops.name == self._ledger.strings.find("aten::bmm"))[
            uses.op
        ]
        seen = self._elements * self._ledger.strings.map(uses.dtype, item_size, 0)
        read = total(uses.allocation, seen * (in_backward & in_product), len(rows))
        other = in_backward & ~in_product & ~self._named(_TRANSPOSES)[uses.op]
        is_sliced = (read > 0) & ~marked(uses.allocation[other], len(rows)) & (rows.saved > 0)
        return np.where(is_sliced, np.minimum(read, rows.bytes), rows.bytes)

    def weight_copies(self) -> Mask:
        """Casts and reordered copies: as many elements as a weight of their operator, and not
        passed on. Where sizes coincide, each weight accounts for one of them."""
        rows, uses, autograd = self._rows, self._uses, self._ledger.structure.autograd
        in_forward = self._phase[uses.op] == FORWARD
        weights = np.flatnonzero(self._is(Category.PARAMETER)[uses.allocation] & in_forward)
        is_private = ~marked(uses.allocation[in_forward], len(rows)) & self._in(Phase.FORWARD)
        is_scratch = self._is(Category.TEMPORARY)
        made = np.flatnonzero((is_private | is_scratch) & (rows.maker >= 0))
        maker = rows.maker[made]
        layer = np.where(autograd.forward[maker] >= 0, autograd.forward[maker], maker)
        one, two = join(layer, uses.op[weights])
        elements = self._elements[weights[two]]
        fits = (rows.bytes[made[one]] == 2 * elements) | (rows.bytes[made[one]] == 4 * elements)
        block, weight = made[one[fits]], weights[two[fits]]
        once = rank_in_group(group_ids(weight, rows.bytes[block])[0]) == 0
        return marked(block[once | is_scratch[block]], len(rows))

    def _weight_gradients(self) -> Mask:
        """Gradients of weights on their way to AccumulateGrad."""
        rows, uses = self._rows, self._uses
        accumulates = self._ledger.structure.autograd.accumulates
        in_backward = self._in(Phase.BACKWARD)
        # Only a weight's AccumulateGrad counts: an input can be a leaf too.
        sizes = np.unique(self._elements[self._is(Category.PARAMETER)[uses.allocation]])
        arriving = accumulates[uses.op] & np.isin(self._elements, sizes)
        found = marked(uses.allocation[arriving], len(rows)) | self._is(Category.GRADIENT)
        passes = self._named(_PASSES_ON) & (self._phase == BACKWARD)
        while True:
            written = uses.op[(uses.writes > 0) & found[uses.allocation]]
            carriers = marked(np.append(rows.maker[found], written), len(passes)) & passes
            more = marked(uses.allocation[carriers[uses.op]], len(rows)) & in_backward & ~found
            if not more.any():
                return found
            found |= more

    def _is_read_whole(self) -> Mask:
        """A data set is only ever selected from, and stays as it is."""
        rows, uses = self._rows, self._uses
        seen = self._elements * self._ledger.strings.map(uses.dtype, item_size, 0)
        whole = ~self._named(_SELECTS)[uses.op] & (2 * seen > rows.bytes[uses.allocation])
        return marked(uses.allocation[whole], len(rows))

    def _model_ops(self) -> Mask:
        return self._ledger.structure.flow.downstream(self._users(self._is(Category.PARAMETER)))

    def _users(self, blocks: Mask) -> Mask:
        return marked(self._uses.op[blocks[self._uses.allocation]], len(self._phase))

    def _is(self, *categories: Category) -> Mask:
        return np.isin(self._rows.category, self._ledger.strings.codes(categories))

    def _in(self, phase: Phase) -> Mask:
        made_in: Mask = self._rows.phase == self._ledger.strings.find(phase)
        return made_in

    def _named(self, pattern: re.Pattern[str]) -> Mask:
        return self._ledger.strings.where(self._ledger.trace.ops.name, pattern.match)


def _leads(shape: tuple[int, ...], size: int) -> bool:
    return size > 1 and len(shape) > 1 and shape[0] == size and shape != (size, size)
