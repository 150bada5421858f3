"""A ledger of which backward passes each `.grad` holds, and which updates have applied them.

It goes by the gradients themselves and not by calls of `zero_grad`, since there are many ways to
clear one. Values are read only after a zeroing in place, or if an applied gradient is still there.
"""

import weakref
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.amp import GradScaler

from probe_runner.observing import (
    FunctionCall,
    Session,
    Site,
    Update,
    readable,
    unobserved,
    weights_of,
    write_count,
)
from probe_train_check.facts.marks import Marks, argument, operands

# A parameter that is never updated would otherwise collect passes for ever.
MAX_PASSES = 256
STEPS_KEPT = 3
# A limit this high is given only to get the norm for a log.
NO_LIMIT = 1e6

_ZEROING = frozenset({"zero_", "_foreach_zero_", "fill_"})
_ALIASING = frozenset({"data", "detach", "detach_", "requires_grad_"})
# Where each of these has its limit. `clip_grad_value_` calls both of the last two.
_CLAMPING = {
    "clamp_": (2, "max"),
    "clip_": (2, "max"),
    "_foreach_clamp_max_": (1, "scalar"),
    "_foreach_clamp_min_": (1, "scalar"),
}
_OVERWRITING = frozenset(
    f"{kind}{op}_" for kind in ("", "_foreach_") for op in ("mul", "div", "copy")
) | {"__imul__", "__idiv__", "__itruediv__"}
_NOT_READING = frozenset(
    {"grad_fn", "grad=", "device", "dtype", "shape", "size", "is_sparse", "requires_grad"}
)


@dataclass(eq=False)
class Pass:
    """One backward pass. It is `used` once an optimizer or the script has taken any part of it."""

    step: int
    site: Site
    measures: list[Tensor]  # Its loss and its norm, where the script has them as numbers.
    holders: int = 0
    used: bool = False
    read_at: set[Site] = field(default_factory=set)
    reduced_by_hand: bool = False

    def was_finite(self) -> bool:
        with unobserved():
            return all(bool(each.isfinite()) for each in self.measures)


class Account:
    """One parameter's gradient.

    fresh    the passes in it that no optimizer has applied
    applied  for each optimizer that has applied what it still holds, the first steps that did
    scaler   the GradScaler by whose scale it is still multiplied
    steps    in how many steps a pass has reached it, from `first_step` to `last_step`
    """

    def __init__(self) -> None:
        self.fresh: deque[Pass] = deque(maxlen=MAX_PASSES)
        self.applied: dict[int, list[int]] = {}
        self.scaler: GradScaler | None = None
        self.is_zero = False
        self.steps = 0
        self.first_step = self.last_step = -1
        self.weight_writes: int | None = None
        self._gradient: weakref.ref[Tensor] | None = None
        self._writes: int | None = None

    def remember(self, gradient: Tensor | None) -> None:
        self._gradient = None if gradient is None else weakref.ref(gradient)
        self._writes = None if gradient is None else _writes(gradient)

    def is_same(self, gradient: Tensor) -> bool:
        return self._gradient is not None and self._gradient() is gradient

    def is_unchanged(self, gradient: Tensor) -> bool:
        return self.is_same(gradient) and self._writes == _writes(gradient)


@dataclass
class Applied:
    """An update. `repeated` has the parameters whose gradient it has applied before, and when."""

    update: Update
    site: Site
    parameters: list[Tensor]
    passes: set[Pass]
    repeated: list[tuple[Tensor, list[int]]]


@dataclass
class Clip:
    """`pending` tells whether it met a gradient that is still to be applied."""

    site: Site
    limit: float
    norm: Tensor | None
    pending: bool
    scaler: GradScaler | None


class Ledger:
    """`on_discard` gets each pass that is cleared unused, and the site that cleared it.

    passes   how many backward passes have reached a parameter that an optimizer holds
    reached  how many parameters have had a gradient
    """

    def __init__(
        self,
        session: Session,
        on_discard: Callable[[Pass, Site], None],
        on_clip: Callable[[Clip], None],
    ) -> None:
        self._session = session
        self._on_discard = on_discard
        self._on_clip = on_clip
        self._accounts: Marks[Account] = Marks()
        self._known: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        self._fetched: Marks[weakref.ref[Tensor]] = Marks()  # The parameter of each gradient.
        self._optimized: set[int] = set()
        self._zeroed = self._is_updating = self._is_hooked = False
        self._clipping: list[Tensor] | None = None  # While a clip runs, its parameters.
        self._cleared_at: Site | None = None
        self._scaler: GradScaler | None = None
        self._latest: Pass | None = None
        self.passes = self.reached = 0

    def account(self, parameter: Tensor) -> Account:
        account = self._accounts.get(parameter)
        if account is None:
            account = self._accounts[parameter] = Account()
            self._known[id(parameter)] = parameter
        return account

    def parameters(self) -> list[Tensor]:
        return list(self._known.values())

    def fetched(self) -> list[Tensor]:
        """The parameters whose `.grad` the script has asked for since the last backward pass."""
        return [each for _, owner in self._fetched.items() if (each := owner()) is not None]

    def forget(self) -> None:
        """After steps that were not watched, nothing is known of what the gradients hold."""
        for parameter in self.parameters():
            self.account(parameter).fresh.clear()
            self.account(parameter).applied.clear()

    def backward_begins(self, roots: list[Tensor]) -> None:
        held = [x for optimizer in self._session.optimizers() for x in weights_of(optimizer)]
        self._optimized = set(map(id, held))
        for parameter in (*held, *self._session.parameters().values()):
            if parameter.requires_grad:
                self.account(parameter)
        self._settle(self.parameters())
        self._zeroed, self._cleared_at = False, None
        self._clipping = None  # A clip that raised has no end.
        self._fetched.clear()
        self._latest = Pass(self._session.step, self._session.site(), _numbers(roots))
        self._latest.used = self._is_updating  # An optimizer such as LBFGS asked for it.
        if self._is_hooked:
            self._latest.read_at.add(self._latest.site)
        self._is_hooked = False

    def backward_ended(self) -> None:
        latest, scaler, self._scaler = self._latest, self._scaler, None
        if latest is None:
            return
        for parameter in self.parameters():
            account, gradient = self.account(parameter), parameter.grad
            if gradient is None or account.is_unchanged(gradient):
                continue
            account.remember(gradient)
            account.is_zero, account.scaler = False, scaler
            if not account.steps:
                account.first_step = latest.step
                self.reached += 1
            account.steps += account.last_step != latest.step
            account.last_step, account.weight_writes = latest.step, write_count(parameter)
            if id(parameter) in self._optimized:
                account.fresh.append(latest)
                latest.holders += 1
        self.passes += latest.holders > 0

    def update_begins(self, update: Update) -> Applied:
        held = list(update.parameters())
        self._settle(held)
        self._is_updating = True
        applied = Applied(update, self._session.site(), [], set(), [])
        for parameter in held:
            account = self.account(parameter)
            if parameter.grad is not None and not account.is_zero:
                applied.parameters.append(parameter)
                applied.passes.update(account.fresh)
                earlier = account.applied.get(id(update.optimizer))
                if earlier and not update.skipped:
                    applied.repeated.append((parameter, [*earlier, update.step]))
            _hand_over(account)
        return applied

    def update_ended(self, update: Update) -> None:
        """An optimizer may have run more passes through its closure, or changed the gradients."""
        self._is_updating = False
        for parameter in update.parameters():
            account = self.account(parameter)
            _hand_over(account)
            account.remember(parameter.grad)
            if parameter.grad is not None and not (account.is_zero or update.skipped):
                steps = account.applied.setdefault(id(update.optimizer), [])
                steps += [update.step] * (len(steps) < STEPS_KEPT)

    def _settle(self, parameters: Iterable[Tensor]) -> None:
        """Find out what has become of the gradients since the last look."""
        doubtful: list[tuple[Tensor, Tensor]] = []
        # A gradient that is still alive may be kept for later use, unless it is a view: DDP's
        # buckets keep those alive.
        kept = {id(owner()) for each, owner in self._fetched.items() if each._base is None}
        for parameter in parameters:
            account, gradient = self.account(parameter), parameter.grad
            if gradient is None:
                for each in account.fresh if id(parameter) in kept else ():
                    each.read_at.add(each.site)
                self._empty(parameter)
            elif not account.is_same(gradient) or (
                account.is_zero and not account.is_unchanged(gradient)
            ):
                _take_over(account, gradient)
            elif account.applied or (account.fresh and self._zeroed):
                doubtful.append((parameter, gradient))
            elif not account.is_unchanged(gradient):
                account.remember(gradient)
        zeros = _are_zero([gradient for _, gradient in doubtful])
        for (parameter, gradient), is_zero in zip(doubtful, zeros, strict=True):
            account = self.account(parameter)
            if is_zero:
                self._empty(parameter)
                account.is_zero = True
            elif not (account.fresh or account.is_unchanged(gradient)):
                _take_over(account, gradient)  # Such as a decay that the script applies to it.
            account.remember(gradient)

    def _empty(self, parameter: Tensor) -> None:
        account = self.account(parameter)
        account.applied.clear()
        account.remember(None)
        account.is_zero, account.scaler = False, None
        while account.fresh:
            lost = account.fresh.popleft()
            lost.holders -= 1
            # An optimizer's own code is not seen. SAM, say, moves the weights and then clears.
            lost.used |= self._cleared_at is None or write_count(parameter) != account.weight_writes
            if lost.holders == 0 and not lost.used and self._cleared_at is not None:
                self._on_discard(lost, self._cleared_at)

    def function_ran(self, call: FunctionCall) -> None:
        if self._clipping is not None:
            return
        if call.op == "grad":
            self._fetch(call.args[0], call.result)
        elif call.op == "register_hook":
            self._is_hooked |= not _is_from_torch(argument(call, 1, "hook"))
        elif call.op in _ZEROING or call.op == "grad=":
            self._zeroed |= call.op != "grad="
            owners = self._fetched.among(call)
            parameter = call.args[0] if call.op == "grad=" else owners and owners[0]()
            if (account := self._accounts.get(parameter)) and account.fresh:
                self._cleared_at = self._cleared_at or self._session.site()
        elif call.op not in _NOT_READING and (owners := self._fetched.among(call)):
            if call.op in _ALIASING:
                self._fetched.pass_on(call, owners[0])
            else:
                self._used(call, [each for owner in owners if (each := owner()) is not None])

    def _fetch(self, tensor: Tensor, gradient: Tensor | None) -> None:
        if gradient is None:
            return
        if self._accounts.get(tensor) is not None:
            self._fetched[gradient] = weakref.ref(tensor)
        elif self._latest is not None:
            self._latest.used = True  # It was made for the gradient of an input, as in an attack.

    def _used(self, call: FunctionCall, parameters: list[Tensor]) -> None:
        """A torch function was given these parameters' gradients."""
        if call.op in _CLAMPING:
            self._accept_writes(parameters)
            limit = argument(call, *_CLAMPING[call.op])
            if isinstance(limit, int | float) and limit > 0:
                self._clipped(parameters, limit, None)
            return
        site = self._session.site()
        for each in self._fresh_in(parameters):
            each.read_at.add(site)
            each.reduced_by_hand |= call.op.startswith("all_reduce")
        owner = self._fetched.get(next(operands(call)))
        for parameter in parameters if owner and call.op in _OVERWRITING else ():
            self.account(parameter).scaler = None  # The script may be unscaling by hand.
            if "copy" in call.op and parameter.grad is not None:
                _take_over(self.account(parameter), parameter.grad)

    def _fresh_in(self, parameters: Iterable[Tensor]) -> set[Pass]:
        return {each for parameter in parameters for each in self.account(parameter).fresh}

    def clip_begins(self, parameters: list[Tensor], limit: float, norm: Tensor) -> None:
        self._clipping = parameters
        if limit < NO_LIMIT:
            self._clipped(parameters, limit, norm)

    def clip_ended(self) -> None:
        self._accept_writes(self._clipping or ())
        self._clipping = None

    def _clipped(self, parameters: list[Tensor], limit: float, norm: Tensor | None) -> None:
        """A clip reads the gradients, but that does not count as using them."""
        self._settle(parameters)
        site = self._session.site()
        accounts = [self.account(each) for each in parameters if each.grad is not None]
        pending = any(each.fresh or not (each.applied or each.is_zero) for each in accounts)
        scaler = next((each.scaler for each in accounts if each.fresh and each.scaler), None)
        for each in self._fresh_in(parameters):
            each.read_at.discard(site)
            each.measures[1:] = _numbers([] if norm is None else [norm])
        self._on_clip(Clip(site, limit, norm, pending, scaler))

    def _accept_writes(self, parameters: Iterable[Tensor]) -> None:
        """The writes of clipping and unscaling must not look like the script's own gradients."""
        for parameter in parameters:
            account, gradient = self.account(parameter), parameter.grad
            if gradient is not None and account.is_same(gradient):
                account.remember(gradient)

    def loss_scaled(self, scaler: GradScaler) -> None:
        self._scaler = scaler if scaler.is_enabled() else None

    def unscaled(self, optimizer: torch.optim.Optimizer) -> None:
        """Unscaling reads the gradients, but that does not count as using them either."""
        held = weights_of(optimizer)
        for parameter in held:
            self.account(parameter).scaler = None
        for each in self._fresh_in(held):
            each.read_at.discard(self._session.site())
        self._accept_writes(held)


def _is_from_torch(hook: object) -> bool:
    """FSDP2 hooks each pass, which does not mean that the script reads its gradients."""
    module = getattr(getattr(hook, "func", hook), "__module__", None) or ""
    return module.partition(".")[0] == "torch"


def _hand_over(account: Account) -> None:
    while account.fresh:
        account.fresh.pop().used = True


def _take_over(account: Account, gradient: Tensor) -> None:
    """The script has put a gradient of its own there, which may be made from the passes."""
    _hand_over(account)
    account.applied.clear()
    account.is_zero, account.scaler = False, None
    account.remember(gradient)


def _writes(gradient: Tensor) -> int | None:
    values = gradient if type(gradient) is Tensor else readable(gradient)
    return None if values is None else write_count(values)


def _numbers(tensors: list[Tensor]) -> list[Tensor]:
    single = [readable(each) for each in tensors[:1] if each.numel() == 1]
    return [each.detach() for each in single if each is not None]


def _are_zero(gradients: list[Tensor]) -> list[bool]:
    """With one wait for each device. A gradient that cannot be read counts as cleared."""
    zeros = [True] * len(gradients)
    by_device: dict[torch.device, dict[int, Tensor]] = {}
    with unobserved():
        for number, values in enumerate(map(readable, gradients)):
            if values is not None and values.numel():
                by_device.setdefault(values.device, {})[number] = values.count_nonzero()
        for counts in by_device.values():
            found = torch.stack(list(counts.values())).tolist()
            for number, count in zip(counts, found, strict=True):
                zeros[number] = count == 0
    return zeros
