"""The DataLoader's pin_memory=True, with the double behind a torch that is told it has a GPU."""

import os
import warnings
from unittest import mock

from .driver import UUIDS, cuda, is_pinned, with_double


class Samples:
    def __init__(self, width):
        self.width = width

    def __len__(self):
        return 12

    def __getitem__(self, index):
        import torch

        # The double aborts a forked worker that calls the driver.
        image = torch.full((self.width,), float(index))
        return image, index


def collate(samples):
    """Adds the device that the worker builds its batches on."""
    from torch.utils.data._utils.collate import default_collate, default_collate_fn_map

    stacker = default_collate_fn_map[type(samples[0][0])].__self__
    return [*default_collate(samples), [str(stacker._device)]]


def load(copied, width=1 << 14):
    import torch

    import tstage.torch

    def pin_memory(tensor, *_):
        if not is_pinned(tensor.data_ptr()):
            copied.append(tensor)
        return tensor

    with (
        mock.patch.object(torch.version, "cuda", "13.0"),
        mock.patch.multiple(torch.cuda, is_available=lambda: True, current_device=lambda: 1),
        mock.patch.multiple(
            torch.accelerator,
            is_available=lambda: True,
            current_accelerator=lambda **_: torch.device("cuda"),
            current_device_index=lambda: 1,
            set_device_index=lambda _: None,
        ),
        mock.patch.object(torch.Tensor, "pin_memory", pin_memory),
        mock.patch.object(torch.cuda, "_is_in_bad_fork", lambda: True),
    ):
        options = {"num_workers": 2, "multiprocessing_context": "fork", "pin_memory": True}
        options["collate_fn"] = collate
        batches = list(tstage.torch.DataLoader(Samples(width), batch_size=4, **options))
    assert [batch[0][:, -1].tolist() for batch in batches] == [b[1].tolist() for b in batches]
    assert [label for batch in batches for label in batch[1].tolist()] == list(range(12))
    return batches


@with_double
def test_batches_arrive_pinned_near_the_trainers_gpu_or_else_torch_copies_them(broker):
    copied = []
    batches = load(copied)
    assert copied == []
    assert all(is_pinned(field.data_ptr()) for batch in batches for field in batch[:2])
    assert cuda().double_pins_made() == cuda().double_pins() <= 2
    if not os.path.exists("/sys/devices/system/node/node1"):
        assert {batch[2][0] for batch in batches} == {f"near:gpu:{UUIDS[1]}@0"}

    # Larger batches need regions that are not pinned yet.
    cuda().double_refuse_pins()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        load(copied, width=1 << 20)
    assert len(copied) == 3
    assert any("torch will copy batches" in str(warning.message) for warning in caught)
