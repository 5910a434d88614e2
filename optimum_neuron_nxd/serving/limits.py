"""What one request may ask for."""

BODY_BYTES = 25 * 2**20  # SageMaker's own limit
# Parsing and writing JSON hold the interpreter's lock, so these two are what keeps /ping prompt.
JSON_VALUES = 1_000_000
LOGPROB_ENTRIES = 500_000
NESTING = 64
CHARACTERS_PER_TOKEN = 32  # of the sequence length; longer text is refused without being tokenised
LEAST_CHARACTERS = 65_536
MESSAGES = 2048
SEQUENCES = 128  # prompts times n
STOP_STRINGS = 16
STOP_CHARACTERS = 256
TOP_LOGPROBS = 20
LOGIT_BIASES = 1024
TOOLS = 128
GRAMMAR_CHARACTERS = 65_536
SCHEMA_DEPTH = 800  # through its references. llguidance recurses, and overflows an 8 MiB stack at over 1000
PATTERN_CHARACTERS = 2048
MASK_SECONDS = 0.5  # of processor time, to find one step's allowed tokens
