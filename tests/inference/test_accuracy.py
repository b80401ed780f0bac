"""A quick part of benchmarks/accuracy, whose truth comes from live objects."""

import subprocess
import sys

import pytest

from tests.support import ROOT

QUICK = {
    "result": "first_step zero_grad_late ema numpy_batches functional_grad gan sparse_embedding "
    "llama_lora autocast_bf16 checkpoint_reentrant gradient_penalty compile_aot_eager "
    "encoder_inference seq2seq_amsgrad meta_learning",
    "record": "lbfgs scheduled leak data_loader conv_batchnorm checkpoint_nonreentrant q_learning",
    "chrome": "mlp_momentum adamw_fused zero_grad_late frozen_backbone checkpoint_reentrant",
}


@pytest.mark.parametrize("tool", QUICK)
def test_labels_match_live_objects(tool):
    names = QUICK[tool].split()
    command = [sys.executable, "score.py", tool, "--verbose", *names]
    scored = subprocess.run(
        command, cwd=ROOT / "benchmarks/accuracy", capture_output=True, text=True
    )
    assert f"of {len(names)} workloads: {len(names)} right" in scored.stdout, scored.stdout
