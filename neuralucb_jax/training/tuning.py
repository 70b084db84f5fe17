"""The tuned numbers of the default learner."""

from neuralucb_jax._core.settings import Settings
from neuralucb_jax.training.calibration import Calibration
from neuralucb_jax.training.embeddings import Embedding
from neuralucb_jax.training.level import Level
from neuralucb_jax.training.regression import Regression
from neuralucb_jax.training.replay import Memory
from neuralucb_jax.training.scaling import Scaling


class Tuning(Settings, kw_only=True):
    """The tuned numbers of the default learner, for an ablation or for a trainer that needs a mechanism off.

    A sweep reaches each, as in "tuning.kalman" or "tuning.calibration.search".

    Args:
        refit_share: it refits when this share of the recent rows is new.
        averaged_share: θ is the Polyak average over about this share of the steps, which lowers its noise.
        kalman: the share of each Kalman step that moves the last layer.
        newton: the share of the way to the last layer's least-squares weights that a refit goes.
        anchoring: the penalty pulls the hidden layers toward this share of their random first weights. At 0 they would
            lose sight of any input that has not yet mattered, and a context that is new in it would get no bonus.
        newcomer: multiplies the width of an arm from `add_arms`, which missed the large γ of the first rounds.
        stiffness: multiplies the Fisher information by which a long log holds θ. Its diagonal alone would leave the
            directions free in which many weights act together.
        flags: multiplies the prior variance of what a rare flag adds to a reward.
        scaling: how the features and the rewards are standardised.
        calibration: how the errors set the penalty and γ.
        level: what all arms share, under a discount.
        memory: the sample of older rows.
        embedding: how large categories are learned.
        regression: the ridge regression in `Auto`.
    """

    refit_share: float = 1 / 6
    averaged_share: float = 0.08
    kalman: float = 1.0
    newton: float = 1.0
    anchoring: float = 0.4
    newcomer: float = 6.0
    stiffness: float = 8.0
    flags: float = 1.0
    scaling: Scaling = Scaling()
    calibration: Calibration = Calibration()
    level: Level = Level()
    memory: Memory = Memory()
    embedding: Embedding = Embedding()
    regression: Regression = Regression()
