"""Which allocations grow with the batch."""

from functools import cached_property

import numpy as np

from memprof.errors import EvidenceError
from memprof.graph.matching import ops_named
from memprof.graph.phases import BACKWARD, FORWARD, OPTIMIZER
from memprof.ledger import Ledger
from memprof.semantics import operators
from memprof.trace import NEVER, Category, Ints, Mask, Phase, RecordScope, pick
from memprof.trace.columns import group_ids, join, least, marked, rank_in_group, total
from memprof.trace.shapes import LARGEST_NUMBER, element_counts, item_size, parse_shape


class Batch:
    """Columns over the rows of a whole run's ledger."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger, self._rows, self._uses = ledger, ledger.rows, ledger.trace.uses
        self._trace = ledger.trace
        self._phase = ledger.structure.phases.of_op
        self._elements = element_counts(ledger.strings, self._uses.shape)
        self._item_size = ledger.strings.map(self._uses.dtype, item_size, 0)
        self._view_bytes = self._elements * self._item_size

    @cached_property
    def shape(self) -> tuple[int, ...]:
        """Of the batch: the input whose first dimension carries into the first trained layer."""
        uses, shape_of = self._uses, self._shapes_in
        trains = self._trained_ops[uses.op]
        is_seen = self._ledger.labelled(Category.INPUT)[uses.allocation]
        is_seen &= ~ops_named(self._trace, operators.SELECTS)[uses.op] | (
            self._trace.ops.call[uses.op] >= 0
        )
        is_read = is_seen & trains
        readers = marked(uses.op[is_read], len(self._phase))
        unmixed = self._ledger.structure.flow.downstream(readers & ~self._model, ~self._model)
        is_data = self._ledger.labelled(Category.INPUT) | pick(unmixed, self._rows.maker, False)
        layers = shape_of(self._model[uses.op] & trains & is_data[uses.allocation])[:1]
        # An input's first shape is tried first, since attention transposes it before reading it.
        is_seen &= marked(uses.allocation[is_read], len(self._rows))[uses.allocation]
        first = least(uses.allocation[is_seen], np.flatnonzero(is_seen), len(self._rows))
        inputs = shape_of(marked(first, len(uses))) + shape_of(is_read)
        if not inputs:
            raise EvidenceError(
                "batch_scale needs the batch, and no input of a model was found in this trace. "
                "Record a forward pass whose batch is made outside the model, with "
                "memprof.record()."
            )
        carried = [
            each
            for each in inputs
            for layer in layers
            if layer[0] % each[0] == 0 or _holds(layer, each[0])
        ]
        return (carried or inputs)[0]

    def scaling(self) -> Mask:
        rows, uses, structure = self._rows, self._uses, self._ledger.structure
        where = self._ledger.strings.where
        is_input, is_shaped = self._inputs(), self._shaped()
        holds = self._has_batch
        reads = holds & self._ledger.labelled(Category.INPUT)[uses.allocation]
        # A weight or a table that is expanded over the batch stands for one too.
        expands = ops_named(self._trace, operators.EXPANDS)[uses.op]
        spread = marked(uses.allocation[expands], len(rows))[uses.allocation] & ~expands
        reads |= spread & holds & where(uses.shape, lambda text: len(parse_shape(text)) > 1)
        reads = (reads | (is_input | is_shaped)[uses.allocation]) & (
            self._phase[uses.op] != BACKWARD
        )
        # The optimizer makes the weights depend on the last batch, which is beside the point.
        outside = self._phase != OPTIMIZER
        ops = structure.flow.downstream(marked(uses.op[reads], len(outside)) & outside, outside)
        forward = structure.autograd.forward
        ops = np.where((self._phase == BACKWARD) & (forward >= 0), pick(ops, forward, False), ops)
        computed = self._ledger.labelled(
            Category.ACTIVATION, Category.AUTOGRAD_DETAIL, Category.TEMPORARY
        )
        computed &= pick(ops, rows.maker, False) & (rows.bytes > LARGEST_NUMBER)
        computed &= ~self.weight_copies() & ~self._weight_gradients(ops)
        return computed | is_shaped | is_input

    def sizes(self, scale: float) -> Ints:
        """The bytes to scale from.

        A batch of one lets `matmul` fold batch and heads without a copy, so a slice of a fused
        projection keeps the whole of it alive. Any larger batch saves a copy of just the slice.
        """
        rows, uses = self._rows, self._uses
        if self.shape[0] > 1 or scale <= 1:
            return rows.bytes
        in_backward = self._phase[uses.op] == BACKWARD
        in_product = ops_named(self._trace, operators.BATCHED_PRODUCT)[uses.op]
        seen = self._view_bytes
        read = total(uses.allocation, seen * (in_backward & in_product), len(rows))
        other = in_backward & ~in_product & ~ops_named(self._trace, operators.TRANSPOSES)[uses.op]
        is_sliced = (read > 0) & ~marked(uses.allocation[other], len(rows)) & (rows.saved > 0)
        return np.where(is_sliced, np.minimum(read, rows.bytes), rows.bytes)

    def weight_copies(self) -> Mask:
        """Casts and reordered copies: as many elements as a weight of their operator, and not
        passed on. Where sizes coincide, each weight accounts for one of them."""
        rows, uses, autograd = self._rows, self._uses, self._ledger.structure.autograd
        in_forward = self._phase[uses.op] == FORWARD
        weights = np.flatnonzero(
            self._ledger.labelled(Category.PARAMETER)[uses.allocation] & in_forward
        )
        is_private = ~marked(uses.allocation[in_forward], len(rows)) & (
            rows.phase == self._ledger.strings.find(Phase.FORWARD)
        )
        is_scratch = self._ledger.labelled(Category.TEMPORARY)
        made = np.flatnonzero((is_private | is_scratch) & (rows.maker >= 0))
        maker = rows.maker[made]
        layer = np.where(autograd.forward[maker] >= 0, autograd.forward[maker], maker)
        one, two = join(layer, uses.op[weights])
        stored = rows.bytes[uses.allocation] // self._item_size.clip(1)  # a view may be expanded
        elements = np.minimum(self._elements, stored)[weights[two]]
        fits = (rows.bytes[made[one]] == 2 * elements) | (rows.bytes[made[one]] == 4 * elements)
        copy, weight = made[one[fits]], weights[two[fits]]
        once = rank_in_group(group_ids(weight, rows.bytes[copy])[0]) == 0
        return marked(copy[once | is_scratch[copy]], len(rows))

    def _weight_gradients(self, batch_ops: Mask) -> Mask:
        """Gradients of weights, and of what is computed from weights alone."""
        rows, uses, autograd = self._rows, self._uses, self._ledger.structure.autograd
        in_backward = rows.phase == self._ledger.strings.find(Phase.BACKWARD)
        # Only a weight's AccumulateGrad counts: an input can be a leaf too.
        sizes = np.unique(
            self._elements[self._ledger.labelled(Category.PARAMETER)[uses.allocation]]
        )
        arriving = autograd.accumulates[uses.op] & np.isin(self._elements, sizes)
        # With a batch of one, no sum stands between the batch's gradient and a table added to it.
        unsummed = self._ledger.strings.where(
            uses.shape, lambda text: self.shape[0] == 1 and _leads(parse_shape(text), 1)
        )
        arriving |= (
            ((autograd.forward >= 0) & ~batch_ops)[uses.op]
            & ~unsummed
            & in_backward[uses.allocation]
            & (self._trace.ops.record_scope[uses.op] == RecordScope.BACKWARD_FUNCTION)
        )
        found = marked(uses.allocation[arriving], len(rows)) | self._ledger.labelled(
            Category.GRADIENT
        )
        passes = ops_named(self._trace, operators.PASSES_ON) & (self._phase == BACKWARD)
        while True:
            written = uses.op[(uses.writes > 0) & found[uses.allocation]]
            carriers = marked(np.append(rows.maker[found], written), len(passes)) & passes
            more = marked(uses.allocation[carriers[uses.op]], len(rows)) & in_backward & ~found
            if not more.any():
                return found
            found |= more

    def _inputs(self) -> Mask:
        """The batch, but not a data set, nor a validation batch of another size."""
        rows, uses, is_input = self._rows, self._uses, self._ledger.labelled(Category.INPUT)
        seen = self._view_bytes
        whole = ~ops_named(self._trace, operators.SELECTS)[uses.op] & (
            2 * seen > rows.bytes[uses.allocation]
        )
        whole &= self._has_batch
        # What is made anew for each step and used up in micro-batches grows with them.
        is_renewed = np.isin(
            rows.source, rows.source[is_input & (rows.made > 0) & (rows.end < NEVER)]
        )
        cut = self._trained_ops[uses.op] & self._has_batch
        is_cut = (
            is_renewed
            & (rows.made > 0)
            & (total(uses.allocation, seen * cut, len(rows)) >= rows.bytes)
        )
        found: Mask = is_input & (marked(uses.allocation[whole], len(rows)) | is_cut)
        return found

    def _shaped(self) -> Mask:
        """Masks, noise and first hidden states take only their shape from the batch."""
        rows, size, where = self._rows, self.shape[0], self._ledger.strings.where
        leads = where(rows.shape, lambda text: _leads(parse_shape(text), size))
        # A table can start with a 1, and a square mask with the batch's size, by chance.
        by_chance = (size == 1) | where(rows.shape, lambda text: parse_shape(text) == (size, size))
        leads &= ~by_chance | where(rows.op, operators.FILLS.match)
        return (
            leads
            & self._ledger.labelled(Category.ACTIVATION)
            & ~pick(self._model, rows.maker, True)
        )

    @cached_property
    def _has_batch(self) -> Mask:
        """Uses whose shape has the batch's size where a batch would be."""
        size = self.shape[0]
        return self._ledger.strings.where(
            self._uses.shape, lambda text: _holds(parse_shape(text), size)
        )

    @cached_property
    def _model(self) -> Mask:
        return self._ledger.structure.flow.dependents(self._ledger.labelled(Category.PARAMETER))

    @cached_property
    def _trained_ops(self) -> Mask:
        """What leads to a backward pass, or without one, every forward operator."""
        structure = self._ledger.structure
        undone = marked(structure.autograd.forward, len(self._phase))
        in_forward: Mask = structure.phases.forward_or_other()
        return (
            structure.flow.upstream(undone, in_forward) & in_forward if undone.any() else in_forward
        )

    def _shapes_in(self, uses: Mask) -> list[tuple[int, ...]]:
        """The distinct shapes of these uses, in order, without those of numbers."""
        codes = dict.fromkeys(self._uses.shape[uses].tolist())
        shapes = (parse_shape(self._ledger.strings.text(code) or "[]") for code in codes)
        return [shape for shape in shapes if shape and shape[0]]


def _leads(shape: tuple[int, ...], size: int) -> bool:
    return len(shape) > 1 and shape[0] == size


def _holds(shape: tuple[int, ...], size: int) -> bool:
    """Whether the batch is the first dimension, or in a sequence of vectors, the second."""
    return size in shape[: 1 + (len(shape) > 2)]
