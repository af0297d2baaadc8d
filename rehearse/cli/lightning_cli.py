"""The LightningCLI: its flags, its defaults and its subcommands."""

import logging
import pkgutil
import warnings
from pathlib import Path
from typing import Any, NoReturn, override

import torch
import yaml
from jsonargparse import SUPPRESS, ArgumentParser, Namespace
from pytorch_lightning import Callback, Trainer
from pytorch_lightning.cli import LightningArgumentParser, LightningCLI
from pytorch_lightning.loggers import CSVLogger, Logger

from rehearse.callbacks.checkpointing import CheckpointManager
from rehearse.callbacks.experiment_loggers import RESUME_ARGUMENT_NAMES, reopen_csv_logger
from rehearse.callbacks.signals import is_lightning_subprocess
from rehearse.cli.arguments import ResolvedArguments, make_resume_command, resolve_arguments
from rehearse.cli.commands import COMMANDS
from rehearse.cli.error_messages import make_parser_error
from rehearse.cli.hardware import select_hardware
from rehearse.cli.trainer_factory import (
    as_list,
    build_evaluation_callbacks,
    build_trainer,
    build_training_callbacks,
    check_early_stopping,
    check_trainer_config,
    extract_weight_averager,
)
from rehearse.core.files import expand_user
from rehearse.datamodules.base import DataModule
from rehearse.errors import Interrupted, UserError
from rehearse.models.workload import Workload
from rehearse.storage.checkpoint_config import make_trust_flags
from rehearse.storage.checkpoint_io import AtomicCheckpointIO, get_metadata, read_checkpoint
from rehearse.storage.run_context import RunContext
from rehearse.storage.run_directory import RunDirectory, find_run_directory
from rehearse.storage.run_policy import find_run_policy
from rehearse.storage.tensorboard_logger import RunTensorBoardLogger

TRAINER_DEFAULTS = {
    "devices": 1,
    "log_every_n_steps": 10,
    "num_sanity_val_steps": 0,
    "enable_model_summary": False,
    "enable_autolog_hparams": False,
}
IGNORED_WARNINGS = [
    "LightningCLI's args parameter",
    "predict returned None",  # a model may write its own predictions
    "GPU available but not used",
    "The number of training batches",  # metrics are logged by step, across epochs
    "ReduceLROnPlateau conditioned on metric",  # in an epoch without a validation
    "Be aware that when using `ckpt_path`",  # an evaluation leaves out the training callbacks on purpose
    "Using `DistributedSampler` with the dataloaders",
    r".*isinstance\(treespec, LeafSpec\)",
]


class ConciseErrorParser(LightningArgumentParser):
    @override
    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        raise make_parser_error(message)


class RehearseCLI(LightningCLI):
    """Parses `arguments` and runs the subcommand.

    Args:
        arguments: The command line, with configs resolved.
        evaluation_callback: Runs in place of the results writer. With it, the dataset is optional.
    """

    def __init__(self, arguments: ResolvedArguments, evaluation_callback: Callback | None = None) -> None:
        self.arguments = arguments
        self.evaluation_callback = evaluation_callback
        self.command = arguments.argv[0]
        self.directory = RunDirectory()
        _silence_lightning()
        super().__init__(
            args=arguments.argv,
            parser_class=ConciseErrorParser,
            parser_kwargs={self.command: {"description": COMMANDS[self.command]}},
            trainer_defaults=TRAINER_DEFAULTS,
            seed_everything_default=42,
            save_config_callback=None,
            auto_configure_optimizers=False,  # --optimizer would replace a model's parameter groups
            load_from_checkpoint_support=False,
        )

    @property
    def command_config(self) -> Namespace:
        return self.config[self.command]

    def subcommands(self) -> dict[str, set[str]]:  # type: ignore[override]
        """Return only the chosen subcommand, since each parser takes a noticeable time to build."""
        fixed_arguments = {"weights_only", "verbose", "return_predictions"}
        return {self.command: super().subcommands()[self.command] | fixed_arguments}

    @override
    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_argument("--exp_name", type=str, default="", help="The run's name. With notag in it, no git tag.")
        parser.add_argument(
            "--init_from",
            type=str | None,
            help="Fine-tune a checkpoint, a run's directory, a LeRobot policy's directory or a policy on the Hub.",
        )
        parser.add_argument(
            "--ema_decay", type=float | None, help="Validate, test and export a moving average of the weights."
        )
        parser.add_argument("--then_test", type=bool, default=False, help="After training, test the run's policy.")
        parser.add_argument("--require_rocm", type=bool, default=False, help="Run only on a working ROCm GPU.")
        parser.add_argument(
            "--trust", action="append", default=[], help="A class or environment that the checkpoint may import."
        )
        injected_arguments = {"context", "directory", "gradient_guard", "signals"}
        parser.add_class_arguments(CheckpointManager, "checkpoint", skip=injected_arguments, instantiate=False)

    @override
    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        """With a config, --help first lists the flags of the model and the data that the config chooses."""
        other_args = [arg for arg in args if arg not in ("-h", "--help")]
        if other_args == args or not any(arg.startswith("--config=") for arg in other_args):
            return super().parse_arguments(parser, args)
        config = parser.parse_args(other_args)[self.command]
        workload_parser = ArgumentParser(usage=SUPPRESS, add_help=False)
        for section in ("model", "data"):
            if config.get(section):
                workload_parser.add_class_arguments(pkgutil.resolve_name(config[section].class_path), section)
        print(workload_parser.format_help(), self._parser(self.command).format_help(), sep="\n")
        parser.exit()

    @override
    def _parse_ckpt_path(self) -> None:
        """Lightning's version lets a checkpoint override flags and import any class. `arguments.py` replaces it."""

    @override
    def _set_seed(self) -> None:
        seed = self.command_config.seed_everything
        if not 0 <= seed < 2**32:
            raise UserError(f"--seed_everything must be from 0 to {2**32 - 1}, but is {seed}.")
        super()._set_seed()

    @override
    def before_instantiate_classes(self) -> None:
        config = self.command_config
        checkpoint_path = self.arguments.checkpoint
        if checkpoint_path and config.init_from and self.command == "fit":
            raise UserError("Give --ckpt_path to resume a run or --init_from to start a new one, but not both.")
        if self.command != "fit" and not checkpoint_path:
            raise UserError(f"`{self.command}` needs --ckpt_path, such as logs/ACT/version_0.")
        check_trainer_config(config.trainer)

        source_path = checkpoint_path or self.arguments.init_from
        self.source = read_checkpoint(source_path, mmap=True) if source_path and source_path.is_file() else {}
        had_native_bf16 = bool(checkpoint_path and get_metadata(self.source).get("native_bf16"))
        allow_fp32_fallback = had_native_bf16 and "trainer.precision" not in self.arguments.user_config
        self.hardware = select_hardware(config.trainer.as_dict(), config.require_rocm, allow_fp32_fallback)

        self.context = RunContext(
            self._serialize_config(), config.exp_name, self._get_root(), checkpoint_path, self.arguments.init_from
        )
        if self.command != "fit":
            config.trainer.logger = False
        elif self.context.resumes_in_place:
            self._restore_logger_runs()

    @override
    def after_instantiate_classes(self) -> None:
        if isinstance(self.model, Workload):
            self.model.trusted_paths = self.arguments.trusted_paths
        if isinstance(self.datamodule, DataModule):
            if self.arguments.checkpoint or self.arguments.init_from:
                self.datamodule.attach_checkpoint(self.source, is_parent=self.arguments.checkpoint is None)
            self.datamodule.is_data_optional = self.evaluation_callback is not None

    @override
    def instantiate_trainer(self, **kwargs: Any) -> Trainer:
        config = self.command_config
        trainer_kwargs = self._get(self.config_init, "trainer").as_dict() | self.hardware.trainer_kwargs | kwargs
        trainer_kwargs["default_root_dir"] = self.context.root
        user_callbacks = trainer_kwargs["callbacks"] = as_list(trainer_kwargs["callbacks"])
        averager = extract_weight_averager(user_callbacks, config)
        if self.command == "fit":
            check_early_stopping(user_callbacks, self.model)
            callbacks = build_training_callbacks(self.context, self.directory, config, averager)
            trainer_kwargs["logger"] = self._build_loggers(trainer_kwargs["logger"])
        else:
            callbacks = build_evaluation_callbacks(self.context, config, self.evaluation_callback)
        checkpoint_io = AtomicCheckpointIO(self.context.config, self.hardware.has_native_bf16)
        return build_trainer(trainer_kwargs, callbacks, checkpoint_io)

    def fit(self, **kwargs: Any) -> None:
        try:
            self.trainer.fit(**self._add_checkpoint(kwargs))
        except BaseException as error:
            # Rank 0 kills itself if a process that it started exits with an error.
            if isinstance(error, Interrupted) and is_lightning_subprocess(self.trainer):
                return
            if self.trainer.is_global_zero and self.directory.is_open and self.directory.last_checkpoint.exists():
                error.add_note(f"To resume: {make_resume_command(self.context.config, self.directory.last_checkpoint)}")
            raise
        finally:
            if torch.distributed.is_initialized():
                torch.distributed.destroy_process_group()

    def after_fit(self) -> None:
        if self.command_config.then_test and self.trainer.is_global_zero and self.directory.is_open:
            flags = [
                f"--ckpt_path={find_run_policy(self.directory.path).path}",
                f"--trainer.accelerator={self.hardware.trainer_kwargs['accelerator']}",
                *make_trust_flags(self.context.config),
            ]
            RehearseCLI(resolve_arguments(["test", *flags]))

    def validate(self, **kwargs: Any) -> None:
        self.trainer.validate(**self._add_checkpoint(kwargs), verbose=False)

    def test(self, **kwargs: Any) -> None:
        self.trainer.test(**self._add_checkpoint(kwargs), verbose=False)

    def predict(self, **kwargs: Any) -> None:
        self.trainer.predict(**self._add_checkpoint(kwargs), return_predictions=False)

    def _add_checkpoint(self, kwargs: dict[str, Any]) -> dict[str, Any]:
        return kwargs | {"ckpt_path": self.arguments.checkpoint, "weights_only": True}

    def _serialize_config(self) -> str:
        """Return every setting as YAML, with absolute paths so that it works from any directory."""
        config = self.command_config
        _make_paths_absolute(config)
        if config.init_from and expand_user(config.init_from).exists():
            config.init_from = str(expand_user(config.init_from).absolute())
        values = yaml.safe_load(self._parser(self.command).dump(config, skip_unset=False))
        for key in ("ckpt_path", "trust"):
            values.pop(key, None)
        return yaml.safe_dump(values, sort_keys=False, allow_unicode=True)

    def _get_root(self) -> Path:
        """Return the parent of new runs: the user's choice, else that of the checkpoint's run, else logs/."""
        config = self.command_config
        if config.trainer.default_root_dir:
            return expand_user(config.trainer.default_root_dir).absolute()
        run_directory = find_run_directory(self.arguments.checkpoint)
        model_name = config.model.class_path.rpartition(".")[2]
        if self.command == "fit" and run_directory and run_directory.parent.name == model_name:
            return run_directory.parents[1]
        return Path("logs").absolute()

    def _restore_logger_runs(self) -> None:
        """Point each of the user's loggers at the run that it had when the checkpoint was saved."""
        saved_runs = {run["class_name"]: run["arguments"] for run in get_metadata(self.source).get("logger_runs", [])}
        for spec in as_list(self.command_config.trainer.logger):
            for name, value in saved_runs.get(spec.class_path.rpartition(".")[2], {}).items():
                if name in RESUME_ARGUMENT_NAMES and spec.init_args.get(name) is None:
                    spec.init_args[name] = value

    def _build_loggers(self, requested: Any) -> list[Logger] | bool:
        if requested is False:
            return False
        resumed_step = self.source["global_step"] if self.context.resumes_in_place else None
        user_loggers = as_list(requested)
        for logger in user_loggers:
            if resumed_step is not None and isinstance(logger, CSVLogger):
                reopen_csv_logger(logger)
        return [RunTensorBoardLogger(self.directory, resumed_step, lambda: self.trainer.global_step), *user_loggers]


def _make_paths_absolute(config: Namespace) -> None:
    def make_absolute(value: Any) -> Any:
        if isinstance(value, Path):
            return expand_user(value).absolute()
        if isinstance(value, list):
            return list(map(make_absolute, value))
        if isinstance(value, Namespace):
            _make_paths_absolute(value)
        return value

    for key, value in list(config.items()):
        config[key] = make_absolute(value)


def _silence_lightning() -> None:
    for name in ("pytorch_lightning", "lightning_fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    for pattern in IGNORED_WARNINGS:
        warnings.filterwarnings("ignore", pattern)
