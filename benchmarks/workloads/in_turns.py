"""Runs gpt2_steps.py one step for each line of stdin: `in_turns.py TOOL [its arguments]`.

TOOL is `none`, `detect_anomaly`, or `msprobe:LEVEL` for a statistics dump into the current folder.
With `--lora --steps N` it runs lora_trainer.py, and times all that the Trainer does for a step.
"""

import json
import sys
import time
from pathlib import Path

import gpt2_steps
import torch


def under_msprobe(train_step, level):
    from msprobe.pytorch import PrecisionDebugger

    statistics = {"scope": [], "list": [], "data_mode": ["all"], "summary_mode": "statistics"}
    config = {"task": "statistics", "dump_path": "dump", "level": level, "rank": [], "step": []}
    Path("msprobe.json").write_text(json.dumps({**config, "statistics": statistics}))
    debugger = PrecisionDebugger(config_path="msprobe.json")

    def step(model, optimizer, args):
        debugger.start(model=model)
        train_step(model, optimizer, args)
        debugger.stop()
        debugger.step()

    return step


def in_turns(train_step):
    def step(*arguments):
        sys.stdin.readline()
        start = time.perf_counter()
        train_step(*arguments)
        print(json.dumps({"seconds": time.perf_counter() - start}), flush=True)

    return step


def lora_in_turns(steps):
    import lora_trainer
    from transformers import TrainerCallback

    class Turns(TrainerCallback):
        def on_train_begin(self, *args, **kwargs):
            sys.stdin.readline()
            self.start = time.perf_counter()

        def on_step_end(self, arguments, state, *args, **kwargs):
            print(json.dumps({"seconds": time.perf_counter() - self.start}), flush=True)
            if state.global_step < steps:
                self.on_train_begin()

    trainer = lora_trainer.build(steps)
    trainer.add_callback(Turns())
    trainer.train()
    print(json.dumps({"weights": gpt2_steps.digest(trainer.model)}), flush=True)


tool, _, level = sys.argv.pop(1).partition(":")
if tool == "msprobe":
    gpt2_steps.train_step = under_msprobe(gpt2_steps.train_step, level)
elif tool == "detect_anomaly":
    torch.autograd.set_detect_anomaly(True)
gpt2_steps.train_step = in_turns(gpt2_steps.train_step)
print(json.dumps({"ready": True}), flush=True)
if "--lora" in sys.argv:
    lora_in_turns(int(sys.argv[-1]))
else:
    gpt2_steps.main()
