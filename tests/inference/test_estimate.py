"""The estimate of preexisting weights and state, on traces with different evidence."""

from memprof import inference
from memprof.trace import NEVER, NONE
from tests.support.text import Writer

TRAINING = """
    old x[2,4] w[4,4] frozen[6,4]
    *h[2,4] = linear(x, w); *y[2,6] = linear(h, frozen)
    node h():
        g[4,4] = mm()
    accumulate g:
        {accumulation}
    with Optimizer.step#Adam.step:
        add_()
    """


def estimate_of(text):
    """As in a Chrome trace, the preexisting tensors have shapes, but no memory events."""
    writer = Writer(text, source="chrome")
    for name in ("x", "w", "frozen"):
        writer.rows["allocations"][writer.ids[name]]["bytes"] = 0
    return inference.build(writer.trace()).preexisting


def test_a_weight_that_a_shape_and_a_block_both_show_is_listed_once():
    estimate = estimate_of(TRAINING.format(accumulation="detach(g)"))
    assert [(w.shape.shape, w.is_trained, w.group != NONE) for w in estimate.weights] == [
        ((4, 4), True, True),
        ((6, 4), False, False),
    ]
    assert estimate.state_tensors == 2
    assert [weight.gradient_end for weight in estimate.weights] == [None, None]


def test_a_block_with_the_size_of_the_batch_does_not_hide_the_optimizer_state():
    writer = Writer(
        """
        old w v w_grad v_grad w_mean v_mean w_square v_square batch[5]
        frame torch/nn/modules/module.py _call_impl:
            h[3] = linear()
        frame torch/autograd/__init__.py backward:
            t = mm(); del t; u = mm(); del u; last[5], other[6] = mm(); mm()
        del last other
        frame torch/optim/optimizer.py wrapper:
            root[7] = sqrt(); del root
        """,
        source="snapshot",
    )
    assert inference.build(writer.trace()).preexisting.state_tensors == 2


def test_a_gradient_that_backward_adds_to_belongs_to_its_weight():
    estimate = estimate_of(TRAINING.format(accumulation="add_(g!); del g"))
    assert [weight.gradient_end for weight in estimate.weights] == [NEVER, None]
    assert not estimate.other_gradients
