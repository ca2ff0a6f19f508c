"""Copies a model, with portable tables and layers in place of its own."""

import copy
import warnings
from typing import Any, TypeVar

from torch import nn

from torchmx._arguments.convert import require_flag
from torchmx._portable.modules import blank_for
from torchmx._portable.survey import (
    collision_in,
    copied_state,
    is_convertible,
    modules_in,
    obstacle_in,
    refuse_any,
)
from torchmx._state.packed_module import PackedModule
from torchmx._torch.exporters import forbid_kernels_in_exports
from torchmx._torch.modes import outside_graphs
from torchmx.nn._embedding.layer import HashLayer

_Module = TypeVar("_Module", bound=nn.Module)


@outside_graphs
def portable(module: _Module, *, hash_strings: bool = False) -> _Module:
    """Return a copy for inference whose tables and layers are PyTorch's own ops.

    The copy exports to ONNX and AOTInductor, and what it exports runs where torchmx is not
    installed. It is in eval mode, and gives what ``module`` gives in eval mode, OOV buckets
    included. It has the entries and weights of this moment, and ``module`` is left as it is.

    Args:
        module: A model, a table or a layer. Subclasses keep their methods.
        hash_strings: Whether to convert those whose keys are strings. In place of each string,
            their copies take its :func:`fingerprint`, which any FarmHash library can give.

    Raises:
        ValueError: It names everything in ``module`` that cannot be converted, such as sharded
            tables, samplers, string values and two stored strings with one fingerprint. If
            ``forward`` calls a function of torchmx, that is an error when the copy is exported.

    Example:
        >>> import torch, torchmx
        >>> table = torchmx.HashTable(torchmx.TensorInitializer([10**15, -7], [0, 1]), -1)
        >>> program = torch.export.export(portable(table), (torch.tensor([1, 2]),))
        >>> program.module()(torch.tensor([-7, 42]))
        tensor([ 1, -1])
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"portable: module must be an nn.Module, not {type(module).__name__}.")
    require_flag("portable", "hash_strings", hash_strings)
    modules = list(modules_in(module))
    refuse_any(modules, lambda x: obstacle_in(x, hash_strings))
    originals = [x for _, x in modules if is_convertible(x)]
    for original in originals:
        if isinstance(original, PackedModule):
            original._check_digest()
    refuse_any(modules, collision_in)  # Only now does a weight average have all of its ids.
    for path, layer in modules:
        is_embedding = isinstance(layer, HashLayer) and is_convertible(layer)
        if is_embedding and layer.num_embeddings and not len(layer.table):  # type: ignore[arg-type]
            warnings.warn(
                f"portable: {path or 'the module itself'} has no ids, so all get the shared rows. "
                "Train it or load its state first.",
                stacklevel=3,
            )
    # Through the memo, every reference to an original becomes one to its portable copy.
    memo: dict[int, Any] = {id(x): blank_for(type(x)) for x in originals}
    for original in originals:
        blank = memo[id(original)]
        vars(blank).update(copy.deepcopy(copied_state(original), memo))
        blank._fill_from(original)
    converted = copy.deepcopy(module, memo)
    for _, part in modules_in(converted):  # One call would miss those in plain lists.
        if part.training:
            part.eval()
    forbid_kernels_in_exports(converted)
    return converted
