"""A weight average gives each id the average of its own vectors, whichever tool keeps it."""

import copy
import importlib.util
import pickle
import warnings
from pathlib import Path

import pytest
import torch
from torch.optim import swa_utils
from torch.optim.swa_utils import AveragedModel
from torch.utils.data import DataLoader

from tests.support import assert_same
from torchmx.nn import HashEmbedding

OLD, NEW = torch.arange(4), torch.arange(100, 104)


def evicting():
    layer = HashEmbedding(4, 1)
    layer.auto_evict()
    return layer


def target_of(ids):
    return torch.where(ids < 100, 5.0, -5.0)


def train(layer, update, steps=(OLD,) * 12 + (NEW,) * 2):
    """One step takes an id's vector to its target."""
    optimizer = torch.optim.SGD(layer.parameters(), 0.5)
    for ids in steps:
        optimizer.zero_grad()
        (layer(ids)[:, 0] - target_of(ids)).square().sum().backward()
        optimizer.step()
        update(layer)


def assert_has_the_successors(average):
    torch.testing.assert_close(average.eval()(NEW)[:, 0], target_of(NEW))
    assert not average(OLD).any()


FUNCTIONS = {
    "default": {},
    "equal": {"avg_fn": lambda old, new, count: old + (new - old) / (count + 1)},
    "multi": {"multi_avg_fn": swa_utils.get_swa_multi_avg_fn(), "use_buffers": True},
    "ema": {"multi_avg_fn": swa_utils.get_ema_multi_avg_fn(0.5), "use_buffers": True},
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_rows_average_starts_anew_with_its_owner(name):
    averaged = AveragedModel(layer := evicting(), **FUNCTIONS[name])
    train(layer, averaged.update_parameters)
    assert_has_the_successors(averaged.module)
    layer.weight.data[:4] = -8
    averaged.update_parameters(layer)
    assert averaged(NEW)[:, 0].tolist() == pytest.approx([-6.5 if name == "ema" else -6] * 4)


@pytest.mark.parametrize("through", ["state", "pickle"])
def test_a_resumed_equal_average_knows_how_old_each_row_is(through):
    averaged = AveragedModel(layer := evicting())
    train(layer, averaged.update_parameters)
    if through == "pickle":
        layer, averaged = pickle.loads(pickle.dumps((layer, averaged)))
    else:
        states = copy.deepcopy([layer.state_dict(), averaged.state_dict()])
        averaged = AveragedModel(layer := evicting())
        layer.load_state_dict(states[0]), averaged.load_state_dict(states[1])
    layer.weight.data[:4] = -8
    averaged.update_parameters(layer)
    assert averaged.eval()(NEW)[:, 0].tolist() == pytest.approx([(-5 - 5 - 8) / 3] * 4)


def test_an_average_has_the_layers_ids_between_updates_and_a_snapshot_keeps_its_own():
    layer = evicting()
    averaged = AveragedModel(layer)
    train(layer, averaged.update_parameters, [OLD])
    snapshot, pruned, reloaded = (copy.deepcopy(layer).eval() for _ in range(3))
    torch.nn.init.constant_(pruned.weight, 3)
    reloaded.load_state_dict(layer.state_dict())
    train(layer, lambda layer: None, [NEW])
    assert_same(averaged.module.table.export(), layer.table.export())
    assert averaged.eval()(NEW).abs().max() < 0.06  # They start from N(0, 0.01).
    assert [x(OLD).mean().item() for x in (snapshot, pruned, reloaded)] == pytest.approx([5, 3, 5])


def test_a_copy_that_moved_and_then_took_the_layers_weights_has_its_ids(real_device):
    """Lightning's SWA copies the model before either is on its device."""
    average = copy.deepcopy(layer := evicting())
    train(layer, lambda layer: None, [OLD])
    layer.to(real_device), average.to(real_device)
    average.weight.detach().copy_(layer.weight)
    torch.optim.SGD(layer.parameters(), 0).step()
    assert_same(average.table.export(), layer.table.export())


@pytest.fixture(scope="module")
def ema():
    """timm's own file. The rest of that package would import torchvision."""
    timm = importlib.util.find_spec("timm") or pytest.skip("timm is not installed")
    path = Path(timm.origin).parent / "utils" / "model_ema.py"
    spec = importlib.util.spec_from_file_location("model_ema", path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


@pytest.mark.parametrize("options", [{}, {"foreach": False}, {"exclude_buffers": True}], ids=str)
def test_timms_average_has_the_successors(ema, options):
    average = ema.ModelEmaV3(layer := evicting(), 0.9, **options)
    train(layer, average.update)
    assert_has_the_successors(average.module)
    (loaded := evicting()).load_state_dict(average.module.state_dict())
    assert_has_the_successors(loaded)


def test_timms_older_average_takes_only_tables_that_stay_the_same(ema):
    (layer := evicting())(OLD)
    average = ema.ModelEmaV2(layer)
    average.update(layer)
    with pytest.raises(TypeError, match=r"cannot be averaged.* ModelEmaV3"):
        train(layer, average.update)


@pytest.mark.slow
@pytest.mark.parametrize("resumes", [False, True])
@pytest.mark.parametrize("kind", ["EMA", "equal", "SWA"])
def test_lightnings_averages_have_the_successors(kind, resumes, tmp_path):
    warnings.simplefilter("ignore")
    lightning = pytest.importorskip("lightning.pytorch")
    callbacks, validated = lightning.callbacks, []

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.embedding = evicting()

        def training_step(self, ids):
            ids = ids + 100 * (self.current_epoch >= 5)
            return (self.embedding(ids)[:, 0] - target_of(ids)).square().sum()

        def validation_step(self, ids):
            validated.append(self.embedding(NEW).max())

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.5)

    class Stop(callbacks.Callback):
        def on_train_epoch_end(self, trainer, model):
            if trainer.current_epoch == 3:
                trainer.save_checkpoint(tmp_path / "halfway.ckpt")

    def fit(**resume):
        if kind == "SWA":
            averaging = callbacks.StochasticWeightAveraging(0.5, swa_epoch_start=2)
        elif kind == "EMA":
            averaging = callbacks.EMAWeightAveraging(decay=0.9, update_every_n_steps=2)
        else:
            averaging = callbacks.WeightAveraging()
        quiet = ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"]
        trainer = lightning.Trainer(
            callbacks=[averaging, Stop()],
            max_epochs=9,
            accelerator="cpu",
            **dict.fromkeys(quiet, False),
        )
        trainer.fit(model := Model(), DataLoader(OLD, 4), DataLoader(OLD, 4), **resume)
        trainer.save_checkpoint(tmp_path / "last.ckpt")
        return model

    model = fit()
    model = fit(ckpt_path=tmp_path / "halfway.ckpt") if resumes else model
    assert_has_the_successors(model.embedding)
    assert_has_the_successors(Model.load_from_checkpoint(tmp_path / "last.ckpt").embedding)
    assert max(validated) < 0.06  # No successor ever had its predecessor's 5.
