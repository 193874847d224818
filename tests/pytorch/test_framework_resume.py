"""Runs of Lightning, Accelerate and the Hugging Face Trainer that are killed and resumed."""

import multiprocessing
import os
import signal

import loader_kit as kit
import pytest
import resume_kit
import torch
from resume_kit import Noisy, Stream

from tstage.torch import DataLoader, SharedLoader, StatefulDataLoader, attach, shared_collate

pytestmark = pytest.mark.usefixtures("observer")


def new_network():
    return torch.nn.Sequential(torch.nn.Dropout(0.3), torch.nn.Linear(5, 1)).double()


def loss_of(network, batch):
    return (network(batch[:, 1:]) - batch[:, :1] / 100).square().mean()


def kill_a_worker():
    multiprocessing.active_children()[0].kill()


@pytest.fixture
def in_new_process(start_job):
    """Gives what a function returns in a forked process, or None if that was killed."""

    def call(function, *args):
        job = start_job(lambda pipe: pipe.send(function(*args)))
        try:
            return job.receive()
        except EOFError:
            assert job.wait() == -signal.SIGKILL
            return None

    return call


@pytest.mark.parametrize(
    ("dataset", "options", "killed_at"),
    [
        pytest.param(Noisy(), {"shuffle": True}, 8, id="in mid-epoch"),
        pytest.param(Noisy(), {"shuffle": True}, 6, id="after an epoch's last batch"),
        pytest.param(Noisy(), {"shuffle": True, "limit": 3}, 3, id="after a shortened epoch"),
        pytest.param(Stream(), {}, 7, id="in a stream that it reads ahead"),
        pytest.param(Noisy(), {"shared": True}, 8, id="on a shared loader"),
        pytest.param(Noisy(), {"shared": True}, 6, id="after a shared epoch's last batch"),
    ],
)
def test_a_lightning_run_ends_with_the_same_weights(
    in_new_process, serve, tmp_path, dataset, options, killed_at
):
    import lightning

    class Model(lightning.LightningModule):
        def __init__(self, killed_at):
            super().__init__()
            self.network, self.killed_at = new_network(), killed_at

        def training_step(self, batch, _):
            if self.global_step == self.killed_at:
                signal.raise_signal(signal.SIGKILL)
            if self.global_step == 1 and self.killed_at and "shared" not in options:
                kill_a_worker()
            return loss_of(self.network, batch)

        def on_save_checkpoint(self, checkpoint):
            checkpoint["generator"] = torch.get_rng_state()

        def on_load_checkpoint(self, checkpoint):
            torch.set_rng_state(checkpoint["generator"])

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    def fit(killed_at=None, checkpoint=None):
        resume_kit.seed_everything(2 if checkpoint else 1)
        saving = {"every_n_train_steps": 1, "enable_version_counter": False}
        trainer = lightning.Trainer(
            accelerator="cpu",
            max_epochs=3,
            limit_train_batches=options.get("limit"),
            callbacks=lightning.pytorch.callbacks.ModelCheckpoint(tmp_path, "saved", **saving),
            **dict.fromkeys(["logger", "enable_progress_bar", "enable_model_summary"], False),
        )
        workers = {"num_workers": 2, "persistent_workers": True, "max_restarts": 1}
        loader = StatefulDataLoader(dataset, 4, options.get("shuffle"), **workers)
        if "shared" in options:
            loader = SharedLoader("train", whole=True)
        model = Model(killed_at)
        trainer.fit(model, loader, ckpt_path=checkpoint)
        return trainer.global_step, model.network[1].weight.tolist()

    if "shared" in options:
        serve(DataLoader(dataset, 4, shuffle=True))
    undisturbed = in_new_process(fit)
    assert in_new_process(fit, killed_at) is None
    assert in_new_process(fit, None, tmp_path / "saved.ckpt") == undisturbed


@pytest.mark.parametrize("dataset", [Noisy(), Stream()], ids=["map-style", "iterable"])
def test_an_attached_accelerator_ends_with_the_same_weights(in_new_process, tmp_path, dataset):
    import accelerate

    def fit(killed_at=None, resumed=False):
        resume_kit.seed_everything(2 if resumed else 1)
        accelerator = attach(accelerate.Accelerator(cpu=True), max_restarts=1)
        network = new_network()
        loader = torch.utils.data.DataLoader(dataset, 4, isinstance(dataset, Noisy), num_workers=2)
        network, optimizer, loader = accelerator.prepare(
            network, torch.optim.SGD(network.parameters(), lr=0.1), loader
        )
        if resumed:
            accelerator.load_state(tmp_path)
        steps = 0
        for _ in range(loader.iteration, 3):
            for batch in loader:
                optimizer.zero_grad()
                accelerator.backward(loss_of(network, batch))
                optimizer.step()
                steps += 1
                if steps == 1 and killed_at:
                    kill_a_worker()
                if steps == killed_at:
                    accelerator.save_state(tmp_path)
                    signal.raise_signal(signal.SIGKILL)
        return network[1].weight.tolist()

    undisturbed = in_new_process(fit)
    assert in_new_process(fit, 8) is None
    assert in_new_process(fit, None, True) == undisturbed


class Words:
    def save_pretrained(self, folder):
        open(os.path.join(folder, "words"), "w").close()


class Collator:
    tokenizer = Words()

    def __call__(self, samples):
        return {"batch": torch.stack(samples)}


class Model(torch.nn.Module):
    def __init__(self, killed_at=None):
        super().__init__()
        self.network, self.killed_at, self.steps = new_network(), killed_at, 0

    def forward(self, batch):
        assert kit.in_region(batch)
        if self.steps == self.killed_at:
            signal.raise_signal(signal.SIGKILL)
        if self.steps == 1 and self.killed_at:
            kill_a_worker()
        self.steps += 1
        return {"loss": loss_of(self.network, batch)}


def new_trainer(folder, model, collator):
    import transformers

    arguments = transformers.TrainingArguments(
        folder,
        use_cpu=True,
        num_train_epochs=3,
        per_device_train_batch_size=4,
        learning_rate=0.1,
        dataloader_num_workers=2,
        save_steps=2,
        remove_unused_columns=False,
        report_to="none",
        disable_tqdm=True,
    )
    return transformers.Trainer(model, arguments, collator, Noisy())


def test_an_attached_trainer_ends_with_the_same_weights(in_new_process, tmp_path):
    from transformers import Trainer  # noqa: F401 (once, for all the forked processes)

    def fit(killed_at=None, checkpoint=None):
        resume_kit.seed_everything(1)
        model = Model(killed_at)
        trainer = attach(new_trainer(tmp_path / str(killed_at), model, Collator()), max_restarts=1)
        trainer.train(checkpoint and str(tmp_path / "9" / checkpoint))
        return model.network[1].weight.tolist()

    undisturbed = in_new_process(fit)
    assert in_new_process(fit, 9) is None
    assert in_new_process(fit, None, "checkpoint-8") == undisturbed
    assert in_new_process(fit, None, "checkpoint-6") == undisturbed  # at an epoch's end


@pytest.mark.parametrize("how", ["whole", "attached", "as released"])
def test_a_trainer_resumes_on_a_shared_loader(in_new_process, serve, tmp_path, how):
    from transformers import Trainer  # noqa: F401 (once, for all the forked processes)

    class Unwatched(Model):
        def forward(self, batch):
            return {"loss": loss_of(self.network, batch)}

    def fit(checkpoint=None):
        resume_kit.seed_everything(1)
        model = Unwatched()
        trainer = new_trainer(tmp_path / str(checkpoint), model, Collator())
        trainer.get_train_dataloader = lambda: SharedLoader("train", whole=how != "as released")
        if how == "attached":
            attach(trainer)
        steps = trainer.train(checkpoint and str(tmp_path / "None" / checkpoint)).global_step
        return steps, model.network[1].weight.tolist()

    loader = DataLoader(Noisy(), 4, shuffle=True, collate_fn=Collator())
    server = serve(loader, seed=0)
    undisturbed = in_new_process(fit)
    server.kill_group()
    serve(loader, seed=1 if how == "attached" else 0)
    for checkpoint in ("checkpoint-8", "checkpoint-6"):  # in mid-epoch, and at an epoch's end
        steps, weights = in_new_process(fit, checkpoint)
        assert steps == undisturbed[0] == 18
        assert weights == undisturbed[1] or how == "as released"


def test_the_trainer_saves_the_tokenizer_of_a_shared_collate(in_new_process, tmp_path):
    def fit():
        return new_trainer(tmp_path, Model(), shared_collate(Collator())).train().global_step

    assert in_new_process(fit) == 18
    assert (tmp_path / "checkpoint-2" / "words").exists()


def test_attach_says_what_it_takes():
    with pytest.raises(TypeError, match=r"Accelerator or a transformers\.Trainer, not DataLoader"):
        attach(DataLoader([1]))


def test_a_class_that_mixes_torchdatas_loader_with_ours_has_its_state_and_our_transport():
    import torchdata.stateful_dataloader

    class Both(torchdata.stateful_dataloader.StatefulDataLoader, DataLoader):
        pass

    loader, resumed = (Both(range(12), 3, num_workers=1, snapshot_every_n_steps=1) for _ in "ab")
    assert kit.in_region(next(iter(loader)))
    resumed.load_state_dict(loader.state_dict())
    assert torch.cat(list(resumed)).tolist() == list(range(3, 12))
