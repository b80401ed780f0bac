"""How optimizers show in a trace, and how much state each keeps."""

import re

from memprof.semantics.frames import Code

STEP = re.compile(r"Optimizer\.step#")
ZERO_GRAD = re.compile(r"Optimizer\.zero_grad#")
STEP_CODE = Code(r"torch/optim/optimizer\.py$", "wrapper$")
OWN_CODE = Code(r"torch/optim/(?!optimizer|lr_scheduler)\w+\.py$", "")
STARTING_STATE = Code(OWN_CODE.file, "_init_group$")
STARTS_STATE = re.compile(r"aten::((new_)?(zeros|full|ones|empty)\w*|clone|to|lift_fresh)$")

FUSABLE = ("Adam", "AdamW", "SGD", "Adagrad")
FUSABLE_CODE = Code(r"torch/optim/(adamw?|sgd|adagrad)\.py$", "")  # others share their names
ON_SPARSE_GRADIENTS = re.compile(r"aten::(coalesce|sparse_mask)$")  # which no fused step takes
SHARDING = "ZeroRedundancyOptimizer"  # it wraps another, and keeps the state of one rank's share
MOST_STATE_TENSORS = 3  # for one weight, in AMSGrad

_STATE_TENSORS = {"Adagrad": 1, "RMSprop": 1, "ASGD": 1, "Muon": 1, "Adadelta": 2, "Rprop": 2}
_ADAM = re.compile(r"(Fused|Sparse|N|R)?Adam(W|ax)?$")
_CODE = re.compile(r"torch/optim/_?(\w+)\.py$")
_BY_FILE = {
    name.lower(): name
    for name in (*_STATE_TENSORS, "SGD", "Adam", "AdamW", "Adamax", "NAdam", "RAdam")
}


def name_in(step_scope: str) -> str:
    """`AdamW` from `Optimizer.step#AdamW.step`."""
    return step_scope.partition("#")[2].removesuffix(".step")


def by_its_work(files: list[str], operators: list[str]) -> str | None:
    """The optimizer of torch.optim that a step runs, whatever its class is called."""
    matches = (_CODE.search(file) for file in files)
    ran = {_BY_FILE[match[1]] for match in matches if match and match[1] in _BY_FILE}
    if ran:
        return min(ran)  # AdamW runs Adam's code too
    work = " ".join(operators)
    return "Adam" if "_fused_adam" in work or ("lerp_" in work and "addcdiv_" in work) else None


def is_known(optimizer: str) -> bool:
    return bool(_ADAM.match(optimizer)) or optimizer in (*_STATE_TENSORS, "SGD", SHARDING)


def state_tensors(optimizer: str, operators: list[str]) -> int:
    """How many tensors it keeps for each weight. Its step's `operators` show the optional ones."""
    if _ADAM.match(optimizer):
        is_amsgrad = optimizer != "Adamax" and any("maximum" in name for name in operators)
        return 2 + is_amsgrad
    if optimizer == "SGD":  # it scales a tensor in place only for momentum
        return int(any("mul_" in name for name in operators))
    return _STATE_TENSORS.get(optimizer, 0)
