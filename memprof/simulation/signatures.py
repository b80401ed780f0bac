"""What an operator's schema and its arguments say about a call."""

from collections.abc import Hashable
from functools import cache
from numbers import Number
from typing import Any

import torch
from torch import Tensor

from memprof.simulation import torch_internals
from memprof.simulation.values import flatten_tensors

Arguments = tuple[Any, ...]
Options = dict[str, Any]


def operator_named(name: str) -> Any:
    """From `namespace::name.overload`, or from an aten operator's `name.overload`."""
    namespace, _, rest = name.rpartition("::")
    base, _, overload = rest.partition(".")
    return getattr(getattr(getattr(torch.ops, namespace or "aten"), base), overload or "default")


class Signature:
    def __init__(self, operator: Any) -> None:
        schema = torch_internals.schema(operator)
        self.full_name: str = schema.name
        self.name: str = schema.name.partition("::")[2]
        self._names = [each.name for each in schema.arguments]
        self._defaults = {each.name: each.default_value for each in schema.arguments}
        self._written = [
            (place, each.name)
            for place, each in enumerate(schema.arguments)
            if each.alias_info and each.alias_info.is_write
        ]
        self._tensor_places = [
            place for place, each in enumerate(schema.arguments) if str(each.type) == "Tensor"
        ]
        self.outs = [each.name for each in schema.arguments if each.is_out]
        self.result_count = len(schema.returns)
        self.makes_results = not all(each.alias_info for each in schema.returns)
        self.is_pointwise = torch.Tag.pointwise in operator.tags
        self.depends_on_values = torch.Tag.dynamic_output_shape in operator.tags
        # Elsewhere a number can set a size, as in `arange`. Here it would only prevent caching.
        self._ignores_numbers = self.is_pointwise or self.name.startswith(("_foreach", "_fused_"))

    def named(self, arguments: Arguments, options: Options) -> Options:
        return self._defaults | dict(zip(self._names, arguments, strict=False)) | options

    def boxed(self, arguments: Arguments) -> Arguments:
        """Wraps scalars as tensors again. torch passes them to a Python kernel as numbers, which
        few operators accept."""
        places = [at for at in self._tensor_places if at < len(arguments)]
        numbers = [at for at in places if isinstance(arguments[at], Number)]
        others = [arguments[at] for at in places if isinstance(arguments[at], Tensor)]
        boxed = list(arguments)
        for at in numbers if others else ():
            dtype = torch.result_type(others[-1], arguments[at])
            boxed[at] = torch.tensor(arguments[at], device="cpu").to(dtype)
        return tuple(boxed)

    def written(self, arguments: Arguments, options: Options) -> list[Tensor]:
        given = (
            arguments[at] if at < len(arguments) else options.get(n) for at, n in self._written
        )
        return [tensor for each in given for tensor in flatten_tensors(each) if tensor.is_cuda]

    def key(self, values: Any, simulated: list[Tensor]) -> Hashable:
        """Returns a key that determines the outputs' layouts, and lists the simulated inputs."""
        key: list[object] = []
        for value in values:
            kind = type(value)
            if kind is list or kind is tuple:
                key.append(self.key(value, simulated))
            elif isinstance(value, Tensor):
                if is_cuda := value.is_cuda:
                    simulated.append(value)
                key.append((value.shape, value.stride(), value.dtype, is_cuda))
            elif kind is float and self._ignores_numbers:
                key.append(kind)
            else:
                key.append((kind, value) if isinstance(value, Hashable) else kind)
        return tuple(key)


@cache
def signature_of(operator: Any) -> Signature:
    return Signature(operator)
