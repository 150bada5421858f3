"""One file for each rule. In this list, a cause comes before its effects."""

from probe_train_check.rules.batch_leak import BatchLeak
from probe_train_check.rules.ddp_bypassed import DdpBypassed
from probe_train_check.rules.discarded_gradients import DiscardedGradients
from probe_train_check.rules.evaluation_in_train_mode import EvaluationInTrainMode
from probe_train_check.rules.future_leak import FutureLeak
from probe_train_check.rules.loss_broadcast import LossBroadcast
from probe_train_check.rules.misplaced_clipping import MisplacedClipping
from probe_train_check.rules.padding_leak import PaddingLeak
from probe_train_check.rules.parameter_not_optimized import ParameterNotOptimized
from probe_train_check.rules.repeated_batches import RepeatedBatches
from probe_train_check.rules.repeated_randomness import RepeatedRandomness
from probe_train_check.rules.stale_gradients import StaleGradients
from probe_train_check.rules.training_in_eval_mode import TrainingInEvalMode
from probe_train_check.rules.untied_weights import UntiedWeights
from probe_train_check.rules.wrong_loss_input import WrongLossInput
from probe_train_check.rules.zero_learning_rate import ZeroLearningRate

RULES = [
    UntiedWeights,
    ParameterNotOptimized,
    StaleGradients,
    DiscardedGradients,
    ZeroLearningRate,
    MisplacedClipping,
    DdpBypassed,
    WrongLossInput,
    LossBroadcast,
    FutureLeak,
    PaddingLeak,
    BatchLeak,
    TrainingInEvalMode,
    EvaluationInTrainMode,
    RepeatedRandomness,
    RepeatedBatches,
]
