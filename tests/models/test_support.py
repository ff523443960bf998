import torch

from sweeper.models.support import recomputed_gradients


def test_recomputed_gradients_are_given_only_where_needed():
    a, b, grad = torch.randn(3, 5)
    found = recomputed_gradients(lambda a, _, b: a * b, (a, None, b), (True, False, False), grad)
    assert torch.equal(found[0], grad * b) and found[1:] == [None, None]
