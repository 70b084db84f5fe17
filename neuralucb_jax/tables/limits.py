"""What a file may hold, and the thresholds by which its columns are judged."""

# For a file that is read whole. Beyond these, reading would take more memory than a laptop has.
MAX_BYTES = 2**30
MAX_CELLS = 50_000_000
MAX_TEXT_BYTES = 2**29  # of the cells that are not plain numbers, once unpacked. Parquet may pack that into kilobytes
MAX_ONE_HOT = 2_000
MAX_MATRIX_CELLS = 500_000_000

# For any file.
MAX_ARCHIVE_BYTES = 2**28  # of xlsx and npz, which cannot be read a piece at a time
MAX_ROW_CHARACTERS = 2**24
MAX_FIELDS, MAX_DEPTH = 2_000, 16  # of JSON Lines and Vowpal Wabbit's logs, and of the nesting in a record
MAX_ARMS = 1_000
MAX_NUMBER = 1e18  # its square is still a float32

# How much is read at once.
BLOCK_BYTES = 2**22  # of text
FIRST_BLOCK_BYTES = 2**16  # the first block is small, since it is parsed as text to find the columns' types
CELLS_IN_PIECE = 2**19
ROWS_UNPACKED = 64  # in a batch of a Parquet file with delta-encoded strings, which may unpack to any size

# The samples from which a file's layout is detected: enough to get past any title, and quick to read several times.
DETECTED_BYTES = 2**24  # from which the encoding is detected
HEAD_CHARACTERS = 2**19
SAMPLE_ROWS = 200
HEADER_SLACK = 5  # a header may lie this many rows below the first full one, under a title that is itself a table
SAMPLED_ROWS, SAMPLED_CELLS, SAMPLED_BYTES = 500_000, 2**23, 2**28  # of a log, from which a policy's fields are chosen
JUDGED_ROWS = 10_000  # from which a column is found to hold numbers, dates or text
PROBED_CELLS = 32  # of a column, which are tried as numbers before all of it is

MANY_VALUES = 20  # up to this many, dates and values that never repeat may still be useful categories
DISTINCT_SHARE = 0.9  # a column with more distinct values than this share of its rows is taken for a row id
NUMBERS_PER_WORD = 10  # where numbers or dates outnumber the distinct words this much, the words are mistakes
FEWEST_WORDS, UNIQUE_SHARE = 2, 0.2  # free text has so many words on average, and so many of its cells come only once
EXAMPLE_WORDS = 4  # an example's value is free text from so many words on
LEAST_BAG, USUAL_BAG, MOST_BAG = 64, 128, 256  # the columns into which words or tags are hashed
ROWS_PER_COLUMN = 32  # of a log, for each of those
FEW_UNITS = 3  # numbers with up to this many different words beside them are amounts with units, and not codes
VARYING_SHARE = 0.1  # of the actions in Vowpal Wabbit's log. If more have new features, those belong to the request
