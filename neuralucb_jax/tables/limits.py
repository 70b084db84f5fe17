"""What a file may hold, and the thresholds by which its columns are judged."""

# Beyond these, reading would take minutes or more memory than a laptop has.
MAX_BYTES = 256 * 2**20
MAX_CELLS = 50_000_000
MAX_ONE_HOT = 2_000
MAX_MATRIX_CELLS = 500_000_000
MAX_ARMS = 1_000
MAX_NUMBER = 1e18  # its square is still a float32

# The samples from which a file's form is told: enough to get past any title, and quick to read several times.
ENCODING_BYTES = 1_000
DELIMITER_CHARACTERS = 2**20
SAMPLE_ROWS = 200
HEADER_SLACK = 5  # a header may lie this many rows below the first full one, under a title that is itself a table

MANY_VALUES = 20  # up to this many, dates and values that never repeat may still be useful categories
DISTINCT_SHARE = 0.9  # a column with more distinct values than this share of its rows names them, and says nothing
NUMBERS_PER_WORD = 10  # where numbers outnumber the distinct words this much, the words are mistakes
