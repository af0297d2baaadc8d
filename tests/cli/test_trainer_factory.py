import pytest

from rehearse.cli import trainer_factory
from run_files import TEMPLATE


def test_each_ordering_constraint_holds_and_is_enforced(fit, monkeypatch):
    check_order = trainer_factory.check_callback_order
    checked_lists = []
    monkeypatch.setattr(trainer_factory, "check_callback_order", checked_lists.append)
    fit(
        *TEMPLATE,
        "--trainer.max_steps=1",
        "--ema_decay=0.9",
        "--init_from",
        fit(*TEMPLATE, "--trainer.max_steps=1").path,
    )
    callbacks = {type(callback): callback for callback in checked_lists[-1]}
    check_order(checked_lists[-1])
    for earlier, later, reason in trainer_factory.CALLBACK_ORDER:
        with pytest.raises(RuntimeError, match=reason):
            check_order([callbacks[later], callbacks[earlier]])
