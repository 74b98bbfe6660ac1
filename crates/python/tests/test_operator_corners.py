"""Corners of operators that the few samples in a usual run of the database may miss."""

import pytest
import torch
import torch.nn.functional as F
from support import assert_same_function, loop

import wavefold

REPEATS = torch.tensor([1, 1, 3, 0])

# Each takes `[4, 6]`.
CORNERS = {
    "overhanging averages": lambda x: F.avg_pool2d(x[None], (3, 4), (2, 3), (1, 2), ceil_mode=True),
    "padding of nothing": lambda x: F.pad(x[:0], (1, 1, 1, 1), value=2.0) + x[0, 0],
    "one part without the batch": lambda x: torch.complex(x, torch.ones(6)),
    "repeated fills": lambda x: x.index_fill(1, REPEATS, x[0, 0]),
    "overwritten values": lambda x: x.index_put((REPEATS,), x.sin()),
    "a mask that broadcasts": lambda x: x[0].masked_scatter(x > 0, x.cos()),
    "fractions for integers": lambda x: (
        x[0, 0] + torch.addmv(x[:, 0].long(), x.long(), x[0].long(), beta=2.5)
    ),
    "views in place": lambda x: x.sin().transpose_(0, 1).unsqueeze_(1),
    "variances": lambda x: F.gaussian_nll_loss(x, x.sin(), x.exp(), reduction="none"),
}


@pytest.mark.parametrize("name", CORNERS)
def test_a_corner_is_as_in_the_loop(name):
    def cell(carry, x):
        return carry, CORNERS[name](x)

    xs = (2 * torch.randn(3, 4, 6)).requires_grad_()
    got, wanted = (run(cell, (), xs)[1] for run in (wavefold.scan, loop))
    got, wanted = (torch.view_as_real(it) if it.is_complex() else it for it in (got, wanted))
    assert_same_function(got, [xs], wanted)


def test_a_step_may_bring_an_argument_that_can_have_no_gradient():
    def cell(statistics, x):
        logits, weights = x
        mean, variance = (it.clone() for it in statistics)
        logits = F.batch_norm(logits, mean, variance, training=True)
        return (mean, variance), F.binary_cross_entropy_with_logits(logits, weights, weight=weights)

    init, xs = (
        (torch.zeros(6), torch.ones(6)),
        (torch.randn(3, 4, 6, requires_grad=True), torch.rand(3, 4, 6)),
    )
    assert_same_function(wavefold.scan(cell, init, xs), xs[:1], loop(cell, init, xs))


def test_a_negative_variance_fails_the_call():
    with pytest.raises(Exception, match="variances of at least 0"):
        wavefold.scan(lambda carry, x: (carry, F.gaussian_nll_loss(x, x, x)), (), -torch.ones(2, 3))


WIDE = torch.tensor(
    [-300, -26.1, -24.9, -7.3, -1.2, -0.4, 1e-9, 0.3, 2.5, 24.9, 25.1, 300], dtype=torch.float64
)
PROBABILITIES = torch.tensor([1e-300, 1e-20, 9e-4, 2e-3, 0.3, 0.6, 1 - 1e-4, 1 - 1e-12], dtype=torch.float64)
SERIES = {
    "erfcx": (torch.special.erfcx, WIDE[1:]),
    "log_ndtr": (torch.special.log_ndtr, WIDE[:-1]),
    "ndtri": (torch.special.ndtri, PROBABILITIES),
    "i0": (torch.i0, WIDE),
    "i1e": (torch.special.i1e, WIDE),
    "polygamma": (lambda x: x.polygamma(2), WIDE[1:]),
}


@pytest.mark.parametrize("name", SERIES)
def test_a_series_is_accurate_in_float64(name):
    function, points = SERIES[name]
    got = wavefold.scan(lambda carry, x: (carry, function(x)), (), points[None])[1]
    torch.testing.assert_close(got[0], function(points), rtol=1e-11, atol=0)
