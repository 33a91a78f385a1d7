"""Records a call's effects on the script, and applies them later without making the call.

effects = CallEffects(process, kind, call)
with effects.watching_input():
    value = call.run_as_stock()
outcome = effects.outcome(value)

CallEffects(process, kind, call).take_over(outcome)   # in a replay, or on another worker
"""

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from estimator_harness.compat.patches.script_calls import Call
from estimator_harness.compat.private import estimators, seeds
from estimator_harness.estimator import distribution, seeding
from estimator_harness.estimator.input.file_cache import FileCaches
from estimator_harness.loop.state import REPLICAS
from estimator_harness.objects.encoding import CannotEncode, Decoder, Encoder
from estimator_harness.objects.state import ObjectState, is_transient
from estimator_harness.scripts import calls
from estimator_harness.scripts.calls import Outcome
from estimator_harness.scripts.process import Process
from estimator_harness.scripts.replay import format_1
from estimator_harness.storage.scripts.portable_paths import in_working_copy, movable_folder

_MODES = {calls.TRAIN: "train", calls.EVALUATE: "eval", calls.PREDICT: "infer"}

# Takes a function that calls the input_fn, calls it, and returns its result.
AroundInput = Callable[[Callable[[], Any]], Any]


def _just_call(build: Callable[[], Any]) -> Any:
    return build()


class CallEffects:
    def __init__(self, process: Process, kind: str, call: Call) -> None:
        self._process, self.kind, self.call = process, kind, call
        self._stateful = calls.stateful_objects(call)
        self._objects: ObjectState | None = None
        self.has_called_input_fn = False

    @property
    def has_input(self) -> bool:
        return self.kind in _MODES

    @property
    def unsaved(self) -> list[str]:
        return self._objects.unsaved if self._objects else []

    def object_state(self) -> ObjectState:
        """The script's objects as they are now."""
        return self._process.object_state(self._stateful, self.kind)

    def watching_input(
        self, around: AroundInput = _just_call
    ) -> contextlib.AbstractContextManager[None]:
        """Starts tracking changes to the script's objects once the input_fn has returned."""

        def call_input_fn(build: Callable[[], Any]) -> Any:
            def build_and_note() -> Any:
                try:
                    return build()
                finally:
                    self.has_called_input_fn, self._objects = True, self.object_state()

            return around(build_and_note)

        if not self.has_input:
            return contextlib.nullcontext()
        return estimators.around_input_fn(self.call.estimator, call_input_fn)

    def probe(self, around: AroundInput = _just_call) -> None:
        """Calls only the input_fn, to get its pipeline and its side effects on the script."""
        with (
            contextlib.suppress(Exception),  # The outcome says whether the call had raised.
            seeding.for_unseeded_ops(),
            seeds.marking_unseeded_ops(),
            self.watching_input(around),
        ):
            estimator, input_fn = self.call.estimator, self.call.arguments["input_fn"]
            estimators.build_input_alone(estimator, input_fn, _MODES[self.kind], *self._strategy())

    def _strategy(self) -> tuple[Any, Any]:
        """The strategy in whose scope the real call has its input_fn, and the `input_context`."""
        config, process = self.call.estimator.config, self._process
        if self.kind == calls.TRAIN:
            chosen = distribution.choose(config, process.collective, process.cluster)
            strategy = chosen.strategy if chosen.kind == REPLICAS else None
            return strategy, chosen.input_context(process.collective.rank)
        if self.kind == calls.EVALUATE and (strategy := config.eval_distribute):
            return strategy, tf.distribute.InputContext(1, 0, strategy.num_replicas_in_sync)
        return None, None

    @contextlib.contextmanager
    def as_stock(self, cleanup: contextlib.ExitStack) -> Iterator[None]:
        """Seeds a call that stock Estimator builds, and gives it its own file caches.

        The caller closes `cleanup` when the call has ended.
        """
        process, estimator = self._process, self.call.estimator
        with contextlib.ExitStack() as stack:
            stack.enter_context(seeding.for_unseeded_ops())
            if self.has_input:
                params = estimators.given_params(estimator)
                caches = FileCaches(_MODES[self.kind], seed=process.config.seed, settings=params)
                cleanup.callback(caches.close)

                def with_own_caches(build: Callable[[], Any]) -> Any:
                    with caches.active(), seeds.marking_unseeded_ops():
                        return build()

                stack.enter_context(estimators.around_input_fn(estimator, with_own_caches))
            yield

    def outcome(
        self, value: Any = None, error: BaseException | None = None, *, is_final: bool = True
    ) -> Outcome:
        return Outcome(
            random=self._process.randomness.dump(),
            value=encode(value),
            error=None if error is None else encode_error(error),
            objects=self._objects.changes(is_final=is_final) if self._objects else [],
            has_called_input_fn=self.has_called_input_fn,
        )

    def take_over(self, outcome: Outcome) -> Any:
        """Applies the call's effects to the script, and returns or raises what the call did."""
        if outcome.has_called_input_fn and not self.has_called_input_fn:
            self.probe()
        self._objects = self._objects or self.object_state()
        self._objects.apply(outcome.objects)
        format_1.apply_pickles(self._objects, outcome.pickles)
        self._process.randomness.load(outcome.random)
        if outcome.error is not None:
            raise _decode_error(outcome.error)
        value = decode(outcome.value)
        if self.kind != calls.EXPORT:
            return value
        # The folder may have moved since, or be a temporary one of this process's.
        folder = in_working_copy(os.fsencode(self.call.arguments["export_dir_base"]))
        return os.path.join(folder, os.path.basename(value))


def encode(value: Any) -> Any:
    return Encoder(is_left_out=is_transient, movable_folder=movable_folder()).encode(value)


def decode(data: Any) -> Any:
    return Decoder(movable_folder=movable_folder()).decode(data)


def encode_error(error: BaseException) -> list[Any]:
    """Encodes an error together with its text, in case its class can't be rebuilt."""
    text = f"{type(error).__name__}: {error}"
    try:
        return [text, encode(error)]
    except CannotEncode:
        return [text, None]


def _decode_error(data: list[Any]) -> BaseException:
    with contextlib.suppress(ValueError):
        if isinstance(error := decode(data[1]), BaseException):
            return error
    return RuntimeError(data[0])
