"""How optimizers show in a trace, and how much state each keeps."""

import re

from memprof.semantics.frames import Code

STEP = re.compile(r"Optimizer\.step#")
ZERO_GRAD = re.compile(r"Optimizer\.zero_grad#")
STEP_CODE = Code(r"torch/optim/optimizer\.py$", "wrapper$")

FUSABLE = ("Adam", "AdamW", "SGD", "Adagrad")
SHARDING = "ZeroRedundancyOptimizer"  # it wraps another, and keeps the state of one rank's share
MOST_STATE_TENSORS = 3  # for one weight, in AMSGrad

_STATE_TENSORS = {"Adagrad": 1, "RMSprop": 1, "ASGD": 1, "Muon": 1, "Adadelta": 2, "Rprop": 2}
_ADAM = re.compile(r"(Fused|Sparse|N|R)?Adam(W|ax)?$")


def name_in(step_scope: str) -> str:
    """`AdamW` from `Optimizer.step#AdamW.step`."""
    return step_scope.partition("#")[2].removesuffix(".step")


def state_tensors(optimizer: str, operators: list[str]) -> int:
    """How many tensors it keeps for each weight. Its step's `operators` show the optional ones."""
    if _ADAM.match(optimizer):
        is_amsgrad = optimizer != "Adamax" and any("maximum" in name for name in operators)
        return 2 + is_amsgrad
    if optimizer == "SGD":  # it scales a tensor in place only for momentum
        return int(any("mul_" in name for name in operators))
    return _STATE_TENSORS.get(optimizer, 0)
