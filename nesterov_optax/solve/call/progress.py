"""A tqdm bar that a compiled solve drives."""

import functools
from typing import Any

import jax


class ProgressBar:
    """Opens at a solve's first check and closes at its last, each time the program runs."""

    def __init__(self, name: str, unit: str) -> None:
        try:
            from tqdm.auto import tqdm
        except ModuleNotFoundError as error:
            raise ModuleNotFoundError("`progress=True` needs tqdm: pip install tqdm") from error
        self._open = functools.partial(tqdm, desc=name, unit=unit)
        self._bar: Any = None

    def report(self, total: Any, done: Any, residual: Any, running: Any) -> None:
        # Under `vmap`, one bar follows the whole batch.
        summary = jax.lax.stop_gradient((jax.numpy.asarray(total), done, residual, running))
        jax.debug.callback(self._show, *over_batch(*summary))

    def _show(self, total: Any, done: Any, residual: Any, running: Any) -> None:
        if self._bar is None:
            self._bar = self._open(total=int(total))
        self._bar.set_postfix(residual=f"{float(residual):.1e}", refresh=False)
        self._bar.update(int(done) - self._bar.n)
        if not running:
            self._bar.total = self._bar.n
            self._bar.close()
            self._bar = None


@jax.custom_batching.custom_vmap
def over_batch(*summary: jax.Array) -> tuple[jax.Array, ...]:
    """The largest of each over the batch of any `vmap`."""
    return summary


@over_batch.def_vmap
def _over_batch(size: int, batched: list[bool], *summary: jax.Array) -> tuple[Any, Any]:
    reduced = (
        x.max(0) if is_batched else x for x, is_batched in zip(summary, batched, strict=True)
    )
    return over_batch(*reduced), (False,) * len(summary)
