"""The constants that decide what is learned. They were tuned on the tasks of `benchmarks.regret`."""

from typing import NamedTuple


class LossDefaults(NamedTuple):
    """The settings that suit one loss."""

    exploration: float
    learning_rate: float
    penalty: float  # c in cλ‖weights‖²/(2n)
    decay: float  # of the weights, per unit of learning rate, near `DECAY_ROWS` rows


SQUARED = LossDefaults(exploration=0.3, learning_rate=6e-3, penalty=1.5, decay=0.2)
LOGISTIC = LossDefaults(exploration=0.6, learning_rate=1e-2, penalty=0.4, decay=0.1)

# How those defaults follow the problem.
EXACT_EXPLORATION = 0.1  # for the squared loss with an exact Z, whose widths are several times the last layer's
# With a context per arm, all arms share one Z. Those that pay would keep new features, and so a bonus, if θ moved fast.
PER_ARM_REGULARIZATION = 0.25
PER_ARM_SLOWDOWN = 3
# The more arms, the further below the leader's logit the others fall. Exploration grows as √arms between these.
LOGISTIC_FEW_ARMS, LOGISTIC_MANY_ARMS = 7, 28

# Training.
MOST_TRAININGS = 32  # that one `update_batch` runs, which bounds its time
NEWEST_ROWS = 10  # part of each minibatch comes from these, so that a surprise is learned from at once
NEWEST_SHARE = 1 / 8  # that part
AVERAGED_SHARE = 0.04  # θ is the Polyak average over about this share of the steps so far, which lowers its noise
DECAY_ROWS = 1_000  # the decay fades as 1/√n, and has its nominal strength near this many rows
DECAY_OFFSET = 100  # added to n, so that the first trainings do not wipe the weights out
NOISE_PENALTY = 20.0  # added to cλ for rewards that are all noise, which the network would otherwise fit
NOISE_DECAY = 2.0  # multiplies the decay for such rewards
NOISE_ROOT = 4  # the noise is measured on this root of the losses, so that a few large misses do not count
NOISE_FACTOR = 4.38  # turns that measure into the variance, for normal noise
NOISE_TRAININGS = 8  # the noise is averaged over about this many trainings, since each sees few rows
JUDGED_ROWS = 32  # on which a training is judged: enough to see it diverge
DIVERGENCE = 100  # a training that multiplies 1 + the loss by this much is undone; a sound one never does
UNTRAINED_WEIGHT = 0.02  # of the network's outputs before the first training, so that they cannot outweigh the bonus
WARM_START_ROUNDS = 50_000  # a long log gets the training of this many live rounds, spread over all of it

# Standardising.
HELD_OUT = 2  # how many of each column's highest and lowest values stay out of its moments, in case they are wild
CLIP = 4.0  # the largest standardised feature, so that a wild one cannot dominate a minibatch
WIDE_CONTEXT = 100  # inputs much wider than this are shrunk, since an optimiser's step moves all their weights at once
FLAG_SCALE = 1.5  # a 0/1 column of a wide context is divided by this, since many are on at once
FLAG_RAMP = (0.5, 0.75)  # a column is a flag if it typically leaves an end of its range by this share of the range
SPARSE_RAMP = (0.05, 0.1)  # and sparse if it leaves 0 by this share. Less than that shows a long tail

# γ without a radius.
DISTRUST = 60  # how many times their spread so far rewards without a ceiling may at first be taken to have
DISTRUST_ROWS = 100  # that allowance has halved after this many observations
OUTLIER_SPREADS = 10  # one reward this many spreads above the rest may be a discovery, and starts to raise γ
OUTLIER_BOOST = 5  # the most that it multiplies γ by, since it may as well be a mistake
GROWTH_ROWS = 10_000  # from about here γ grows as √log n, as the theory's does, so that no arm is given up for good

# Blends.
BLEND_TEMPERATURE = 8.0  # four times Bayes' rule for normal errors, since neither member's model is the truth
BLEND_POWER = 2  # row i of n has the weight (i/n)², so a member's poor start is forgiven: about the last third counts
BLEND_LONGEST = 1_000_000  # the n from which that memory stops growing, so that float32 can still fade it
BLEND_FIRST_ROWS = 10  # of a first batch on which members are judged, as they would be before a first training
BLEND_OUTLIER = 30  # in standard deviations of the errors. A click at a rate of 0.1% still counts in full

# The ridge regression that sets its own λ.
EVIDENCE_EXPLORATION = 1.5  # in posterior standard deviations
EVIDENCE_INTERCEPT_RIDGE = 30.0  # the arms' averages are at first taken to differ by σ/√30, as click rates do
EVIDENCE_SLOPE_RIDGE = 0.3  # times the rows, so that slopes fade ever further where the context says nothing
EVIDENCE_EVERY = 10  # observations between its solutions: a network's default, so that the two can share blocks
EVIDENCE_GROWTH = 0.1  # Z is factored again when this share of the rows is new, so about 22 times for each tenfold
EVIDENCE_FIRST_ROWS = 50 * EVIDENCE_EVERY  # are summed anew at each refit. By then the scales have settled

# Forgetting and warning.
FORGOTTEN_PART = 4  # a full dual form drops 1 in this many rows, so that it is rebuilt rarely
FEW_SAMPLES = 50  # an off-policy estimate's normal interval is unreliable below this effective sample size
MISSED_STDERRS, MISSED_SHARE = 4, 0.01  # logs miss some of a policy's choices if the gap in the weights passes both
