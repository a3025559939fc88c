"""mmengine's Runner, with this package's loops and checkpoints."""

import copy
import io
import logging
import multiprocessing
import pickle
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import mmengine.runner
import torch
from mmengine.config import Config
from mmengine.hooks import Hook
from mmengine.logging import MMLogger
from torch import nn
from tqdm import tqdm

from i2i_zoo.checkpoint.format import Checkpoint, write_checkpoint
from i2i_zoo.checkpoint.restoring import load_inference_modules, load_weights
from i2i_zoo.engine.distributed import all_reduce_max, broadcast_module_state
from i2i_zoo.engine.loops import TrainLoop
from i2i_zoo.engine.scoring import ScoreLoop
from i2i_zoo.engine.stopping import StopSignals
from i2i_zoo.engine.training_state import gather_training_state, restore_training_state
from i2i_zoo.engine.warm_start import load_initial_weights
from i2i_zoo.errors import UserError
from i2i_zoo.models import Method
from i2i_zoo.registry import SCOPE
from i2i_zoo.runtime.fast_path import FastPath
from i2i_zoo.utils.files import open_atomic
from i2i_zoo.utils.seeding import Stream, seed_global_generators

_HEADER = b"# The resolved config of this run. i2i_zoo rewrites it.\n"


class Runner(mmengine.runner.Runner):
    """Runs components that are already built and validated. `i2i_zoo.engine.runs` builds them from a config.

    Args:
        cfg: The resolved config.
        model: The method, on its device.
        fast_path: The precision and compilation of a step.
        hooks: All hooks. mmengine's default ones are not added.
        meta: The metadata that every checkpoint of the run stores.
        checkpoint: Passed to the hooks' `after_load_checkpoint`, and then loaded into `model`.
        resume: Whether training continues at that checkpoint's step. Otherwise only its weights are loaded.
        **kwargs: The data loaders, evaluators, optimizers and schedulers, as for mmengine's `Runner`.

    Attributes:
        validation_scores: The scores that the schedulers have received, by step.
    """

    def __init__(
        self,
        cfg: Config,
        model: Method,
        fast_path: FastPath,
        hooks: Sequence[Hook],
        meta: Mapping[str, Any] | None = None,
        checkpoint: Checkpoint | None = None,
        resume: bool = False,
        **kwargs: Any,
    ) -> None:
        self.fast_path = fast_path
        self.work_directory = Path(cfg.work_dir)
        self.meta = dict(meta or {})
        self.checkpoint = checkpoint
        self.validation_scores: dict[int, dict[str, float]] = {}
        self.signals = StopSignals()
        super().__init__(
            model,
            cfg.work_dir,
            custom_hooks=list(hooks),
            resume=resume,
            env_cfg=copy.deepcopy(cfg.get("env_cfg", {})),
            randomness=cfg.randomness,
            launcher=cfg.get("launcher", "none"),
            log_level=cfg.get("log_level", "INFO"),
            default_scope=SCOPE,
            # mmengine's loggers and visualizers are singletons by name, and its own names repeat within a second.
            experiment_name=uuid.uuid4().hex[:8],
            cfg=cfg,
            **kwargs,
        )

    def setup_env(self, env_cfg: dict[str, Any]) -> None:
        # Any earlier progress bar fixes the default start method, and mmengine would warn as if the user had set it.
        if multiprocessing.get_start_method(allow_none=True) == multiprocessing.get_all_start_methods()[0]:
            multiprocessing.set_start_method(None, force=True)
        super().setup_env(env_cfg)

    def log_message(self, text: str) -> None:
        """Write `text` to the log file and the console. Its level is WARNING if it starts with "Warning", or INFO."""
        level = logging.WARNING if text.startswith("Warning") else logging.INFO
        self.logger.log(level, text, extra=dict(is_printed=True))
        if self.rank == 0 and level >= self.console_level:
            tqdm.write(text)

    @contextmanager
    def use_evaluation_mode(self) -> Iterator[None]:
        """Inside this context the model is in evaluation mode and float32, and draws the same noise each time."""
        was_training = self.model.training
        self.model.eval()
        seed_global_generators(self.seed, Stream.EVALUATION, self.rank)
        with self.fast_path.use_evaluation_context():
            yield
        self.model.train(was_training)

    def train(self) -> nn.Module:
        """Run the training loop, deferring SIGINT and SIGTERM until a checkpoint is saved, and return the model."""
        with self.signals:
            model = super().train()
            # Once one worker exits on a signal, torchrun kills the others within 30 s. Rank 0 may still be saving.
            all_reduce_max(0)
            return model

    def gather_members(self) -> None:
        """Broadcast each member of a sharded council from the rank that trains it. Every rank must call this."""
        host_count = self.model.member_hosts
        for member in range(self.model.num_members if host_count > 1 else 0):
            for module in self.model.get_member_modules(member):
                broadcast_module_state(member % host_count, module)

    def save_state(self, path: Path, step: int, resumable: bool = False, **meta: Any) -> None:
        """Write a checkpoint to `path` on rank 0.

        Args:
            path: The file, which is replaced atomically.
            step: The number of completed steps.
            resumable: Whether to include the training state. If so, every rank must call this.
            **meta: Further metadata.
        """
        if resumable:
            self.gather_members()
        training_state = gather_training_state(self) if resumable else {}
        if self.rank > 0:
            return
        checkpoint = dict(meta=copy.deepcopy({**self.meta, "iter": step, **meta}), state_dict=self.model.state_dict())
        checkpoint |= training_state
        if is_stage_hooked(self.hooks, "before_save_checkpoint"):
            self.call_hook("before_save_checkpoint", checkpoint=checkpoint)
            _check_loadable(checkpoint)
        write_checkpoint(path, checkpoint.pop("state_dict"), checkpoint.pop("meta"), **checkpoint)

    def load_or_resume(self) -> None:
        """Pass the constructor's `checkpoint` to the hooks, load it, and release it."""
        checkpoint, self.checkpoint = self.checkpoint, None
        if checkpoint is None:
            return
        self.call_hook("after_load_checkpoint", checkpoint=checkpoint)
        if self._resume:
            load_weights(self.model, checkpoint["state_dict"])
            restore_training_state(self, checkpoint)
        elif self._train_loop is not None:
            load_initial_weights(self.model, checkpoint, self.cfg.get("load_only"), self.log_message)
        else:
            load_inference_modules(self.model, checkpoint)

    def build_train_loop(self, loop: Any) -> Any:
        return loop if isinstance(loop, TrainLoop) else TrainLoop(self, self._train_dataloader, **loop)

    def build_val_loop(self, loop: Any) -> Any:
        return (
            loop if isinstance(loop, ScoreLoop) else ScoreLoop(self, self._val_dataloader, self._val_evaluator, "val")
        )

    def build_test_loop(self, loop: Any) -> Any:
        return (
            loop
            if isinstance(loop, ScoreLoop)
            else ScoreLoop(self, self._test_dataloader, self._test_evaluator, "test")
        )

    def build_logger(self, log_level: Any = "INFO", *args: Any, **kwargs: Any) -> MMLogger:
        """Return the logger. Its file gets level INFO even if `log_level`, which applies to the console, is higher."""
        self.console_level = logging.getLevelNamesMapping()[log_level]
        logger = super().build_logger(min(self.console_level, logging.INFO), *args, **kwargs)
        console_handler = logger.handlers[0]
        console_handler.addFilter(lambda record: not hasattr(record, "is_printed"))
        # Unless the level is DEBUG, the environment, the config and the table of hooks go only to the log file.
        if self.console_level > logging.DEBUG:
            console_handler.setLevel(max(console_handler.level, self.console_level, logging.WARNING))
        return logger

    def wrap_model(self, model_wrapper_cfg: Any, model: nn.Module) -> nn.Module:
        """Return `model` unwrapped, since the optimizer wrappers average the gradients."""
        return model

    def _init_model_weights(self) -> None:
        """Do nothing. Networks are initialized when they are built, from a seed that all ranks share."""

    def register_default_hooks(self, hooks: Any = None) -> None:
        """Do nothing. mmengine's hooks synchronize with the device on every step, and write unsafe pickles."""

    def dump_config(self) -> None:
        """Write a training run's resolved config, but never over a config that the user wrote."""
        path = self.work_directory / f"{Path(self.cfg.filename).stem}.py"
        if (
            self._train_loop is not None
            and self.rank == 0
            and (not path.exists() or path.read_bytes().startswith(_HEADER))
        ):
            with open_atomic(path) as file:
                file.write(_HEADER + self.cfg.pretty_text.encode())


def is_stage_hooked(hooks: Sequence[Hook], stage: str) -> bool:
    """Return whether any of `hooks` overrides the hook point `stage`, in its class or as an attribute."""
    return any(getattr(getattr(hook, stage), "__func__", None) is not getattr(Hook, stage) for hook in hooks)


def _check_loadable(checkpoint: Checkpoint) -> None:
    """Refuse an entry that `weights_only=True` cannot load, since the whole file would then read as corrupt."""
    for key, value in checkpoint.items():
        try:
            with torch.serialization.skip_data():
                torch.save(value, buffer := io.BytesIO())
            buffer.seek(0)
            unsafe_globals = torch.serialization.get_unsafe_globals_in_checkpoint(buffer)
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            unsafe_globals = [str(error)]
        if unsafe_globals:
            raise UserError(
                f"A hook's before_save_checkpoint put an object in checkpoint[{key!r}] that cannot be loaded safely "
                f"({min(unsafe_globals)}). Use tensors, numbers, strings, lists and dicts. "
                "Earlier checkpoints are unchanged."
            )
