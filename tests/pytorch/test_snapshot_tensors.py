"""Torch's tensors, modules and optimizers in a snapshot."""

import gc
import warnings

import loader_kit as kit
import pytest
import torch
from support.processes import fd_count
from support.tables import bytes_in_use

from tstage.torch import _internals

both_ways = pytest.mark.parametrize("copy", [True, False])


@pytest.fixture
def snapshot(observer):
    return observer.snapshot("state")


def tied_model():
    model = torch.nn.Sequential(torch.nn.Embedding(1000, 64), torch.nn.Linear(64, 1000))
    model[1].weight = model[0].weight
    return model


class Tagged(torch.Tensor):
    pass


class ByItsStorage:
    """Pickles a tensor as torch does one on a GPU, which this build of torch cannot make."""

    def __init__(self, tensor):
        self.tensor = tensor

    def __reduce__(self):
        return _internals.reduce_by_value(self.tensor)


@both_ways
@pytest.mark.parametrize(
    "parts",
    [
        lambda model: model.state_dict(),
        lambda model: model.state_dict(keep_vars=True),
        lambda model: {name: ByItsStorage(x) for name, x in model.state_dict().items()},
    ],
    ids=["tensors", "parameters", "as on a GPU"],
)
def test_tied_weights_stay_tied_and_are_stored_once(observer, snapshot, parts, copy):
    model = tied_model()
    snapshot.publish(parts(model))
    assert bytes_in_use(observer) < 1.1 * model[0].weight.nbytes
    state = snapshot.get(1, copy=copy)
    assert state["0.weight"].is_set_to(state["1.weight"])
    torch.testing.assert_close(state, model.state_dict(), rtol=0, atol=0)


def test_a_whole_module_and_its_optimizer_train_on_as_the_originals_do(snapshot):
    def step(model, optimizer):
        optimizer.zero_grad()
        model(torch.arange(10)).square().mean().backward()
        optimizer.step()
        return model.state_dict()

    model = tied_model()
    job = model, torch.optim.Adam(model.parameters())
    step(*job)
    snapshot.publish(job)
    expected = step(*job)
    for _ in range(2):
        restored = snapshot.get(1)
        assert restored[0][0].weight is restored[0][1].weight
        torch.testing.assert_close(step(*restored), expected, rtol=0, atol=0)


def awkward_tensors():
    table = torch.arange(60_000.0).reshape(200, 300)
    return {
        "transposed": table.T,
        "column": table[:, 5],
        "expanded": table[0, :3].expand(4, 3),
        "empty": table[:0],
        "scalar": torch.tensor(3),
        "bfloat16": table.bfloat16(),
        "float8": torch.ones(3).to(torch.float8_e4m3fn).requires_grad_(),
        "leaf": table[:2].clone().requires_grad_(),
        "result": torch.ones(3, requires_grad=True) * 2,
        "conjugate": torch.tensor([1j]).conj(),
        "sparse": torch.eye(3).to_sparse(),
        "subclass": table[1].as_subclass(Tagged),
        "shared": torch.arange(3).share_memory_(),
        "meta": torch.empty(3, device="meta"),
    }


@both_ways
def test_awkward_tensors_outlive_their_writer(snapshot, start_job, copy):
    def write(pipe):
        pipe.send(snapshot.publish(awkward_tensors()))
        pipe.recv()

    writer = start_job(write)
    assert writer.receive() == 1
    writer.kill_group()
    state, expected = snapshot.get(1, copy=copy), awkward_tensors()
    torch.testing.assert_close(state, expected, rtol=0, atol=0)
    for name, tensor in expected.items():
        assert (type(state[name]), state[name].requires_grad) == (
            type(tensor),
            tensor.requires_grad,
        )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e5m2, torch.uint16], ids=str)
def test_views_that_travel_by_their_storage_stay_views_of_it(snapshot, dtype):
    whole = torch.arange(8).to(dtype)
    snapshot.publish([ByItsStorage(whole), ByItsStorage(whole[5:])])
    whole, end = snapshot.get(1)
    assert (end.dtype, end.float().tolist()) == (dtype, [5, 6, 7])
    assert end.data_ptr() == whole[5:].data_ptr()


def test_publishing_leaves_the_tensors_where_they_are_and_opens_no_descriptor(snapshot):
    model = tied_model()
    snapshot.publish(model)
    gc.collect()
    before = fd_count()
    snapshot.publish([tied_model(), model, torch.ones(3, requires_grad=True)])
    assert fd_count() <= before and not model[0].weight.is_shared()


def test_views_share_one_memory_and_come_with_no_warning(snapshot):
    snapshot.publish(torch.zeros(100_000))
    with warnings.catch_warnings(action="error"):
        one, other = snapshot.get(1, copy=False), snapshot.get(1, copy=False)
    assert one.data_ptr() == other.data_ptr() != snapshot.get(1).data_ptr()


def test_a_program_that_never_imports_tstage_torch_publishes_views_too(snapshot):
    kit.run_python(
        "-c",
        "import tstage, torch\n"
        "snapshot = tstage.connect().snapshot('state')\n"
        "snapshot.publish(None)\n"
        "snapshot.publish(torch.nn.Parameter(torch.ones(100_000)))",
    )
    one, other = snapshot.get(2, copy=False), snapshot.get(2, copy=False)
    assert one.data_ptr() == other.data_ptr() and one.sum() == 100_000
