"""Groups the tensors of an optimizer step by the weight that they belong to.

An update is elementwise, so the tensors of one operator belong to one weight. A `_foreach_` or
fused operator updates many weights at once, and keeps each weight's tensors at the same index of
all its lists.
"""

import numpy as np

from memprof.graph.bulk import connected_components
from memprof.graph.phases import OPTIMIZER
from memprof.graph.run_index import RunIndex
from memprof.trace import NONE, Ints, Mask, pick
from memprof.trace.columns import (
    distinct,
    group_ids,
    mask_of,
    rank_in_group,
    scatter_max,
    scatter_min,
)
from memprof.trace.shapes import BLOCK_UNIT, parse_shape, view_bytes


class Updates:
    """Columns with a row for each tensor of each operator in an optimizer step. They refer to
    allocations, since every version of a tensor belongs to the same weight.

    Attributes:
        allocation: The tensor's allocation.
        bytes: The size of the operator's view of it.
        group: Equal for the tensors of one operator that belong to the same weight.
        is_sliced: For each allocation, whether a step uses only a part of it at a time. An example
            is a flat gradient, whose slices belong to different weights.
    """

    def __init__(self, run: RunIndex) -> None:
        uses, is_update = run.trace.uses, run.phases.of_op == OPTIMIZER
        sizes = view_bytes(run.strings, uses.shape, uses.dtype)
        whole = run.trace.allocations.bytes[uses.allocation]
        is_part = (2 * sizes <= whole) & (whole > BLOCK_UNIT)
        self.is_sliced = run.usage.used_in(is_update[uses.op] & is_part)

        op, use, index = _list_indices(run, is_update)
        # A scalar, such as a learning rate or a step count, may be shared by all weights. In lists,
        # only equal shapes are grouped. Elsewhere shapes may differ, as factored moments' do.
        shape, has_lists = uses.shape[use], mask_of(op[index > 0], len(is_update))[op]
        kind = np.where(has_lists, shape, run.strings.where(shape, parse_shape))
        self.group, _ = group_ids(op, index, kind)
        self.allocation, self.bytes = uses.allocation[use], sizes[use]

    def components(self, excluded: Mask) -> tuple[Ints, Ints]:
        """Connects the allocations that share a group, except the `excluded`. Returns the component
        of each allocation, and that of each row's group, or NONE if all its members are excluded.
        """
        count, is_linked = len(excluded), ~excluded[self.allocation]
        member, group = self.allocation[is_linked], self.group[is_linked]
        first = scatter_min(group, member, len(self.group))
        links = distinct((first[group] * count + member)[first[group] != member])
        component = connected_components(*np.divmod(links, count), count)
        return component, pick(component, first[self.group])


def _list_indices(run: RunIndex, is_update: Mask) -> tuple[Ints, Ints, Ints]:
    """Returns a row for each input and result of these operators: the operator, a use that has the
    tensor's shape, and the tensor's index in its list."""
    uses, versions = run.trace.uses, run.flow.versions
    given = np.flatnonzero(is_update[uses.op])
    index = rank_in_group(group_ids(uses.op[given], uses.position[given])[0])
    length = scatter_max(uses.op[given], index + 1, len(is_update), 0)
    is_read = mask_of(run.flow.reads.use, len(uses))[given]

    # Results are allocated in the order of the lists. Temporaries have no use to list.
    made = versions.take((versions.number == 0) & pick(is_update, versions.producer, False))
    made = made.take(run.usage.first_use[made.allocation] != NONE)
    maker = made.producer
    made = made.take((length[maker] == 1) | (length[maker] == np.bincount(maker)[maker]))
    return (
        np.append(uses.op[given[is_read]], made.producer),
        np.append(given[is_read], run.usage.first_use[made.allocation]),
        np.append(index[is_read], rank_in_group(made.producer) % length[made.producer]),
    )
