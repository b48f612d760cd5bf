import pytest
import torch

import lanewise as lw


@pytest.fixture
def mirror():
    @lw.kernel
    def mirror(x):
        value = x[lw.grid.size - 1 - lw.grid.rank]
        lw.grid.sync()
        x[lw.grid.rank] = value + 1

    return mirror


def test_a_remembered_launch_does_not_excuse_a_wrong_one(tensor, mirror):
    x = tensor([1, 2, 3, 4])
    for _ in range(3):
        mirror.configure(2, 2, cooperative=True)(x)
    assert x.tolist() == [7, 6, 5, 4]
    with pytest.raises(ValueError, match="cooperative=True"):
        mirror[2, 2](x)
    with pytest.raises(ValueError, match="blocks at once"):
        mirror.configure(100_000, 2, cooperative=True)(x)


def test_a_replay_is_cooperative_too(fake, mirror):
    @lw.operator
    def mirrored(x):
        mirror.configure(2, 2, cooperative=True)(x)

    x = torch.zeros(4)
    for _ in range(4):
        mirrored(x)
    assert [launch.attributes for launch in fake.launches] == [["CU_LAUNCH_ATTRIBUTE_COOPERATIVE"]] * 4


@pytest.mark.gpu
def test_it_is_captured_in_a_graph(mirror):
    @lw.operator
    def mirrored(x):
        mirror.configure(100, 64, cooperative=True)(x)

    x = torch.arange(6400, device="cuda")
    mirrored(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        mirrored(x)
    for _ in range(3):
        graph.replay()
    assert x.tolist() == list(range(4, 6404))
