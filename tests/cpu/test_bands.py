"""Prompts long enough that neighbouring strips of attention take their chunks of keys by turns."""

from functools import partial

import pytest
import torch

from hotshoe.spec import Attention, CacheNeed
from hotshoe.testing import Case, Subject
from hotshoe.testing.conformance.attention import AttentionProblem, check_attention


# One thread has full bands, and two have short ones that end within a head.
@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("window", [None, 40, 300])
def test_bands_give_the_reference_s_result(window, threads):
    need = Attention(6, 0.2, CacheNeed(2, 32, window))
    problem = AttentionProblem(need, lengths=[(830, 330), (300, 1), (70, 70)])
    with Subject("cpu", torch.bfloat16, threads=threads) as subject:
        result = Case("attention", "bands", partial(check_attention, problem)).run(subject)
    assert result.status == "passed", result.detail
