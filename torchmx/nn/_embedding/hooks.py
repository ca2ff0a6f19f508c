"""How a layer learns of the optimizers that step it, and of the DDP that wraps it.

torch's global hooks tell it, so that nobody has to introduce them. `store` is a `Numbering`.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.utils.hooks import unserializable_hook

from torchmx._torch.modes import outside_graphs

STORES: weakref.WeakSet[Any] = weakref.WeakSet()  # All that are alive.
_WRAPPERS: weakref.WeakSet[nn.Module] = weakref.WeakSet()


def watch(store: Any) -> None:
    _register_hooks()
    STORES.add(store)


@functools.cache
def _register_hooks() -> None:
    register_optimizer_step_pre_hook(functools.partial(_at_a_step, _before_step))
    register_optimizer_step_post_hook(functools.partial(_at_a_step, _after_step))
    register_module_module_registration_hook(_on_new_submodule)


@outside_graphs
def _at_a_step(hook: Callable[..., None], optimizer: Optimizer, *arguments: Any) -> None:
    stores = list(STORES)
    trained = {id(x) for group in optimizer.param_groups for x in group["params"]} if stores else ()
    for store in stores:
        if any(id(x()) in trained for x in store.weights.replaced):
            raise ValueError(
                f"{store.call}: this optimizer was made before shard, so it has a weight that is "
                "no longer used. Make it after shard."
            )
        computed_from = (x for layer in store.weights.layers for x in layer.parameters())
        if any(id(x) in trained for x in store.weights.parameters() or computed_from):
            store.locked(hook, store, optimizer)


def _before_step(store: Any, optimizer: Optimizer) -> None:
    weights, history = store.weights, store.history
    is_in_eval_mode = store.eval_hooks is not None and not history.is_in_step
    if is_in_eval_mode and store.policy and any(x.grad is not None for x in weights.parameters()):
        raise ValueError(
            f"{store.call}: it evicts, but is being trained in eval mode, where new ids get no "
            "rows. Call train(). To train only the present ids, first call auto_evict().remove()."
        )
    for link in list(store.copies):
        link.catch_up()
    weights.fit_state(store.call, optimizer)
    store.placement.fit_gradient(optimizer)
    store.changes.before_step(optimizer)
    if history.unreset is not None and optimizer not in weights.optimizers:
        rows = history.unreset.nonzero().flatten()
        store.changes.note_rows(rows)
        weights.state_reset(store.call, optimizer, store.placement.all_in_weight(rows))()
    weights.optimizers.add(optimizer)
    if len(weights.optimizers) >= history.optimizers:
        history.optimizers, history.unreset = 1, None
    history.average_counts = None  # It was loaded from an average, but is none.


def _after_step(store: Any, optimizer: Optimizer) -> None:
    handles, store.eval_hooks = store.eval_hooks, None
    for handle in handles or ():
        handle.remove()
    store.changes.after_step(optimizer)
    store.end_step()


def note_gradients_in_eval_mode(store: Any) -> None:
    """A layer with no ids refuses them. The hook is on its weight, which compiled code reaches."""
    store.eval_hooks = store.eval_hooks or []
    if store.eval_hooks or not store.has_never_trained:
        return
    held = weakref.ref(store)

    @unserializable_hook
    def refuse(gradient: Tensor) -> None:
        if (alive := held()) is not None and alive.has_never_trained:
            raise ValueError(
                f"{alive.call}: it has only ever been in eval mode, so no id has a row and all "
                "would train the OOV rows. Call train() first, or load its state. To keep it as it "
                "is, call requires_grad_(False)."
            )

    weights = store.weights.parameters()
    store.eval_hooks = [x.register_hook(refuse) for x in weights if x.requires_grad]


def _on_new_submodule(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    """DDP sets its module before it broadcasts anything, or makes its buckets."""
    if not isinstance(parent, DistributedDataParallel) or child is None:
        return
    _WRAPPERS.add(parent)
    for path, module in child.named_modules(remove_duplicate=False):
        if getattr(module, "_is_spread", False):  # DDP spells the name of a root's in both ways.
            parent.parameters_to_ignore |= {f"{path}.weight", f"{path}.weight".removeprefix(".")}


def wrappers_of(store: Any) -> list[nn.Module]:
    weights = {id(x) for x in store.weights.parameters()}
    return [ddp for ddp in list(_WRAPPERS) if any(id(x) in weights for x in ddp.parameters())]


def retire_wrappers(store: Any) -> None:
    """After a resize, when their gradient buckets are too small. New wrappers will do."""
    for wrapper in wrappers_of(store):
        wrapper.register_forward_pre_hook(functools.partial(_refuse_training, store.call))


def _refuse_training(call: str, *arguments: Any) -> None:
    if torch.is_grad_enabled():
        raise ValueError(
            f"{call}: it was resized after DistributedDataParallel wrapped it. Wrap the model "
            "again, as in DistributedDataParallel(model.module)."
        )
