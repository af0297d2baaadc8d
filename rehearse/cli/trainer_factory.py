"""Building the Trainer, with the callbacks that every run gets in the order that they need."""

import math
from typing import Any

from jsonargparse import Namespace
from pytorch_lightning import Callback, LightningModule, Trainer
from pytorch_lightning.callbacks import EarlyStopping, EMAWeightAveraging, StochasticWeightAveraging, WeightAveraging
from pytorch_lightning.plugins import MixedPrecision
from pytorch_lightning.utilities.exceptions import MisconfigurationException

from rehearse.callbacks.checkpoint_validation import CheckpointValidator
from rehearse.callbacks.checkpointing import DEFAULT_MONITOR, CheckpointManager
from rehearse.callbacks.evaluation_writer import EvaluationWriter
from rehearse.callbacks.experiment_loggers import ExperimentLoggers
from rehearse.callbacks.float_batch_counts import FloatBatchCounts
from rehearse.callbacks.flops import ModelReport
from rehearse.callbacks.git_tag import GitTag
from rehearse.callbacks.gradients import GradientGuard
from rehearse.callbacks.hyperparameter_override import HyperparameterOverride
from rehearse.callbacks.metrics import TrainingMetrics
from rehearse.callbacks.policy_export import PolicyExporter
from rehearse.callbacks.progress import RunProgress
from rehearse.callbacks.resume import ExactResume
from rehearse.callbacks.run_directory import RunDirectorySetup
from rehearse.callbacks.run_record import RunRecordWriter
from rehearse.callbacks.signals import SignalHandler
from rehearse.callbacks.step_acceleration import StepAccelerator
from rehearse.callbacks.weight_averaging import WeightAverager
from rehearse.callbacks.weight_initializer import WeightInitializer
from rehearse.core.lightning_internals import has_supported_strategy
from rehearse.core.validation import require_at_most, require_non_negative, require_positive
from rehearse.errors import UserError
from rehearse.models.hooks import HasMonitor
from rehearse.storage.checkpoint_io import AtomicCheckpointIO
from rehearse.storage.run_context import RunContext
from rehearse.storage.run_directory import RunDirectory

STEP_HOOKS = [
    "on_train_batch_start",
    "on_before_zero_grad",
    "on_before_backward",
    "on_after_backward",
    "on_before_optimizer_step",
    "on_train_batch_end",
]
MAX_PROCESS_COUNT = 1024

# Hooks run in list order. Each entry is (earlier, later, reason), and `check_callback_order` enforces them.
CALLBACK_ORDER: list[tuple[type[Callback], type[Callback], str]] = [
    (CheckpointValidator, WeightAverager, "a rejected checkpoint is never loaded a second time"),
    (WeightInitializer, RunDirectorySetup, "a failed download of weights leaves no directory"),
    (RunDirectorySetup, GitTag, "git.out is written into the directory"),
    (RunDirectorySetup, RunRecordWriter, "run.json is written into the directory"),
    (GitTag, RunRecordWriter, "run.json holds the commit and the tag"),
    (ModelReport, StepAccelerator, "a model that holds a CUDA graph cannot be copied for counting"),
    (ExactResume, TrainingMetrics, "rows are dropped after the restored step"),
    (ExactResume, RunProgress, "the final step depends on the restored position in the epoch"),
    (ExactResume, RunRecordWriter, "the final step depends on the restored position in the epoch"),
    (GradientGuard, TrainingMetrics, "a row holds this step's gradient norm"),
    (TrainingMetrics, RunRecordWriter, "run.json holds this step's loss"),
    (TrainingMetrics, CheckpointManager, "a checkpoint's step already has its row"),
    (WeightAverager, CheckpointManager, "the initial and the final validation see the averaged weights"),
    (PolicyExporter, RunRecordWriter, "a run is finished only after its export"),
]


def check_trainer_config(config: Namespace) -> None:
    """Reject counts that Lightning would accept and then fail on."""
    limits = {name: config[name] for name in ("max_steps", "max_epochs") if config[name] != -1}  # -1 is no limit
    counts = {name: config[name] for name in ("accumulate_grad_batches", "log_every_n_steps", "num_nodes")}
    if isinstance(config.val_check_interval, int | float):
        counts["val_check_interval"] = config.val_check_interval
    if isinstance(config.devices, int) and config.devices != -1:
        counts["devices"] = config.devices
        require_at_most("trainer", MAX_PROCESS_COUNT, devices=config.devices)
    require_positive("trainer", **limits, **counts, gradient_clip_val=config.gradient_clip_val)
    require_positive("trainer", limit_train_batches=config.limit_train_batches)
    require_positive("trainer", check_val_every_n_epoch=config.check_val_every_n_epoch)
    require_non_negative("trainer", limit_val_batches=config.limit_val_batches)


def check_callback_order(callbacks: list[Callback]) -> None:
    positions = {type(callback): index for index, callback in enumerate(callbacks)}
    for earlier, later, reason in CALLBACK_ORDER:
        if positions.get(earlier, -1) > positions.get(later, math.inf):
            raise RuntimeError(f"{earlier.__name__} must precede {later.__name__}, so that {reason}.")


def build_training_callbacks(
    context: RunContext, directory: RunDirectory, config: Namespace, averager: WeightAverager
) -> list[Callback]:
    if config.trainer.enable_checkpointing is False:
        raise UserError(
            "Every run keeps its last checkpoint. For a trial that writes nothing, use --trainer.fast_dev_run."
        )
    gradient_guard = GradientGuard()
    metrics = TrainingMetrics(directory, gradient_guard)
    progress = [] if config.trainer.enable_progress_bar is False else [RunProgress(metrics)]
    startup: list[Callback] = [CheckpointValidator(context), HyperparameterOverride()]
    if not context.checkpoint:
        startup.append(WeightInitializer(context.init_from))
    if config.trainer.fast_dev_run:
        return [*startup, gradient_guard, *progress]

    signals = SignalHandler()
    git_tag = GitTag(context, directory)
    accelerator = StepAccelerator(directory)
    checkpoints = CheckpointManager(context, directory, gradient_guard, signals, **config.checkpoint.as_dict())
    return [
        *startup,
        RunDirectorySetup(context, directory),
        signals,
        git_tag,
        ModelReport(directory),
        ExactResume(),
        averager,
        gradient_guard,
        ExperimentLoggers(context),
        metrics,
        accelerator,
        *progress,
        PolicyExporter(context, directory),
        RunRecordWriter(context, directory, metrics, git_tag, checkpoints, accelerator),
        checkpoints,
    ]


def build_evaluation_callbacks(context: RunContext, config: Namespace, replacement: Callback | None) -> list[Callback]:
    """`replacement` replaces the progress bar and the results, as `export` needs."""
    if replacement:
        return [CheckpointValidator(context), replacement]
    progress = [] if config.trainer.enable_progress_bar is False else [RunProgress()]
    return [CheckpointValidator(context), *progress, EvaluationWriter(context)]


def extract_weight_averager(user_callbacks: list[Callback], config: Namespace) -> WeightAverager:
    """Return the averager for `--ema_decay`, or one that replaces an `EMAWeightAveraging` in `user_callbacks`."""
    averager = WeightAverager(config.ema_decay)
    for callback, spec in list(zip(user_callbacks, as_list(config.trainer.callbacks), strict=True)):
        if (
            type(callback) is EMAWeightAveraging
            and averager.decay is None
            and callback.update_starting_at_epoch is None
        ):
            averager = WeightAverager(spec.init_args.decay, callback.should_update, has_warmup=False)
            user_callbacks.remove(callback)
        elif isinstance(callback, WeightAveraging | StochasticWeightAveraging):
            raise UserError(
                f"{type(callback).__name__} is not supported like this: a checkpoint's weights would not be the ones "
                "that were validated. Remove it from --trainer.callbacks, and use --ema_decay alone."
            )
    return averager


def check_early_stopping(user_callbacks: list[Callback], model: LightningModule) -> None:
    """Rehearse's own workloads log only under "val/", so a typo is known before training."""
    if not type(model).__module__.startswith("rehearse."):
        return
    for callback in user_callbacks:
        if isinstance(callback, EarlyStopping) and not callback.monitor.startswith("val/"):
            example = model.monitor if isinstance(model, HasMonitor) else DEFAULT_MONITOR
            raise UserError(
                f"EarlyStopping monitors {callback.monitor}, which {type(model).__name__} does not log. Give its "
                f"monitor a validation metric, such as {example}."
            )


def build_trainer(
    trainer_kwargs: dict[str, Any], callbacks: list[Callback], checkpoint_io: AtomicCheckpointIO
) -> Trainer:
    """Add Rehearse's `callbacks` after the user's own, and reject a strategy that they cannot work with."""
    check_callback_order(callbacks)
    plugins = [*as_list(trainer_kwargs["plugins"]), checkpoint_io]
    if (trainer_kwargs["accelerator"], trainer_kwargs["precision"]) == ("cpu", "16-mixed"):
        plugins.append(MixedPrecision(trainer_kwargs.pop("precision"), "cpu"))  # Lightning would switch to bf16
    callbacks = [_disable_unused_hooks(callback) for callback in (FloatBatchCounts(), *callbacks)]
    trainer_kwargs.update(
        callbacks=as_list(trainer_kwargs["callbacks"]) + callbacks,
        plugins=plugins,
        enable_checkpointing=any(isinstance(callback, CheckpointManager) for callback in callbacks),
    )
    try:
        trainer = Trainer(**trainer_kwargs)
    except (ValueError, TypeError, MisconfigurationException) as error:
        raise UserError(f"A --trainer setting is invalid: {error}") from error
    if not has_supported_strategy(trainer):
        raise UserError(
            "This --trainer.strategy is not supported: signals and exact resume need each rank to be its own command "
            "with the whole model. Use --trainer.strategy ddp, or --config configs/ddp.yaml."
        )
    return trainer


def as_list(value: Any) -> list[Any]:
    if value is None or isinstance(value, bool):
        return []
    return list(value) if isinstance(value, list) else [value]


def _disable_unused_hooks(callback: Callback) -> Callback:
    """Lightning profiles each hook of each callback, even an empty one, but skips a hook that is None."""
    for hook in STEP_HOOKS:
        if getattr(type(callback), hook) is getattr(Callback, hook):
            setattr(callback, hook, None)
    return callback
