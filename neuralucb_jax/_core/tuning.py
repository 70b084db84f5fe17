"""The constants that decide what is learned. They were tuned on the tasks of `benchmarks.regret`."""

from typing import NamedTuple


class LossDefaults(NamedTuple):
    """The settings that suit one loss."""

    exploration: float
    learning_rate: float
    noise_penalty: float  # on θ, for each unit of caution and each √row
    noise_decay: float  # of the weights, for each unit of caution
    raw_penalty: float  # times λ, where `normalize=False` leaves the errors unmeasured
    raw_decay: float


SQUARED = LossDefaults(0.3, learning_rate=6e-3, noise_penalty=0.045, noise_decay=0.3, raw_penalty=1.5, raw_decay=0.2)
LOGISTIC = LossDefaults(0.6, learning_rate=1e-2, noise_penalty=0.15, noise_decay=0.04, raw_penalty=0.4, raw_decay=0.1)

# How those defaults follow the problem.
EXACT_EXPLORATION = 0.1  # for the squared loss with an exact Z, whose widths are several times the last layer's
# With a context per arm, all arms share one Z. Those that pay would keep new features, and so a bonus, if θ moved fast.
PER_ARM_REGULARIZATION = 0.25
PER_ARM_SLOWDOWN = 3
PER_ARM_EXPLORATION = 0.8  # of the default, for the same reason
# The more arms, the longer each waits for its first reward. Exploration grows as their fourth root between these.
FEW_ARMS, MANY_ARMS = 7, 28

# Training.
MOST_TRAININGS = 32  # that one `update_batch` runs, which bounds its time
NEWEST_ROWS = 10  # part of each minibatch comes from these, or from the last batch, to learn a surprise at once
NEWEST_SHARE = 1 / 8  # that part
AVERAGED_SHARE = 0.04  # θ is the Polyak average over about this share of the steps so far, which lowers its noise
DECAY_ROWS = 1_000  # the decay fades as 1/√n, and has its nominal strength near this many rows
DECAY_OFFSET = 100  # added to n, so that the first trainings do not wipe the weights out
DECAY_PACE = 3  # the decay's learning rate is at most this many times a kernel's largest step. Adam's is about 1
JUDGED_ROWS = 32  # on which a training is judged: enough to see it diverge
DIVERGENCE = 100  # a training that multiplies 1 + the loss by this much is undone; a sound one never does
UNTRAINED_WEIGHT = 0.02  # of the network's outputs before the first training, so that they cannot outweigh the bonus
LEAST_CURVATURE = 1e-3  # the least weight in Z of a row under the logistic loss, however sure the network is
WARM_START_ROUNDS = 50_000  # a long log gets the training of about this many live rounds, spread over all of it
WARM_START_FIRST_ROWS = 32  # the first training on a log sees about this many, so that the rest can show its errors

# The sample of older rows. A migration in `checkpoints` knows its share, so a new share needs a new format.
SAMPLE_SHARE = 0.75  # its slots for each recent row, which keeps the state under twice the recent rows' size
SAMPLE_KEPT = 0.8  # of a row's weight on each pass through it. Weights that grew for ever would only add variance
LEAST_PRIORITY = 0.1  # added to a standardised reward's size, so that a usual reward's weight stays bounded

# Embeddings of categories.
SMALL_CATEGORY = 64  # up to this size, it is one-hot to the default network and in the regression of `Auto`
ONE_HOT_SCALE = 2.0  # for that network, about what standardising makes of a one-hot column
EMBEDDING_WIDTH = 16
ID_RIDGE = 1.0  # times λ and the typical |∂f/∂e|, the penalty on an embedding e
ID_NEW_ROWS, ID_OLD_ROWS = 32, 128  # in a step of the tables: the most of the newest rows, and of the other recent ones
ID_STEP_EVERY = 10  # gradient steps of the dense layers, within a long training
LONGEST_ID_RECORD = 1_000  # a value's rows from which its steps stop shrinking, so that it can follow the dense layers
ITEM_OPTIMISM = 1.25  # a new item's bonus, in typical effects of an item's id, so that it is tried against the best
ITEM_PRIOR = 1 / 8  # the least variance of that effect, over γ², for when the items so far were all alike
SHARED_ID_PRIOR = 1 / 400  # the same for a shared category, whose every value would otherwise have to try every arm
ID_MISFIT = 0.25  # this share of the effect's variance counts as noise, since an embedding takes a few rows to settle

# The errors on rows that were not yet learned from.
RECENCY = 2  # row i of n has the weight (i/n)², so a poor start is forgiven: about the last third counts
FIRST_ERRORS = 10  # a network starts as if it had explained nothing of this many rows
FIRST_NOISE = 0.5  # and with this share of noise, since nothing is known of it
LONGEST_RECORD = 30_000  # the n from which that memory stops growing, as the replay buffer's does
CAUTION_RATE = 0.3  # how fast evidence of overfitting moves the caution's logarithm. Faster, it follows chance
CAUTION_ROWS = 1_000  # added to n in that step, so that the first few rows cannot flatten the network
CAUTION_RETURN = 0.1  # without evidence, the logarithm fades as this power of 1/n
LARGEST_SCORE = 5  # the most standard errors of evidence that one training counts
LARGEST_FACTOR = 30  # the most that the evidence multiplies or divides the caution by

# What the caution does, beside `LossDefaults`.
PENALTY = 0.6  # times λ, for rewards without noise
DECAY = 0.04  # of the weights for such rewards, per unit of learning rate
STEADY_POWER = 16  # the next four act only above a noise share of about 0.9, which a hard classification soon leaves
NOISE_PRIOR = 7  # adds this many times λ to Z, or features that drift with the noise would always look new
NOISE_SLOWDOWN = 3  # the steps are up to 1 + this many times shorter
NOISE_AVERAGING = 3  # and the Polyak average that many times longer
NOISE_OPTIMISM = 0.4  # added to γ as a share, since a network that is held back is also biased

# Standardising.
REFIT_SHARE = 1 / 8  # the scales are fitted again when this share of the rows is new, since that reads them all
HASTY_REFIT_SHARE = 1 / 64  # or this share, after a wild reward that may be a discovery
HORIZON = 4  # times 1/(1 − discount): older rows hold 2% of the weight, and are not read
WILD_SHARE, WILD_FEW = 0.015, 3  # so many values may be wild: 1% of them, with room for chance
WILD_GAP = 10  # a value is wild only if it is this many times further out than the next, so a long tail is not
WILD_MARGIN = 0.5  # a wild reward counts as this share of the range beyond it
LARGEST_RESCALING = 4  # a unit that falls by more than this was a wild value's
CLIP = 4.0  # the largest standardised feature, so that a wild one cannot dominate a minibatch
NOVELTY = 3  # a feature this many ranges outside its range multiplies the widths by as much, and none by more
WIDE_CONTEXT = 100  # inputs much wider than this are shrunk, since an optimiser's step moves all their weights at once
FLAG_SCALE = 1.5  # a 0/1 column of a wide context is divided by this, since many are on at once
FLAG_RAMP = (0.5, 0.75)  # a column is a flag if it typically leaves an end of its range by this share of the range
SPARSE_RAMP = (0.05, 0.1)  # and sparse if it leaves 0 by this share. Less than that shows a long tail

# When rewards have changed their units, so that the past is forgotten. All three must hold.
STALE_ROWS = 500  # in a run, so that a short fault loses nothing
STALE_SPANS = 2  # the run's mean error is this many times its rewards' range
STALE_STDERRS = 6  # and this many standard errors, so that a spell without rare rewards does not count

# γ without a radius.
OPTIMISM = 1.35  # in standard deviations of the errors
EARLY_OPTIMISM = 0.7  # added as a share at first, while few errors have been seen
EARLY_ROWS = 100  # that addition and the next have halved after this many observations
DISTRUST = 60  # how many times their spread so far rewards that look unbounded may at first be taken to have
OPENNESS_POWER = 10  # normal noise is about a fifth as open as no noise, since its range is then soon known
LEAST_RATE = 1e-4  # of an arm's higher reward, below which it does not show a bound
LEAP = 10  # a spread that grows this many times at once shows that larger rewards were hidden
OUTLIER_SPREADS = 10  # one reward this many spreads above the rest may be a discovery, and starts to raise γ
OUTLIER_BOOST = 5  # the most that it multiplies the allowance by, since it may as well be a mistake
GROWTH_ROWS = 10_000  # from about here γ grows as √log n, as the theory's does, so that no arm is given up for good
SEARCH, SEARCH_ARMS = 7.0, 3  # added as a share while the predictions explain nothing, for this many arms
# Searching an arm costs regret, so the addition falls as a power of the arms: less for a ridge, whose widths are small.
NETWORK_SEARCH_POWER, EVIDENCE_SEARCH_POWER = 2, 1
SEARCH_ROWS = 500  # from about here it fades as 1/n
NEWCOMER_OPTIMISM = 5.0  # added as a share for an arm from `add_arms`, which missed the large γ of the first rounds
NEWCOMER_ROWS = 1_000  # that addition fades by a factor of e in this many observations

# Ensembles, and what every agent notes.
ENSEMBLE_EXPLORATION = 1.0  # in standard deviations of the members' predictions
SCALE_ROWS = 5_000  # in which a reward's weight in the rewards' standard deviation fades by a factor of e
INTERVAL_STDERRS = 1.96  # to each side of a 95% interval

# Blends.
BLEND_TEMPERATURE = 8.0  # four times Bayes' rule for normal errors, since neither member's model is the truth
# Of a network's default in `Auto`. Under the logistic loss no jackpot can be hidden, and the regression explores too.
BLENDED_EXPLORATION = {"squared": 1.0, "logistic": 0.7}
BLEND_LONGEST = 1_000_000  # the n from which the memory of errors stops growing, so that float32 can still fade it
BLEND_FIRST_ROWS = 10  # of a first batch on which members are judged, as they would be before a first training

# The ridge regression that sets its own λ.
EVIDENCE_EXPLORATION = 1.0  # in posterior standard deviations
EVIDENCE_INTERCEPT_RIDGE = 50.0  # the arms' averages are at first taken to differ by σ/√50, as click rates do
EVIDENCE_SLOPE_RIDGE = 0.5  # times the rows, so that slopes fade ever further where the context says nothing
EVIDENCE_POOLING = 4  # a feature's λ counts this many imagined slopes of the usual size, so that chance moves it little
EVIDENCE_ALLOWANCE = 2.0  # times a network's allowance for hidden rewards, since its widths shrink much faster
EVIDENCE_OPENNESS = 2  # this further power of the openness spares normal noise, where it is at its best
EVIDENCE_EVERY = 10  # observations between its solutions: a network's default, so that the two can share blocks
EVIDENCE_GROWTH = 0.1  # Z is factored again when this share of the rows is new, so about 22 times for each tenfold
EVIDENCE_FIRST_ROWS = 50 * EVIDENCE_EVERY  # are summed anew at each refit. By then the scales have settled

# Off-policy evaluation, and its models of the logging policy and the rewards.
LEAST_CONTROL = 1e-5  # a control variate that varies less than this, relative to the other, is rounding error
IMAGINED_ROUNDS = 2  # that widen an interval for rare rewards: half of 1.96²
REPLAY_FLOORS = 101  # quantiles of the propensities, among which replay chooses how far to thin
MODEL_ROWS = 100_000  # the most that are fitted
MODEL_FOLDS = 5  # a model learns from three, stops on the fourth and predicts the fifth
MODEL_CHECKED_ROWS = 8_000  # the most of that fourth
MODEL_CATEGORIES = 256  # columns for a category
MODEL_LEAST_SPREAD = 0.1  # of a column's range
MODEL_HIDDEN = 64
MODEL_CHECKS, MODEL_STEPS, MODEL_BATCH = 24, 20, 128  # in each stage: the looks at that fold, and the steps between two
MODEL_RATES = {True: 0.03, False: 0.01}  # Adam's highest, while the model is linear and afterwards

# Policies.
POLICY_EPSILON = 0.05
LEAST_CAPACITY, MOST_CAPACITY = 16, 2**20  # of a categorical field, unless its user says otherwise
SMALL_VOCABULARY, SMALL_CAPACITY = 44, 64  # so many values get at most so many rows, since those are learned fastest
ONE_HOT_CAPACITY = 256  # for an agent that cannot embed
ONE_HOT_BUDGETS = (1_024, 16), (4_096, 4)  # to stay within so many columns, its capacities shrink to so many rows
EXPECTED_IDS = 50_000  # in a field that is named like an id, and of which only an example is known
MOST_GROWTH = 4  # a field is expected to have at most this many times the values of a sample
SHARED_ROWS_PART = 8  # 1 in this many of a field's rows are kept for the values that come when the others are taken
HELD_OUT_SHARE, FEWEST_HELD_OUT = 0.3, 20  # of the rows on which `fit` tries a policy

# Forgetting and warning.
LEAST_OWED = 0.93  # a network's Z is faded when it should have lost more than the rest, so a bonus is at most 3.6% low
FORGOTTEN_PART = 4  # a full dual form drops 1 in this many rows, so that it is rebuilt rarely
FEW_SAMPLES = 50  # an off-policy estimate's normal interval is unreliable below this effective sample size
FEW_REWARDS = 3  # and also if they can expect fewer of the rare rewards than this
MISSED_STDERRS, MISSED_SHARE = 4, 0.01  # logs miss some of a policy's choices if the gap in the weights passes both
