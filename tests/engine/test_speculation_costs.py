"""The costs that decide how much is guessed follow the clock, but not its accidents."""

import pytest

from hotshoe.engine.sequence import Chunk
from hotshoe.engine.speculation.costs import Costs
from tests.engine.harness import request, run
from tests.engine.test_overlap import open_queued


def note(costs, num_rows, seconds):
    costs.note_step([Chunk(None, 0, num_rows, range(0))], seconds)


def test_the_cost_of_a_row_is_learned_past_stalls_and_learned_again():
    costs = Costs()
    for row in 0.001, 0.02:
        for step in range(80):
            num_rows = 1 + step % 2 * 4
            note(costs, num_rows, 0.04 + row * num_rows + (step % 13 == 0))
        assert (costs.row, costs.step(0)) == pytest.approx((row, 0.04))


def test_a_row_is_never_free_nor_dearer_than_a_step():
    for larger, row in (0.5, 1 / 61), (50, 1):
        costs = Costs()
        for _ in range(8):
            note(costs, 1, 1)
            note(costs, 3, larger)
        assert costs.row == pytest.approx(row)


def test_a_slow_draft_is_believed_after_three_steps_and_tried_again_later():
    costs, seen = Costs(), []
    for seconds in 9, 1, 2:
        costs.note_draft(seconds)
        seen.append(costs.draft)
    for _ in range(512):
        note(costs, 1, 1)
    assert [*seen, costs.draft] == [0, 0, 2, 0]


def test_costs_that_stop_all_guessing_expire_while_steps_overlap(tiny_model, monkeypatch):
    monkeypatch.setattr("hotshoe.engine.speculation.costs._SHELF_LIFE", 40)
    with open_queued(tiny_model, speculative_method="ngram") as engine:
        for num_rows, seconds in [(1, 1), (3, 50)] * 8:
            Costs.note_step(
                engine._stepper._drafter.costs, [Chunk(None, 0, num_rows, range(0))], seconds
            )
        asked = request(0, [65] * 9, max_tokens=30, temperature=0, logit_bias={65: 100})
        run(engine, [asked])
        assert engine.stats().num_guesses == 0
        run(engine, [asked])
        assert engine.stats().num_guesses > 0
