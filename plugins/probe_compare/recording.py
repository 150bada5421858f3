"""Says which runs compare needs of the user's command, when it is given no folders."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from probe_compare.options import NAMES, Options
from probe_runner.plugin import Run, Settings, Subjob, UsageError

DEFAULT_STEPS = 5
# A float32 sum is off by several epsilons, as it is rounded after each term. A sum in half
# precision is kept in float32 and rounded once.
LEAST_NOISE = 2.0**-20


def choose_demo(options: Options) -> str:
    """With no key at all, the two folders may have been forgotten. So that is an error."""
    if not options.vary:
        raise UsageError(
            "compare needs a script after --, or task.baseline and task.candidate. "
            "For its demo, add 'task.vary={args:[--port]}'."
        )
    return "probe_compare.demo"


def subjobs(options: Options, settings: Settings, finished: Mapping[str, Run]) -> list[Subjob]:
    if options.baseline is not None:
        return []
    sides = _sides(options, settings)
    if options.exact or not options.noise or any(side.name not in finished for side in sides):
        return sides
    from probe_compare.inputs.sides import coarsest_eps, same_outcomes

    runs = [finished[side.name] for side in sides]
    if same_outcomes(*runs):
        return sides
    noise = max(coarsest_eps(runs), LEAST_NOISE)
    return sides + [_with_noise(side, finished[side.name], noise) for side in sides]


def _sides(options: Options, settings: Settings) -> list[Subjob]:
    # Modules name the place, and operations the line. So L1, which is the default, gets both.
    level = "mix" if settings.level == "L1" else settings.level
    common: dict[str, Any] = {"level": level, "seed": settings.seed or 0, "fail_on": "never"}
    varied = {**common, **options.vary, "args": [*settings.args, *options.vary.get("args", ())]}
    limit = DEFAULT_STEPS if settings.last_step is None else settings.last_step + 1
    limits: list[int | None] = [limit, limit]
    first = options.vary.get("first_step")
    if first is not None and not settings.steps:
        if str(first).isdecimal():
            common["steps"] = [f"{first}-{int(first) + DEFAULT_STEPS - 1}"]
        else:
            limits[0] = None  # Only the candidate's run will tell at which step it resumes.
    return [
        Subjob(name, "tensor_check", keys, {"max_steps": steps})
        for name, keys, steps in zip(NAMES, (common, varied), limits, strict=True)
    ]


def _with_noise(side: Subjob, run: Run, noise: float) -> Subjob:
    """It ends with the last step, so that the script does not go on to save the noisy weights."""
    steps = run.table("outcomes", ["step"])["step"].nunique()
    options = {"noise": noise, "max_steps": steps or side.options["max_steps"]}
    return replace(side, name=f"{side.name}_noise", options=options, required=False)
