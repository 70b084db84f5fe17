"""The constants that trade speed, memory and rounding. Tuned numbers are fields of the parts in `training`."""

# How much is done at once. More shares the cost of each operation's dispatch, until the work leaves the cache.
ROUNDS_DRAWN = 250  # the most rounds that are drawn at once. It divides a chunk, so that no draw is wasted
BYTES_DRAWN = 2**21  # the most that the rounds which are drawn together may hold, unless one alone holds more
ROUNDS_IN_CHUNK = 1_000  # rounds between two looks at the progress of `simulate`
ROWS_ADDED = 64  # vectors that enter the dual form together
ROWS_FACTORED = 128  # the most rows whose inner products one update of a square root factors
ROWS_AT_ONCE, BYTES_AT_ONCE = 4_096, 2**25  # of a batch: the most rows in one step, and the most that they may hold
ROUNDS_DEFERRED, VECTORS_DEFERRED = 64, 512  # the most that are played among their own inner products
FEWEST_WAVES, MOST_WAVES, WAVE_ROWS = 4, 32, 8  # in which a batch picks, and the rows from which it has fewer than rows
STEPS_DRAWN = 16  # minibatches of the paper's algorithm that are drawn from one key
MOST_TRAININGS = 32  # that one `update_batch` runs, which bounds its time
WIDEST_STEP = 4  # times `batch_size`, the most rows in a gradient step after a large batch
NEW_ID_ROWS, OLD_ID_ROWS = 32, 128  # in a step of the embeddings
ROWS_JUDGED = 128  # on which a refit measures the predictions, and a training from θ₀ is seen to diverge
EVIDENCE_STEPS = 2  # of the regression's λ in each refit
HORIZON = 5  # times 1/(1 − discount): older rows hold under 1% of the weight, and are not read
ROWS_IN_PIECE = 256  # of a sum over the replay buffer
ROWS_SAMPLED, MOST_OUTLIERS = 1_024, 32  # among which outliers are sought, and the most that can be found there
ROWS_IN_MEDIAN = 15  # whose median only has to be no outlier
ARM_GROUPS = 32  # arms beyond this many share their statistics of the rewards
ROWS_IN_CHUNK, CHUNKS_JOINED = 512, 4  # the rows of a log that are on the device, and how many times that of a long one
CHUNKS_REPORTED = 1_000  # between two lines on the progress
VALUES_IN_CHUNK = 2**22  # and the most numbers, which bounds the memory for wide contexts
ROWS_IN_PART, VALUES_IN_PART = 500_000, 2**24  # the most of a policy's log that is in memory
ROWS_HASHED = 2**15  # of a log at once, which stay in the cache
LONG_LOG_BYTES = 2**24  # from which `fit` leaves more of the memory to the log
ARMS_JUDGED = 2**24  # the most arms, over all held-out rows, that `fit` scores
ARMS_SCORED = 2**16  # the most of them that are on the device
ROWS_SHOWN = 2_048  # the newest, on which `fit` finds each arm's share
FIELDS_SHUFFLED = 2**14  # rows times fields, from which `fit` finds those that change the choice most
FEWEST_OFFERED = 8  # a policy pads smaller offers of arms to this size
VALUES_IN_MODEL = 2**24  # the most numbers in the rows to which the models of a log are fitted
ROWS_SCORED = 64  # rows of such a chunk whose policies are evaluated together

# The search of a box of actions.
BOX_POINTS, BOX_CLIMBERS, BOX_STEPS = 256, 8, 16  # random points, the best of them that climb, and their steps
BOX_MARGIN = 0.05  # of the box's width. Points are drawn this far beyond it, and then clipped
BOX_SHRINKING, BOX_GROWTH = 0.5, 1.2  # of a step, as its gradient's sign turns or holds

# Which way Z is stored and updated.
LARGEST_FULL_Z = 2_000  # the most parameters for which "auto" keeps the whole matrix: 32 MB, and about 1 ms a round
FEW_BLOCKS_SIZE = 2**16  # up to so many numbers in all blocks, one product with all beats sorting the rows by block
FULL_TILE = 32  # rows for each block, from which sorting them pays even then, unless the blocks are tiny
LARGEST_UNDEFERRED = 128**2  # numbers in a Z that a rollout updates in every round
LEAST_PENDING = 0.93  # a discount fades a Z over all of θ once this share is left, so a bonus is at most 3.6% low
NARROW_TILE, WIDE_TILE = 256, 512  # of the dual form's factor. Wide tiles multiply faster, and waste more
WIDE_TILES_FROM = 4_096  # the capacity beyond which that waste is small
TILE_MULTIPLE = 16  # so that a tile's rows fill whole vector registers

# How wide categories and candidates may make a model.
WIDEST_ONE_HOT = 4_096  # columns for an agent that cannot embed. Its Z then takes 128 MB
LONGEST_TABLE = 1_048_573  # rows of embeddings, about 140 MB. It is a prime, so that ids with a stride spread over all
FEWEST_SHARED = 4  # of the shared features that the regression in `Auto` keeps if `Candidates` are too wide

# Memory and time.
CPU_BATCH_BYTES = 5 * 2**20  # a CPU plays a batch of runs fastest while their states fit its cache
FEWEST_BATCHED = 8  # if fewer fit, it plays them one at a time, since a batch turns slices into gathers and copies
STATE_SHARE_OF_MEMORY = 0.25  # of an accelerator's, which leaves room for a copy and for temporaries
PROGRAM_SHARE_OF_MEMORY = 0.5  # of a device's, for a batch of runs with all its temporaries
ASSUMED_MEMORY = 8 * 2**30  # where the system does not say
LEAST_SECONDS_BETWEEN_SAVES = 1.0  # so that a short simulation does not wait for the disk
SAVING_SHARE_OF_TIME = 0.1  # the most that saving its progress may cost a long one

# Limits of float32.
OVERFLOW_MARGIN = 64  # a square must stay this far below the largest float, so that sums of squares stay finite
LEAST_KEPT = 1e-5  # of Z, by one fading. With less, the matrix that is factored to restore λI is singular
EXACT_DOSE = 64.0  # a factorisation whose pivots shrink by about this much loses under 2 of its 7 digits
ROUGH_DOSE = 4_096.0  # and this leaves enough of them for the picks of a batch
LONGEST_DOSED, MOST_ALONE = 1e9, 8  # the gᵀZ⁻¹g from which a row is an outlier, if there are no more than so many
LARGEST_PIVOT = 2.0**16  # a larger one would shrink the root by more than a subtraction can
MOST_DOSES = 56  # enough for the largest finite rows, where float32 can hold their Z at all
LEAST_UNCANCELLED = 1e-3  # of a variance from which others were subtracted. With less, it is computed anew
SERIES_ROUNDINGS = 400  # Z fades by a series if the share lost, to the fourth, is below this many roundings
LEAST_RIDGE_ROUNDINGS = 100  # a factorisation is noise if λ is below this many roundings of g·g
LEAST_SCALE_ROUNDINGS = 4  # rewards whose spread is below this many roundings of their mean count as equal
LARGEST_ERROR = 1e4  # of a squared error in standard units, so that their sums stay finite
LONGEST_LOGIT_STEP = 1.0  # by which one batch moves a head's logits, since the loss is quadratic only nearby
DIVERGENCE = 100  # a training that multiplies 1 + the loss by this much is undone; a sound one never does
LARGEST_WEIGHT = 1e18  # of a row, so that sums of weights times squares stay finite
LEAST_WEIGHT = 1e-12  # a smaller mean weight of the rows counts as this, so that the penalty beside them stays finite
LEAST_UNEVEN = 1e-3  # rows whose weights are on average nearer to 1 than this are drawn as if they had none
LEAST_SCALE = 1e-30  # a divisor below this counts as 0, since its inverse would overflow in a product

# The accuracy of numerical methods.
POLICY_DRAWS = 4_096  # of a user's rule, which give each probability to about 0.01
SELECT_DRAWS = 16  # of a user's `select` on each row of a log. Any number is unbiased, and these add little variance
POLICY_DRAWS_AT_ONCE = 256  # bounds the memory of those draws
THOMPSON_NODES = 256  # of the integral for Thompson sampling's probabilities, which are then right to 0.002
THOMPSON_REACH = 5  # in standard deviations. A draw lies further out less than once in a million
THOMPSON_LEAST_WIDTH = 1e-4  # relative to the widest arm's, below which the nodes could not resolve an arm
SHUFFLE_STEPS = 32  # of the swap-or-not shuffle. A row is left unmoved by all of them once in 4 billion
SAMPLE_CONTEXTS = 2_048  # on which a synthetic task measures the spread of its logits, to about 2%
BISECTIONS = 64  # of the trust-region problem's multiplier, which is more than float64 has digits for
LEAST_LOG_MULTIPLIER = -60  # where that search starts: small enough to count as 0, and still a normal float32
