import dataclasses
import json

import numpy as np

from benchmarks.compare import best_entry, compare, run_row
from benchmarks.contenders import Contender
from benchmarks.measure import Timing
from benchmarks.report import write
from benchmarks.rows import FASTEST, ROWS


def test_a_row_is_compared_and_written_with_a_missing_peer_shown(tmp_path):
    row = ROWS["small"]
    textbook = next(contender for contender in row.contenders if contender.name == "textbook JAX")
    contenders = (row.contenders[0], textbook, Contender("absent", "loops:quantecon", "not_installed"))
    result = run_row(dataclasses.replace(row, contenders=contenders, targets={FASTEST: 1}), 1, 0, thin=True)
    assert "| small | absent | missing |" in write([result], tmp_path)
    (record,) = json.loads((tmp_path / "results.json").read_text())["results"]
    assert [comparison["peer"] for comparison in record["comparisons"]] == ["textbook JAX"]
    assert 0 < record["entries"][1]["difference"] < 2e-6
    assert (tmp_path / "results.png").read_bytes().startswith(b"\x89PNG")


def test_a_fast_wrong_answer_does_not_count():
    row, reference = ROWS["dense-batch"], np.zeros((2, 3))

    def entry(name, *variants):
        timings = [Timing("", 2, wall, wall, wall, 0, reference + error) for wall, error in variants]
        return best_entry(row, Contender(name, ""), timings, reference, 4)

    entries = [entry("bellman_jax", (1, 0)), entry("wrong", (2, np.nan)), entry("right", (3, 1e-3), (5, 0))]
    assert entries[1].problem == "answers differ"
    assert [(comparison.peer, comparison.speedup) for comparison in compare(row, entries)] == [("right", 5)]
