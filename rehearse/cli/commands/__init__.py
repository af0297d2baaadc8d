"""The commands. Those that do not run a Trainer have a module here with a `main(argv)`."""

COMMANDS = {
    "fit": "Train, or resume with --ckpt_path.",
    "validate": "Evaluate a checkpoint on the validation data.",
    "test": "Evaluate a checkpoint on held-out data.",
    "predict": "Write a checkpoint's actions, lanes or poems.",
    "export": "Write a checkpoint as ONNX or for LeRobot, and verify it.",
    "inspect": "Find the faulty episodes of a LeRobot dataset.",
    "doctor": "Check this machine's GPUs, decoders and rendering.",
    "runs": "List and compare runs.",
}
STANDALONE_COMMANDS = ("export", "inspect", "doctor", "runs")
