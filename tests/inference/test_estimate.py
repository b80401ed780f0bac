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


def test_a_gradient_that_backward_adds_to_belongs_to_its_weight():
    estimate = estimate_of(TRAINING.format(accumulation="add_(g!); del g"))
    assert [weight.gradient_end for weight in estimate.weights] == [NEVER, None]
    assert not estimate.other_gradients
