"""What DataLoaders fetch, in workers too, and what they hand to the training loop."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.data import dataloader, get_worker_info
from torch.utils.data._utils import fetch

from ..patching import wrap
from ..sites import user_site
from ..walker import Place
from . import random_state
from .recorder import TorchRecorder
from .tensor_summary import leaves, settle, summaries_of
from .variables import TorchSurvey


def watch_loaders(recorder: TorchRecorder) -> None:
    hooks = _LoaderHooks(recorder)
    wrap(fetch._MapDatasetFetcher, "fetch", hooks.fetch)
    wrap(fetch._IterableDatasetFetcher, "fetch", hooks.fetch)
    wrap(dataloader._BaseDataLoaderIter, "__init__", hooks.open)
    wrap(dataloader._BaseDataLoaderIter, "_reset", hooks.reopen)
    wrap(dataloader._BaseDataLoaderIter, "__next__", hooks.deliver)


class _LoaderHooks:
    """Loaders that run with gradients off are evaluation's, and are left out."""

    def __init__(self, recorder: TorchRecorder) -> None:
        self._recorder = recorder
        self._samplers: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
        self._opened: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()

    def fetch(self, original: Callable[..., Any], fetcher: Any, indices: Any) -> Any:
        if not torch.is_grad_enabled():
            return original(fetcher, indices)
        private, before = {}, {}
        with self._recorder.looking():
            private = TorchSurvey(
                [Place("dataset", fetcher.dataset), Place("collate_fn", fetcher.collate_fn)]
            ).generators
            before = random_state.snapshot(private)
        batch = original(fetcher, indices)
        with self._recorder.looking():
            after = random_state.snapshot(private)
            record = {
                "indices": _indices(indices),
                "content": list(summaries_of(leaves(batch)).values()),
                "drew": {stream: state for stream, state in before.items() if after[stream] != state},
            }
            if get_worker_info() is not None:
                settle()
                self._recorder.journal.write("fetch", **record)
            else:
                self._recorder.fetches.append(record)
        return batch

    def open(self, original: Callable[..., None], iterator: Any, loader: Any, *args: Any, **kwargs: Any) -> None:
        self._recorder.loader_opens("iter")
        original(iterator, loader, *args, **kwargs)
        with self._recorder.looking():
            self._samplers[iterator] = getattr(loader.batch_sampler, "sampler", loader.sampler)
            if not self._recorder.updates and loader.generator is None:
                self._recorder.events.append({"event": "iter", "stream": "torch", "site": user_site()})

    def reopen(self, original: Callable[..., None], iterator: Any, *args: Any, **kwargs: Any) -> None:
        """With persistent workers, one iterator serves every epoch."""
        self._recorder.loader_opens("reset")
        original(iterator, *args, **kwargs)
        with self._recorder.looking():
            self._opened.pop(iterator, None)

    def deliver(self, original: Callable[..., Any], iterator: Any) -> Any:
        batch = original(iterator)
        if torch.is_grad_enabled():
            with self._recorder.looking():
                if iterator not in self._opened:
                    self._opened[iterator] = self._recorder.updates
                self._recorder.batch = {
                    "content": list(summaries_of(leaves(batch)).values()),
                    "opened": self._opened[iterator] + 1,
                    "shuffled_by_torch": getattr(self._samplers.get(iterator), "generator", False) is None,
                }
        return batch


def _indices(indices: Any) -> list[int] | None:
    """None for an iterable dataset, and for keys that are not numbers."""
    listed = indices.tolist() if hasattr(indices, "tolist") else indices
    try:
        return [int(index) for index in (listed if isinstance(listed, list | tuple) else [listed])]
    except (TypeError, ValueError):
        return None
