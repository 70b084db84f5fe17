"""The constants of off-policy evaluation, of warm starts and of policies."""

INTERVAL_STDERRS = 1.96  # to each side of a 95% interval

# Warm starts.
WARM_START_ROUNDS = 125_000  # a long log gets the training of about this many live rounds, spread over all of it
WEIGHTED_ROUNDS = 20_000  # and a short one whose rows have weights gets that of up to this many
WARM_START_FIRST_ROWS = 32  # the first training on a log sees about this many, so that the rest can show its errors

# Training by epochs.
LONG_LOG = 5  # times `buffer_size`, the rows from which a log is too long for the replay buffer and its weighted sample
EPOCH_HELD_SHARE, EPOCH_MOST_HELD = 0.1, 50_000  # of the rows, which say when to stop and are then learned as live ones
EPOCH_BATCH = 256
EPOCH_STAGE_ROWS = 2**18  # that are trained on between two looks at the held-out rows, or one epoch if that is fewer
EPOCH_PATIENCE, EPOCH_DECAY, EPOCH_DECAYS = 3, 0.3, 3  # after so many looks without a gain the rate falls, so often
EPOCH_MOST_STAGES = 100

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
DEEP_ROWS, DEEP_WIDTHS = 300_000, (63, 31)  # from a first log of so many rows, the default network has these layers
LEAST_CAPACITY, MOST_CAPACITY = 16, 2**20  # of a categorical field, unless its user says otherwise
SMALL_VOCABULARY, SMALL_CAPACITY = 44, 64  # so many values get at most so many rows, since those are learned fastest
ONE_HOT_CAPACITY = 256  # for an agent that cannot embed
ONE_HOT_BUDGETS = (1_024, 16), (4_096, 4)  # to stay within so many columns, its capacities shrink to so many rows
EXPECTED_IDS = 50_000  # in a field that is named like an id, and of which only an example is known
MOST_GROWTH = 4  # a field is expected to have at most this many times the values of a sample
SHARED_ROWS_PART = 8  # 1 in this many of a field's rows are kept for the values that come when the others are taken
HELD_OUT_SHARE, FEWEST_HELD_OUT, MOST_HELD_OUT = 0.3, 20, 150_000  # of the rows on which `fit` tries a policy
MOST_TRIED = 1_000_000  # of the rows from which that policy learns
MOST_REPEATS = 2  # for an agent that takes no weights, rows are repeated up to so many times their number
FEWEST_BEHIND = 10  # the rows on which a number in the file for servers must rest
HELD_OUT_MEMORY = 0.75  # and the most, as a share of the rows that a discount remembers
MOST_MISSED = 0.1  # of a policy's choices. If a log misses more, `fit` shows the direct method's estimate

# Warnings.
FEW_SAMPLES = 50  # an off-policy estimate's normal interval is unreliable below this effective sample size
FEW_REWARDS = 3  # and also if they can expect fewer of the rare rewards than this
MISSED_STDERRS, MISSED_SHARE = 4, 0.01  # logs miss some of a policy's choices if the gap in the weights passes both
