"""Stored shuffles, layers and programs go on with the draws that they had."""

import pickle

import torch

from tests.shuffles import stored_training
from tests.support import DATA, assert_same
from torchmx.random import key

STORED = torch.load(DATA / "format-3" / "training.pt", weights_only=True)


def test_a_state_and_a_pickle_resume_the_pass():
    loaded, unpickled = stored_training.sampler(3), pickle.loads(STORED["pickle"])[0]
    loaded.load_state_dict(STORED["state"])
    assert list(loaded) == STORED["rest"] and len(STORED["rest"]) == 99
    assert unpickled.state_dict() == STORED["state"]


def test_a_pickled_layer_and_distribution_and_an_exported_program_draw_the_same():
    _, layer, distribution = pickle.loads(STORED["pickle"])
    model = stored_training.Draws()
    model.drop = layer
    assert_same(distribution.sample(key=key(5)), STORED["wrapped"])
    for run in (model, torch.export.load(DATA / "format-3" / "training.pt2").module()):
        assert_same(run(*stored_training.INPUTS), STORED["draws"])
