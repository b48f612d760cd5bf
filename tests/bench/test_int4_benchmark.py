import pytest

from lanewise.bench import int4_linear


def test_it_checks_ours_and_names_a_peer_that_cannot_run(timed, capsys):
    rows = int4_linear.benchmark(int4_linear.cases_of(2, 16, 200)).run().results
    assert [row["contender"] for row in rows] == ["lanewise", "cuBLAS bf16"]
    assert 0 < rows[0]["error"] < 3e-3 and (rows[0]["of_best_4_bit"], rows[0]["of_bf16"]) == (None, 2)
    assert "tinygemm does not run 2 × 16 × 200" in capsys.readouterr().err


@pytest.mark.gpu
def test_tinygemm_is_given_the_same_weight():
    rows = int4_linear.benchmark(int4_linear.cases_of(3, 4096, 4096)).run().results
    assert {row["contender"]: row["error"] for row in rows}["tinygemm"] < 4e-3
