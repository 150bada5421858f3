"""The tables that grad_probe stores."""

MANUAL = -1  # In the `optimizer` column: no optimizer holds the parameter.

STATISTICS = {
    "device": "str", "dtype": "str", "shape": "ints", "numel": "int",
    "num_nan": "int", "num_inf": "int", "num_zero": "int",
    "min": "float", "max": "float", "mean": "float", "norm": "float", "hash": "str",
}  # fmt: skip

# One row per parameter and update. Without a gradient, the statistics are null.
RECORDS = {
    "step": "int",
    "repeat": "int",  # Earlier updates of this parameter in this step.
    "seq": "int",
    "phase": "str",
    "name": "str",
    "op": "str",  # The optimizer's class.
    "module": "str",
    "slot": "str",
    **STATISTICS,
    "sketch": "bytes",
    "has_grad": "bool",
    "skipped": "bool",
    "called": "bool",  # Whether its module ran since the last update.
    "partial": "bool",  # A DTensor's gradient that is still to be reduced.
    "optimizer": "int",
    "lr": "float",
    "precision": "str",  # The coarsest dtype that a module has returned.
    "weight_norm": "float",  # Of the weights before the update.
    "weight_hash": "str",
    "weight_constant": "bool",
    "update_tried": "int",  # Sampled values that had a gradient,
    "update_lost": "int",  # and those of them that did not change.
}

# More columns of `records`, from level L2 on.
SHARES = {"shares": "floats", "zero_share": "float"}

# From level L1 on. `signs` holds a bit for each value, set where it is positive.
DIRECTIONS = {"step": "int", "repeat": "int", "name": "str", "signs": "bytes"}

# One row per parameter, and another if its state changes.
PARAMETERS = {
    "name": "str",
    "module": "str",
    "state": "str",  # watched, frozen, unselected, unreadable, or elsewhere: on other ranks
    "shape": "ints",  # Of the whole parameter.
    "weight_dtype": "str",
    "sharing": "str",  # ddp, dtensor, zero, local, or plain where nothing says
    "home": "int",  # The first of the ranks whose shards make up one whole.
    "shards": "int",
    "twin": "int",  # The first of the ranks that hold the same values.
    "late": "bool",  # In no optimizer, and added to a model after that had been given one.
}

# In the order in which their first calls ended.
MODULES = {"module": "str", "file": "str", "line": "int"}

# One row per backward pass from a single value. It is null if that is not finite.
LOSSES = {"step": "int", "loss": "float"}
