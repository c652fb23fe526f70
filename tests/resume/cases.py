"""The fault suite: a job, its switches, the causes that must be named in this order, and words that must be said."""

from pathlib import Path
from typing import NamedTuple

JOBS = Path(__file__).parent / "jobs"


class Case(NamedTuple):
    job: str
    switches: str
    causes: str = ""
    words: str = ""
    options: dict = {}  # noqa: RUF012

    @property
    def slow(self):
        """Several ranks, workers or the compiler cost seconds for each run, and some kills need many runs."""
        heavy = self.job == "ranks" or "compile" in self.switches or "workers" in self.switches
        many = not self.causes and self.job != "by_hand" and ("kills" in self.options or "kill" in self.options)
        return heavy or many or ("noise" in self.switches and self.job in ("gan", "stream"))

    def run(self, warm, check="resume", **options):
        return warm(check, JOBS / f"{self.job}.py", *self.switches.split(), **self.options, **options)

    def __str__(self):
        return " ".join([self.job, self.switches, *(f"{name}={value}" for name, value in self.options.items())])


DURING, TERM = {"kill": "during-save"}, {"kill": "sigterm"}

HEALTHY = [
    Case("loader", "compile"),
    Case("loader", "compile-in-place"),
    Case("loader", ""),
    Case("loader", "workers"),
    Case("loader", "validate-on-load"),
    Case("loader", "no-dropout lose-torch-rng lose-python-rng"),
    Case("loader", "no-dropout loader-draws"),
    Case("loader", "background"),
    Case("loader", "needs-flag", options={"restart_args": "--resume {checkpoint}"}),
    Case("loader", "", options={"kills": 3}),
    Case("loader", "", options={"steps": 3}),
    Case("loader", "", options=DURING),
    Case("loader", "", options=TERM),
    Case("loader", "save-on-sigterm only-on-sigterm", options=TERM),
    Case("loader", "no-seeds", options={"deterministic": True}),
    Case("loader", "lose-average", options={"ignore": ["Net#2", "average"]}),
    Case("manual", ""),
    Case("manual", "scaler autocast scratch"),
    Case("manual", "plateau counting global-picker"),
    Case("manual", "save-mid-step save-gradients"),
    Case("stream", "wind-schedule", options={"kills": 2}),
    Case("stream", "late"),
    Case("stream", "rotate", options=DURING),
    Case("critic", "", options={"restart_args": "again"}),
    Case("gan", ""),
    Case("gan", "marker", options=DURING),
    Case("ranks", ""),
    Case("ranks", "fsdp"),
    Case("ranks", "dcp async"),
    Case("ranks", "", options=DURING),
    Case("loader", "compile-function"),
    Case("ranks", "three keep-buckets dcp", options={"exact": True}),
    Case("by_hand", ""),
    Case("by_hand", "one-file"),
    Case("by_hand", "idle-generator"),
    Case("by_hand", "", options=DURING),
]

ROUNDING = [
    Case("loader", "noise"),
    Case("loader", "noise", options={"kills": 2}),
    Case("loader", "noise save-on-sigterm", options=TERM),
    Case("manual", "noise scaler plateau"),
    Case("stream", "noise"),
    Case("gan", "noise"),
    Case("critic", "noise"),
    Case("ranks", "three", words="buckets"),
]

FAULTS = [
    Case("loader", "ignore-checkpoint", "checkpoint", "from scratch"),
    Case("loader", "needs-flag", "checkpoint", "--restart-args"),
    Case("loader", "newest-by-name", "checkpoint", "goes on from step 8"),
    Case("loader", "stop-early", "checkpoint", "ends after step 17"),
    Case("loader", "crash", "checkpoint", "KeyError"),
    Case("loader", "lose-weights", "weights buffers", "initial ones"),
    Case("loader", "half-weights", "weights", "bfloat16"),
    Case("loader", "stale-weights", "weights", "stale"),
    Case("loader", "background-live", "weights buffers optimizer", "too new"),
    Case("loader", "lose-average", "weights", "not loaded"),
    Case("loader", "lose-buffers", "buffers", "running_mean"),
    Case("loader", "optimizer-not-saved", "optimizer", "never saved"),
    Case("loader", "optimizer-not-loaded", "optimizer", "not loaded"),
    Case("loader", "lose-adam-step", "optimizer", ".step` is 0"),
    Case("loader", "assign", "optimizer"),
    Case("loader", "lose-schedule", "hyperparameters", "learning rate"),
    Case("loader", "schedule-ahead", "hyperparameters", "1 step ahead"),
    Case("loader", "other-decay", "hyperparameters", "weight_decay"),
    Case("loader", "stay-in-eval", "mode", "eval mode"),
    Case("loader", "lose-torch-rng", "rng", "never restored"),
    Case("loader", "loader-draws", "rng", "iter(DataLoader)"),
    Case("loader", "global-augmentation lose-numpy-rng", "rng", "NumPy"),
    Case("loader", "global-augmentation workers", "rng", "while they are loaded"),
    Case("loader", "global-shuffle loader-draws", "data", "twice"),
    Case("loader", "global-shuffle no-dropout lose-torch-rng", "rng", options={"after": 12}),
    Case("loader", "lose-epoch", "data", "epoch 0"),
    Case("loader", "lose-position", "data", "epoch began again"),
    Case("loader", "lose-position workers", "data", "epoch began again"),
    Case("loader", "repeat-a-step", "data", "1 step behind"),
    Case("loader", "lose-dataset-epoch", "data", "same samples"),
    Case("loader", "compile lose-position", "data"),
    Case("loader", "compile-in-place lose-torch-rng", "rng"),
    Case("loader", "noise lose-tokens", "unknown", "tokens"),
    Case("loader", "lose-tokens", "unknown", "tokens"),
    Case(
        "loader", "optimizer-not-loaded lose-schedule lose-epoch lose-torch-rng", "optimizer rng data hyperparameters"
    ),
    Case("loader", "noise optimizer-not-loaded", "optimizer"),
    Case("loader", "noise lose-torch-rng", "rng"),
    Case("loader", "noise lose-average", "weights"),
    Case("loader", "noise lose-schedule", "hyperparameters"),
    Case("loader", "noise lose-position", "data"),
    Case("loader", "noise", "rounding", options={"exact": True}),
    Case("loader", "not-atomic", "checkpoint", options=DURING),
    Case("loader", "only-on-sigterm", "checkpoint", "from scratch", options=TERM),
    Case("loader", "noise save-on-sigterm optimizer-not-loaded", "optimizer", options=TERM),
    Case("manual", "untie", "weights", "tied"),
    Case("manual", "lose-average", "weights", "fresh copy"),
    Case("manual", "lose-averaged", "weights"),
    Case("manual", "scratch read-scratch", "buffers", "scratch"),
    Case("manual", "scratch lose-picker", "rng"),
    Case("manual", "lose-gain", "buffers", "never saved"),
    Case("manual", "counting lose-count", "optimizer", "outside its state"),
    Case("manual", "lose-warm-up", "hyperparameters"),
    Case("manual", "plateau lose-plateau", "hyperparameters", "ReduceLROnPlateau"),
    Case("manual", "scaler lose-scaler", "scaler"),
    Case("manual", "lose-picker", "rng", "`picker`"),
    Case("manual", "lose-jitter", "rng", "`jitter`"),
    Case("manual", "lose-python-rng", "rng", "Python"),
    Case("manual", "global-picker no-dropout lose-torch-rng", "rng"),
    Case("manual", "draw-after-restore", "rng", "restored at"),
    Case("manual", "save-mid-step", "gradients", "1 backward pass into"),
    Case("manual", "warm-up-pass", "gradients"),
    Case("manual", "lose-unfreezing", "gradients", "requires_grad"),
    Case("manual", "lose-penalty", "unknown", "`penalty`"),
    Case("manual", "lose-penalty tiny-penalty", "unknown", "yet the loss differs"),
    Case("manual", "lose-clip", "unknown", "`clip`"),
    Case("manual", "noise lose-penalty", "unknown"),
    Case("manual", "noise lose-penalty late-penalty", "unknown", "leaps"),
    Case("manual", "noise lose-clip late-clip", "unknown", "gradients leap"),
    Case("manual", "noise late-freezing", "gradients", "requires_grad"),
    Case("manual", "noise sparse-average", "weights"),
    Case("manual", "noise lose-averaged", "weights"),
    Case("manual", "noise counting lose-count", "optimizer"),
    Case("manual", "noise scaler lose-scaler", "scaler"),
    Case("manual", "not-atomic", "checkpoint", options=DURING),
    Case("stream", "lose-hidden", "unknown", "the step before"),
    Case("stream", "noise lose-hidden", "unknown"),
    Case("stream", "lose-teacher", "weights", "Model#2"),
    Case("stream", "lose-average", "weights buffers", "AveragedModel"),
    Case("stream", "lose-schedule", "hyperparameters"),
    Case("stream", "lose-position", "data", "began again"),
    Case("stream", "late lose-average", "weights buffers"),
    Case("stream", "lose-optimizer", "optimizer", options={"after": 8}),
    Case("stream", "lose-optimizer lose-schedule", "optimizer hyperparameters"),
    Case("critic", "lose-average", "weights", "`average`"),
    Case("critic", "lose-second lose-torch-rng", "rng optimizer", "like a new optimizer"),
    Case("critic", "noise lose-second", "optimizer"),
    Case("critic", "lose-penalty", "unknown", "`penalty`"),
    Case("critic", "lose-tokens", "unknown", "`tokens`"),
    Case("critic", "left-evaluating", "mode"),
    Case("gan", "lose-second", "optimizer"),
    Case("gan", "swap-optimizers", "optimizer"),
    Case("gan", "lose-order", "data"),
    Case("gan", "lose-shuffler", "data", "shuffler"),
    Case("gan", "noise lose-second", "optimizer"),
    Case("gan", "noise lose-shuffler", "data"),
    Case("gan", "not-atomic", "checkpoint", options=DURING),
    Case("gan", "not-atomic forgiving", "checkpoint rng data", "loads a part", options=DURING),
    Case("gan", "remove-first", "checkpoint", "from scratch", options=DURING),
    Case("ranks", "rank-0-rng", "rng", "rank 0's state"),
    Case("ranks", "lose-epoch rank-0-rng", "rng data"),
    Case("ranks", "fsdp lose-optimizer", "optimizer"),
    Case("ranks", "fsdp", "checkpoint", options=DURING),
    Case("ranks", "three lose-optimizer", "optimizer"),
    Case("by_hand", "lose-momentum", "unknown", "weights"),
    Case("by_hand", "ignore-checkpoint", "checkpoint"),
    Case("by_hand", "one-file read-and-ignore", "checkpoint", "from scratch"),
    Case("by_hand", "one-file not-atomic", "checkpoint", options=DURING),
]

INCONCLUSIVE = [
    Case("loader", "abort-at-exit", words="made all its steps"),
    Case("loader", "no-seeds", words="resuming is not to blame"),
    Case("manual", "unseeded-jitter", words="resuming is not to blame"),
    Case("loader", "only-on-sigterm", words="saves no checkpoint", options={"checkpoint": "step_*"}),
    Case("loader", "", words="offers: 4, 8, 12, 16", options={"after": 5}),
    Case("loader", "", words="before it read", options={"restart": "false"}),
    Case("by_hand", "unseeded", words="Two straight runs"),
    Case("by_hand", "never-save", words="does not save"),
]
